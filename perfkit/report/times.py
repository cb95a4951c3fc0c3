"""Figures of a sweep's times."""

import itertools
import statistics
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.display import number, ratio
from perfkit.report.scales import plain_ticks, right_labels, round_ticks
from perfkit.report.style import (
    BLUE,
    GREEN,
    GREY,
    GRID,
    INK,
    ORANGE,
    PEER_LOOKS,
    RED,
    SKY,
    Plot,
    literal,
    tidy,
)
from perfkit.results import Results
from perfkit.results.rows import POINT, last_variant

_MOST_CASES = 40


def plot_results(results: Results) -> Plot:
    """Total time beside the limit: by variant for one case, and by case for several."""
    table = results.df
    if table.device_us.isna().all():
        statuses = " or ".join(table.status.unique())
        return Plot(f"{results.op}: no times to show ({statuses})", 1.0, results.provenance)
    return (
        _by_variant(results, table) if len(table[POINT].drop_duplicates()) == 1 else _by_case(results, table)
    )


def _by_variant(results: Results, table: pd.DataFrame) -> Plot:
    totals = table[table.phase == "total"].set_index("variant")
    point = f"{totals.case.iloc[0]} {totals.dtype.iloc[0]}"
    figure = Plot(_headline(results, totals), 1.9 + 0.34 * len(totals), f"{point}. {results.provenance}")
    axes = _time_axes(figure, [_marked(name, status) for name, status in totals.status.items()], table)
    places = np.arange(len(totals))
    for phase, marker in (("forward", ">"), ("backward", "<")):
        times = table[table.phase == phase].set_index("variant").device_us.reindex(totals.index)
        if (table.phase == "backward").any():
            axes.scatter(times, places, marker=marker, s=30, color="none", edgecolors="#555555", label=phase)
    for role, colour, label in (("variant", BLUE, "total"), ("peer", ORANGE, "total, peer")):
        if (chosen := totals.role == role).any():
            axes.scatter(totals.device_us[chosen], places[chosen], s=60, color=colour, label=label, zorder=3)
    if totals.limit_us.notna().any():
        axes.axvline(totals.limit_us.max(), color=GREEN, linestyle="--", label="limit of the total")
        axes.scatter(totals.limit_us.max(), 0, s=0)  # a line alone does not widen a log axis
    right_labels(axes, [f"{number(us)} µs" if us >= 0 else "" for us in totals.device_us])
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False, fontsize=9, columnspacing=1
    )
    return figure


def _headline(results: Results, totals: pd.DataFrame) -> str:
    right = totals[(totals.role == "variant") & (totals.status == "ok")].dropna(subset="device_us")
    if right.empty:
        return f"{results.op}: no variant is both right and timed"
    name = right.device_us.idxmin()
    best, peers = right.loc[name], totals[totals.role == "peer"].device_us.dropna()
    facts = (
        [f"{ratio(best.speedup)} the baseline's speed"]
        if name != results.baseline and best.speedup > 0
        else []
    )
    if best.vs_best_peer > 0:
        facts.append(f"{ratio(best.vs_best_peer)} {peers.idxmin()}'s{'' if facts else ' speed'}")
    facts += [f"{best.share_of_limit:.0%} of the limit"] if best.share_of_limit > 0 else []
    return f"{name} takes {number(best.device_us)} µs" + (f"\n{', '.join(facts)}" if facts else "")


