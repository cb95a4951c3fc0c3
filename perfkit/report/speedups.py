"""The figure of a comparison: each case's speed-up, with its noise, or else each case's error."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from perfkit.cases import describe
from perfkit.compare import Comparison, Pair
from perfkit.compare.display import further_failures, notes, provenance_lines, verdict_text
from perfkit.compare.noise import THRESHOLD
from perfkit.plumbing.words import budgets, clipped, ratio
from perfkit.report.scales import left_labels, legend_above, plain_ticks, right_labels
from perfkit.report.style import BLUE, GRID, INK, RED, VERDICT_COLOURS, Plot, case_name, tidy

_MOST_DRAWN = 40
_REMARK: dict[str, Any] = {"ha": "right", "va": "center", "color": RED, "fontsize": 9}
_LEAST_ERROR, _MOST_ERROR = 1e-3, 1e9  # in budgets: the ends of the axis


def has_speedups(comparison: Comparison) -> bool:
    return any(map(_gains, _drawn(comparison)))


def has_errors(comparison: Comparison) -> bool:
    return any(_error(pair) is not None for pair in _drawn(comparison))


def plot_comparison(comparison: Comparison) -> Plot:
    """Draw a row for each case, the worst first. With no speed-up and no error to draw, list the failures."""
    pairs, total = _drawn(comparison), sum(pair.gated for pair in comparison.pairs)
    title = f"{clipped(comparison.subject, 75)}\n{clipped(comparison.headline, 400)}"
    caption = [clipped(line, 300) for line in [*provenance_lines(comparison)[:2], *notes(comparison)]]
    if total > len(pairs):
        caption.append(f"The worst {len(pairs)} of {total:,} cases.")
    words_inches = 0.2 * (len(title) // 75) + 0.15 * len(caption)
    if not has_speedups(comparison) and not has_errors(comparison):
        caption = [clipped(failure, 250) for failure in further_failures(comparison)[:5]] + caption
        return Plot(title, 0.9 + words_inches + 0.2 * len(caption), "\n".join(caption))

    figure = Plot(title, 1.8 + words_inches + 0.3 * len(pairs), "\n".join(caption))
    axes = tidy(figure.subplots())
    draw = _draw_speedups if has_speedups(comparison) else _draw_errors
    values = draw(axes, pairs)
    axes.grid(color=GRID)

    several_variants = len({comparison.variant_of(pair) for pair in pairs}) > 1
    names = []
    for pair in pairs:
        name = f"{case_name(pair.row.label, describe(pair.row.case))}, {pair.row.dtype}"
        if several_variants:
            name = f"{clipped(name, 34)}: {clipped(comparison.variant_of(pair), 22)}"
        names.append(clipped(name, 58))
    left_labels(axes, names)
    verdicts = [
        ", ".join(filter(None, [value, clipped(verdict_text(pair), 36)]))
        for value, pair in zip(values, pairs, strict=True)
    ]
    for tick, pair in zip(right_labels(axes, verdicts), pairs, strict=True):
        tick.set(color=RED if pair.fails else INK)
    return figure


def _drawn(comparison: Comparison) -> list[Pair]:
    return [pair for pair in comparison.pairs if pair.gated][:_MOST_DRAWN]


def _gains(pair: Pair) -> list[float]:
    return [change.speedup for change in pair.changes.values() if change.speedup > 0]


def _error(pair: Pair) -> float | None:
    return pair.after.error_over_budget if pair.after and pair.after.tested else None


def _draw_errors(axes: Axes, pairs: list[Pair]) -> list[str]:
    """Draw each case's error against its budget, and return the errors as text."""
    errors = [_error(pair) for pair in pairs]
    top = min(max([10, *(3 * error for error in errors if error and math.isfinite(error))]), _MOST_ERROR)
    for place, (pair, error) in enumerate(zip(pairs, errors, strict=True)):
        if error is not None:
            end = max(error, _LEAST_ERROR) if error < top else top
            colour = RED if pair.fails else BLUE
            axes.hlines(place, _LEAST_ERROR, end, color=colour)
            axes.plot(end, place, "X" if pair.fails else "o", color=colour, clip_on=False)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set(xscale="log", xlim=(_LEAST_ERROR, top), xlabel="error ÷ budget (log scale; up to 1 passes)")
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    plain_ticks(axes.xaxis)
    return ["" if error is None else budgets(error) for error in errors]


def _draw_speedups(axes: Axes, pairs: list[Pair]) -> list[str]:
    """Draw each pass's speed-up, and return those of the totals as text."""
    axes.axvspan(1 / (1 + THRESHOLD), 1 + THRESHOLD, color="#EBEBEB", label=f"within {THRESHOLD:.0%}")
    axes.axvline(1, color=INK, linewidth=0.8)
    for place, pair in enumerate(pairs):
        if pair.verdict == "wrong" and (error := _error(pair) or 0) > 1:
            why = f"its error is {budgets(error)}× the budget"
            axes.text(0.98, place, why, transform=axes.get_yaxis_transform(), **_REMARK)
        for phase, marker in (("forward", ">"), ("backward", "<"), ("total", "o")):
            if (change := pair.changes.get(phase)) and change.speedup > 0:
                colour, fill = VERDICT_COLOURS[change.verdict], "full" if phase == "total" else "none"
                axes.plot(change.speedup, place, marker, color=colour, fillstyle=fill)
                if phase == "total":
                    spread = 1 + change.noise_us / max(change.before_us, change.after_us)
                    axes.hlines(place, change.speedup / spread, change.speedup * spread, color=colour)
    for marker, label in ((">", "forward"), ("<", "backward"), ("o-", "total, with its noise")):
        axes.plot([], [], marker, color=INK, fillstyle="full" if "o" in marker else "none", label=label)
    legend_above(axes, "right", 1.15, columns=4)

    gains = [gain for pair in pairs for gain in _gains(pair)]
    low, high = min(*gains, 0.87), max(*gains, 1.15)
    margin = (high / low) ** 0.05
    axes.set(xscale="log", xlim=(low / margin, high * margin))
    decades = math.log10(high / low)
    log_locator = LogLocator(subs=(1, 3) if decades < 2.5 else (1,))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]) if decades < 0.8 else log_locator)
    plain_ticks(axes.xaxis, "{:,.6g}×")
    axes.set_xlabel("speed-up: time before ÷ time after (log scale)")
    return [ratio(gain) if (gain := pair.changes["total"].speedup) > 0 else "" for pair in pairs]
