"""A comparison for a terminal, for a notebook, and as a figure."""

import math

import pandas as pd
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from perfkit.compare import Comparison, Pair
from perfkit.compare.noise import THRESHOLD
from perfkit.display import card, ratio
from perfkit.report.markdown import clipped
from perfkit.report.style import BLUE, GREY, INK, ORANGE, RED, Plot, literal, tidy
from perfkit.report.tables import readable, table_text

_MOST_LINES, _MOST_FAILURES, _MOST_DRAWN = 60, 20, 40
_COLOURS = {"faster": BLUE, "same": GREY, "inconclusive": ORANGE, "slower": RED}


def origins(comparison: Comparison) -> list[str]:
    """Where each side came from, and how they differ."""
    if comparison.before is comparison.after:
        return [comparison.after.provenance]
    changed = "; ".join(
        f"{what} from {before or 'none'} to {after or 'none'}"
        for what, before, after in comparison.differences.itertuples(index=False)
    )
    return [
        f"Before: {comparison.before.provenance}",
        f"After: {comparison.after.provenance}",
        f"What differs: {changed}." if changed else "Nothing differs in the environment or the source hash.",
    ]


def comparison_text(comparison: Comparison) -> str:
    warnings, failures, table, closing = _parts(comparison)
    opening = [clipped(comparison.subject, 500), clipped(comparison.headline, 500), *warnings]
    opening += [f"- {each}" for each in failures]
    body = table_text(table) if len(table) else ""
    return "\n\n".join(filter(None, ["\n".join(opening), body, "\n".join(closing)]))


def comparison_html(comparison: Comparison) -> str:
    warnings, failures, table, closing = _parts(comparison)
    headline = f"{clipped(comparison.subject, 500)}. {clipped(comparison.headline, 500)}"
    body = table.to_html(index=False, border=0)
    return card(headline, warnings + failures, body, closing, comparison.passed)


def _parts(comparison: Comparison) -> tuple[list[str], list[str], pd.DataFrame, list[str]]:
    """The warnings, the failures, a line for each case, and where the numbers came from."""
    pairs = comparison.pairs
    warnings = [clipped(f"Warning: {each}", 500) for each in comparison.warnings]
    failures = [clipped(each, 500) for each in comparison.failures[:_MOST_FAILURES]]
    if more := comparison.failures[_MOST_FAILURES:]:
        failures.append(f"and {len(more):,} more.")
    lines = [
        {"case": clipped(pair.name, 60), "variant": clipped(pair.row.variant, 40)}
        | {"before_us": pair.changes["total"].before_us, "after_us": pair.changes["total"].after_us}
        | {
            f"{phase}_gain": pair.changes[phase].speedup
            for phase in ("forward", "backward")
            if phase in pair.changes
        }
        | {"total_gain": pair.changes["total"].speedup, "verdict": _verdict(pair)}
        for pair in pairs[:_MOST_LINES]
    ]
    columns = [
        "case",
        "variant",
        "before_us",
        "after_us",
        "forward_gain",
        "backward_gain",
        "total_gain",
        "verdict",
    ]
    table = pd.DataFrame(lines, columns=columns).dropna(axis="columns", how="all")
    if len({pair.row.variant for pair in pairs}) == 1 and comparison.variants:
        table = table.drop(columns="variant")

    closing = [f"The first {_MOST_LINES} of {len(pairs):,} lines. The export has all."] * (
        len(pairs) > _MOST_LINES
    )
    closing += origins(comparison)
    return warnings, failures, readable(table), [clipped(each, 700) for each in closing]


def _verdict(pair: Pair) -> str:
    words = ", ".join(pair.faults) or pair.verdict
    return words.upper() if pair.fails else words if pair.gated else f"{words} (peer)"


def plot_comparison(comparison: Comparison) -> Plot:
    gated = [pair for pair in comparison.pairs if pair.gated]
    pairs = gated[:_MOST_DRAWN]
    title = f"{clipped(comparison.subject, 75)}\n{clipped(comparison.headline, 300)}"
    caption = [clipped(each, 300) for each in origins(comparison)[:2]]
    caption += [f"The worst {_MOST_DRAWN} of {len(gated):,} cases."] * (len(gated) > _MOST_DRAWN)
    gains = [each.speedup for pair in pairs for each in pair.changes.values() if each.speedup > 0]
    if not gains:
        return Plot(title, 1.2 + 0.3 * len(caption), "\n".join(caption))

    figure = Plot(title, 2.4 + 0.3 * len(pairs), "\n".join(caption))
    axes = tidy(figure.subplots())
    axes.axvspan(1 / (1 + THRESHOLD), 1 + THRESHOLD, color="#EBEBEB", label=f"within {THRESHOLD:.0%}")
    axes.axvline(1, color=INK, linewidth=0.8)
    for place, pair in enumerate(pairs):
        for phase, marker in (("forward", ">"), ("backward", "<"), ("total", "o")):
            if (each := pair.changes.get(phase)) and each.speedup > 0:
                colour = _COLOURS[each.verdict]
                axes.plot(
                    each.speedup,
                    place,
                    marker,
                    color=colour,
                    fillstyle="full" if phase == "total" else "none",
                )
                if phase == "total":
                    reach = 1 + each.noise_us / max(each.before_us, each.after_us)
                    axes.hlines(place, each.speedup / reach, each.speedup * reach, color=colour)
    for marker, label in ((">", "forward"), ("<", "backward"), ("o-", "total, with its noise")):
        axes.plot([], [], marker, color=INK, fillstyle="full" if "o" in marker else "none", label=label)
    axes.legend(
        loc="lower right", bbox_to_anchor=(1.15, 1), ncols=4, frameon=False, fontsize=9, columnspacing=1
    )

    low, high = min(*gains, 0.87), max(*gains, 1.15)
    margin = (high / low) ** 0.05
    axes.set(xscale="log", xlim=(low / margin, high * margin), ylim=(len(pairs) - 0.5, -0.5))
    decades = math.log10(high / low)
    axes.xaxis.set_major_locator(
        MaxNLocator(6, steps=[1, 2, 5, 10])
        if decades < 0.8
        else LogLocator(subs=(1, 3) if decades < 2.5 else (1,))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda gain, _: f"{gain:,.6g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("speed-up: time before ÷ time after (log scale)")
    axes.grid(color="#E6E6E6")

    several = len({pair.row.variant for pair in pairs}) > 1
    names = [
        clipped(pair.name, 34 if several else 48) + f": {clipped(pair.row.variant, 22)}" * several
        for pair in pairs
    ]
    axes.set_yticks(range(len(pairs)), map(literal, names))
    right = axes.secondary_yaxis("right")
    totals = [pair.changes["total"].speedup for pair in pairs]
    notes = [
        (f"{ratio(gain)}, " if gain > 0 else "") + clipped(_verdict(pair), 24)
        for gain, pair in zip(totals, pairs, strict=True)
    ]
    right.set_yticks(range(len(pairs)), notes, fontsize=9)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    for tick, pair in zip(right.get_yticklabels(), pairs, strict=True):
        tick.set(color=RED if pair.fails else INK)
    return figure
