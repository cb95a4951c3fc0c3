"""The figure of a comparison: each case's speed-up, with its noise."""

import math

from matplotlib.ticker import LogLocator, MaxNLocator

from perfkit.compare import Comparison
from perfkit.compare.noise import THRESHOLD
from perfkit.display import ratio
from perfkit.report.changes import origins, verdict_text
from perfkit.report.markdown import clipped
from perfkit.report.scales import plain_ticks, right_labels
from perfkit.report.style import GRID, INK, RED, VERDICT_COLOURS, Plot, literal, tidy

_MOST_DRAWN = 40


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
                colour = VERDICT_COLOURS[each.verdict]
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
    plain_ticks(axes.xaxis, "{:,.6g}×")
    axes.set_xlabel("speed-up: time before ÷ time after (log scale)")
    axes.grid(color=GRID)

    several = len({pair.row.variant for pair in pairs}) > 1
    names = [
        clipped(pair.name, 34 if several else 48) + f": {clipped(pair.row.variant, 22)}" * several
        for pair in pairs
    ]
    axes.set_yticks(range(len(pairs)), map(literal, names))
    totals = [pair.changes["total"].speedup for pair in pairs]
    notes = [
        (f"{ratio(gain)}, " if gain > 0 else "") + clipped(verdict_text(pair), 24)
        for gain, pair in zip(totals, pairs, strict=True)
    ]
    for tick, pair in zip(right_labels(axes, notes), pairs, strict=True):
        tick.set(color=RED if pair.fails else INK)
    return figure
