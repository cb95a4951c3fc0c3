"""Plot a whole model's errors, by depth and by backend."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perfkit.plumbing.words import cell
from perfkit.report.style import BLUE, GREY, GRID, INK, ORANGE, RED, Plot, literal, tidy

if TYPE_CHECKING:
    from perfkit.models import Backends, Divergence

_LABELLED, _TICKS = 4, 12


def plot_divergence(result: "Divergence") -> Plot:
    table = result.df
    title = f"The first wrong layer is {_short(result.first)}" if result.first else ""
    title = title or result.headline.partition(":")[0]
    if result.first and "wrong gradient" in set(table.verdict[table.layer == result.first]):
        title = f"The first wrong gradient is that of {_short(result.first)}"
    elif not np.isnan(result.output_error):
        title += f"; the output is off by {cell(result.output_error)}"
    figure = Plot(title, 6.4 if result.gradients else 4.8, result.provenance)
    heights = [3, 2] if result.gradients else [1]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    axes, lowest = tidy(panels[0]), tidy(panels[-1])
    if result.gradients:
        _draw_gradients(lowest, table)

    # A log scale has no place for an exact layer, nor for a NaN: they go on its floor and its ceiling.
    errors = table[["accumulated_error", "own_error", "budget"]]
    sizes = errors.to_numpy()[np.isfinite(errors) & (errors > 0)]
    low, high = (max(sizes.min(), sizes.max() * 1e-12) / 4, sizes.max() * 4) if sizes.size else (1e-9, 1)
    shown = errors.clip(low, high)
    wrong = table.verdict.isin(["wrong", "wrong on new inputs"])
    axes.plot(shown.accumulated_error, color=ORANGE, label="accumulated, on the first inputs")
    right = table.verdict.isin(["ok", "wrong gradient"])
    axes.plot(shown.own_error[right], ".", color=BLUE, markersize=5, label="the layer's own error")
    axes.plot(shown.budget.where(errors.budget > 0), "_", color=GREY, markersize=4, label="its budget")
    _mark_wrong(axes, table.layer, shown.own_error[wrong])

    floor = "; exact on the floor" if (errors.own_error == 0).any() else ""
    axes.set(yscale="log", ylim=(low / 1.5, high * 2), ylabel=f"RMS error / RMS of the reference{floor}")
    axes.yaxis.label.set_fontsize(9)
    ticks = np.unique(np.linspace(0, len(table) - 1, _TICKS).round().astype(int))
    lowest.set_xticks(
        ticks, [literal(_short(table.layer[depth])) for depth in ticks], rotation=35, ha="right"
    )
    axes.grid(axis="y", color=GRID)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9, columnspacing=1)
    return figure


def _draw_gradients(axes: Any, table: pd.DataFrame) -> None:
    shown = table.gradient_over_budget.clip(1e-2, 1e4)
    axes.plot(shown[shown <= 1], ".", color=BLUE, markersize=5)
    axes.axhline(1, color=GREY, lw=1)
    _mark_wrong(axes, table.layer, shown[shown > 1][::-1])
    axes.set(yscale="log", ylim=(1e-2 / 1.5, 8 * max(1, shown.max())))
    axes.set_ylabel("gradient error / budget", fontsize=9)
    axes.grid(axis="y", color=GRID)


def _mark_wrong(axes: Any, layers: pd.Series, heights: pd.Series) -> None:
    """Draw a cross at each of `heights`, whose index is the depth, and name the first few layers."""
    if len(heights):
        axes.plot(heights, "X", color=RED, markersize=9, label="wrong")
    for depth in heights.index[:_LABELLED]:
        side = "left" if depth < len(layers) / 2 else "right"
        place: dict[str, Any] = {"xytext": (0, 7), "textcoords": "offset points", "ha": side}
        axes.annotate(literal(_short(layers[depth])), (depth, heights[depth]), color=INK, fontsize=9, **place)


def plot_backends(result: "Backends") -> Plot:
    table = result.df
    figure = Plot(result.headline, 1.7 + 0.38 * len(table), result.provenance)
    errors, times = map(tidy, figure.subplots(1, 2, sharey=True))
    on_gpu = table.gpu_ms.notna()
    time_ms = table.gpu_ms.where(on_gpu, table.wall_ms)
    clock = np.where(on_gpu | ~on_gpu.any(), "", " wall")
    colours = [
        {"ok": BLUE, "wrong": RED}.get(divergence.verdict, GREY) for divergence in result.divergences.values()
    ]

    sizes = table.output_error[np.isfinite(table.output_error) & (table.output_error > 0)]
    low, high = (sizes.min() / 10, sizes.max()) if len(sizes) else (1e-9, 1)
    bars = errors.barh(table.index, table.output_error.clip(low, high).fillna(low), color=colours)
    errors.bar_label(
        bars, ["" if np.isnan(error) else cell(error) for error in table.output_error], padding=3, fontsize=9
    )
    errors.set(xscale="log", xlim=(low, high * (high / low) ** 0.25), xlabel="error of the output / its RMS")
    bars = times.barh(table.index, time_ms, color=colours)
    times.bar_label(bars, time_ms.map(cell) + clock, padding=3, fontsize=9)
    times.set_xlabel("GPU time, ms" if on_gpu.any() else "wall time, ms")
    if time_ms.max() > 20 * time_ms.min():
        times.set(xscale="log", xlim=(time_ms.min() / 3, time_ms.max() * 8))
    else:
        times.set_xlim(0, time_ms.max() * 1.25)
    names = [
        _short(name) + ("" if divergence.verdict == "ok" else f" ({divergence.verdict})")
        for name, divergence in result.divergences.items()
    ]
    errors.set_yticks(table.index, list(map(literal, names)))
    errors.invert_yaxis()
    return figure


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"…{name[-31:]}"