def _by_case(results: Results, table: pd.DataFrame) -> Plot:
    totals = table[table.phase == "total"]
    points = totals.drop_duplicates(POINT)
    left_out = f" The first {_MOST_CASES} of {len(points)} cases." if len(points) > _MOST_CASES else ""
    points = points.head(_MOST_CASES)
    variants = list(totals[totals.role == "variant"].variant.unique())
    peers = list(totals[totals.role == "peer"].variant.unique())

    def of(name: str) -> pd.DataFrame:
        return points[POINT].merge(totals[totals.variant == name], how="left", on=POINT)

    last = last_variant(results.rows)
    ratios = totals[totals.variant == last].vs_best_peer[lambda each: each > 0]
    title = f"{results.op}: total time by case"
    if variants and len(ratios):
        mean = ratio(statistics.geometric_mean(ratios))
        title = f"{last} has {mean} the best peer's speed\n(geometric mean; {ratio(ratios.min())} at worst)"
    figure = Plot(title, 2.1 + 0.32 * len(points), results.provenance + left_out)
    names = [f"{textwrap.shorten(row.label or row.case, 48)}, {row.dtype}" for row in points.itertuples()]
    axes = _time_axes(figure, names, totals)

    places = np.arange(len(points))
    earlier = [name for name in variants if name != last]
    looks = [(name, GREY, "s") for name in earlier[:1]] + [(name, SKY, ".") for name in earlier[1:]]
    looks += [(name, *look) for name, look in zip(peers, itertools.cycle(PEER_LOOKS)) if name != last]
    for name, colour, marker in [*looks, (last, BLUE, "o")]:
        rows = of(name)
        label = literal(name) if marker != "." else "variants between" if name == earlier[1] else None
        axes.scatter(rows.device_us, places, color=colour, marker=marker, s=36, label=label, zorder=3)
        wrong = rows.status == "wrong"
        axes.scatter(rows.device_us[wrong], places[wrong], color=RED, marker="x", s=90, zorder=4)
    if (totals.status == "wrong").any():
        axes.scatter([], [], color=RED, marker="x", label="wrong")
    if points.limit_us.notna().any():
        axes.scatter(points.limit_us, places, color=GREEN, marker="|", s=220, label="limit", zorder=2)
    verdicts = [
        ratio(row.vs_best_peer) if row.vs_best_peer > 0 else row.status for row in of(last).itertuples()
    ]
    right_labels(axes, verdicts)
    axes.legend(
        loc="lower right", bbox_to_anchor=(1.1, 1), ncols=4, frameon=False, fontsize=9, columnspacing=1
    )
    return figure


def plot_kernels(results: Results, variant: str) -> Plot:
    """What one variant ran on the GPU, in order, for results that hold one case."""
    kernels = results.kernels[lambda table: table.variant == variant]
    if len(kernels[POINT].drop_duplicates()) != 1:
        raise ValueError(
            f"There must be one case with a kernel list for {variant!r}. Narrow them with select()."
        )
    largest = kernels.loc[kernels.device_us.idxmax()]
    share = largest.device_us / kernels.device_us.sum()
    caption = f"{largest.case} {largest['dtype']}. {results.provenance}"
    figure = Plot(
        f"{variant}: {largest['name']} is {share:.1%} of the time", 1.6 + 0.34 * len(kernels), caption
    )
    names = [
        f"{row.phase}: {row.name}" + (f" ({row.calls:g} calls)" if row.calls != 1 else "")
        for row in kernels.itertuples()
    ]
    axes = _time_axes(figure, names, kernels)
    colours = [BLUE if kind == "kernel" else RED for kind in kernels.kind]
    axes.scatter(kernels.device_us, range(len(kernels)), color=colours, s=60, zorder=3)
    for label, kind in zip(axes.get_yticklabels(), kernels.kind, strict=True):
        label.set(color=INK if kind == "kernel" else RED)
    right_labels(axes, [f"{number(us)} µs" for us in kernels.device_us])
    return figure


def _marked(name: str, status: str) -> str:
    return name if status == "ok" else f"{name} ({status.upper()})"


def _time_axes(figure: Plot, names: list[str], table: pd.DataFrame) -> Axes:
    """A line for each name, and time across: on a log scale if it spans decades."""
    axes = tidy(figure.subplots())
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(color=GRID)
    what = "GPU time" if "method" not in table or set(table.method.dropna()) != {"wall"} else "wall time"
    low, high = table.device_us.min(), table.device_us.max()
    if high > 12 * low > 0:
        axes.set(xscale="log", xlabel=f"{what}, µs (log scale)")
        round_ticks(axes.xaxis, low, high)
    else:
        axes.set(xlim=(0, 1.06 * high or 1), xlabel=f"{what}, µs")
        plain_ticks(axes.xaxis)
    return axes
