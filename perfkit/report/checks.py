"""Plot the error that `check` found, and the error in each dtype that `tolerance` found."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import MaxNLocator, NullFormatter

from perfkit.plumbing.words import budgets
from perfkit.report.style import BLUE, GREY, GRID, INK, ORANGE, RED, SKY, Plot, literal, tidy

if TYPE_CHECKING:
    from perfkit.checking import Check, Tolerance
    from perfkit.checking.result import ErrorMap

# Errors in budgets, over six decades: pale within the budget, and dark where one element alone fails.
LOW, HIGH = 1e-2, 1e4
HEAT = LinearSegmentedColormap.from_list(
    "error", [(0, "#FFFFFF"), (1 / 3, SKY), (0.499, BLUE), (0.5, ORANGE), (0.75, RED), (1, "#4A1500")]
)
_VERDICT_MARKERS = {"rounding": (BLUE, "o"), "overflow": (ORANGE, "s"), "suspect": (RED, "X")}


def plot_check(check: "Check") -> Plot:
    table = check.df
    remarks = [*check.failures[:3], *([f"Budget overridden: {check.override}."] if check.override else [])]
    remarks += [check.weaker] if check.weaker else []
    remarks += [f"Declared: {'; '.join(check.declared)}."] if check.declared else []
    caption = "\n".join(remarks)
    if table.empty:
        return Plot("Failed before any value could be compared", 1.6, caption)
    worst = table.loc[table["over_budget"].idxmax()]
    if not check.tested:
        title = "Nothing was tested"
    elif check.passed:
        passed = "Passed, with no float64 truth" if check.weaker else "Passed"
        title = f"{passed}: the largest error is {budgets(check.worst)} of its budget"
    elif worst["passed"]:
        title = "Failed: the values are within budget, but the calling convention is broken"
    elif np.isinf(worst["over_budget"]):
        title = f"Failed: {worst['tensor']} has a NaN or an inf out of place"
    else:
        title = f"Failed: {worst['tensor']} is {budgets(worst['over_budget'])}× its budget"
    error_map = next((m for m in check.error_maps if m.tensor == worst["tensor"] and m.dims), None)
    heights = [0.5 + 0.3 * len(table), *([2.8] if error_map else [])]
    figure = Plot(title, sum(heights) + 0.9 + 0.25 * len(remarks), caption)
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    _bars(tidy(panels[0]), list(table["tensor"]), table["over_budget"].to_numpy(float))
    if error_map:
        draw = _heatmap if len(error_map.dims) == 2 else _errors_along_axis
        draw(tidy(panels[1]), error_map, worst["worst_index"])
    return figure


def _bars(axes: Axes, names: list[str], over: np.ndarray) -> None:
    top = max(10.0, min(over[np.isfinite(over)].max(initial=0) * 2, 1e20))
    colours = [BLUE if value <= 1 else RED for value in over]
    bars = axes.barh(range(len(over)), over.clip(LOW, top) - LOW, left=LOW, height=0.6, color=colours)
    axes.bar_label(bars, list(map(budgets, over)), padding=3, fontsize=9)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_yticks(range(len(over)), [literal(name) for name in names])
    axes.set(xscale="log", xlim=(LOW, top * (top / LOW) ** 0.12), ylim=(len(over) - 0.5, -0.5))
    axes.set_xlabel("error ÷ budget (up to 1 passes)", fontsize=9)


def _heatmap(axes: Axes, error_map: "ErrorMap", worst: list[int]) -> None:
    (rows, columns), cells = error_map.dims, error_map.cells.clip(LOW, HIGH)
    bottom, right = np.multiply(cells.shape, error_map.block) - 0.5
    extent = (-0.5, right, bottom, -0.5)
    image = axes.imshow(
        cells, HEAT, LogNorm(LOW, HIGH), aspect="auto", interpolation="nearest", extent=extent
    )
    _ring(axes, worst[columns], worst[rows])
    axes.set(xlim=(-0.5, error_map.shape[columns] - 0.5), ylim=(error_map.shape[rows] - 0.5, -0.5))
    axes.set_ylabel(f"index in dimension {rows}", fontsize=9)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    bar = axes.figure.colorbar(image, ax=axes, pad=0.02)
    bar.set_label("largest error in budgets (over 10 fails)", fontsize=8)
    _label(axes, error_map, worst)


def _errors_along_axis(axes: Axes, error_map: "ErrorMap", worst: list[int]) -> None:
    cells, (dim,) = error_map.cells[0].clip(LOW, HIGH), error_map.dims
    edges = (np.arange(len(cells) + 1) * error_map.block[1]).clip(max=error_map.shape[dim]) - 0.5
    axes.stairs(cells, edges, baseline=LOW, fill=True, color=SKY)
    axes.stairs(np.where(cells > 10, cells, LOW), edges, baseline=LOW, fill=True, color=RED)
    axes.axhline(10, color=INK, linewidth=1, linestyle="--")
    _ring(axes, worst[dim], cells.max())
    axes.set(yscale="log", ylim=(LOW, HIGH))
    axes.set_ylabel("largest error in budgets (over 10 fails)", fontsize=8)
    _label(axes, error_map, worst)


def _ring(axes: Axes, x: float, y: float) -> None:
    for colour, width in [("white", 3.5), (INK, 1.5)]:  # to show on dark and on pale cells
        axes.plot(x, y, "o", markersize=13, fillstyle="none", color=colour, mew=width, clip_on=False)


def _label(axes: Axes, error_map: "ErrorMap", worst: list[int]) -> None:
    axes.set_xlabel(f"index in dimension {error_map.dims[-1]}", fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    where = f"{error_map.tensor} {list(error_map.shape)}: the ring marks the worst element, {worst}"
    axes.set_title(literal(where), loc="left", fontsize=10, pad=9)


def plot_tolerance(tolerance: "Tolerance") -> Plot:
    table = tolerance.df
    figure = Plot(tolerance.headline.rstrip("."), 1.7 + 0.26 * len(table), "\n".join(tolerance.notes))
    axes = tidy(figure.subplots())
    errors = table[["error", "rounding_error"]].fillna(0).to_numpy(float)
    shown = errors[(errors > 0) & np.isfinite(errors)]
    low, high = (shown.min() / 4, shown.max() * 4) if shown.size else (1e-9, 1.0)
    error, floor = errors.clip(low, high).T
    places = np.arange(len(table)) + 0.6 * table["dtype"].factorize()[0]
    axes.hlines(places, floor, error, color=GREY, linewidth=1)
    axes.plot(floor, places, "|", color=INK, markersize=13, label="a perfect kernel", clip_on=False, zorder=4)
    for verdict, (colour, marker) in _VERDICT_MARKERS.items():
        if (chosen := (table["verdict"] == verdict).to_numpy()).any():
            label = f"this function: {verdict}"
            axes.plot(error[chosen], places[chosen], marker, color=colour, ms=8, label=label, clip_on=False)
    axes.set_yticks(places, [literal(f"{row.dtype}  {row.tensor}") for row in table.itertuples()])
    axes.set(xscale="log", xlim=(low, high), ylim=(places[-1] + 0.8, -0.8))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("RMS error against float64 ÷ RMS value (an exact result is at the left edge)", fontsize=9)
    axes.grid(axis="x", color=GRID)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8, columnspacing=1)
    return figure
