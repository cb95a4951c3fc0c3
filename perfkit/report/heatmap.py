"""Figures of a quantity over two axes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm, Normalize

from perfkit.report.chart import HEIGHT_INCHES, SHARE, SPEEDUP, VS_PEER, Chart, Quantity, finite
from perfkit.report.scales import mark_values, plain_ticks, round_ticks
from perfkit.report.style import INK, RED, Plot, literal, tidy
from perfkit.results.rows import FAILED

_MOST_LABELLED = 14  # cells along a side that still have room for a number


def plot_heat_map(chart: Chart, quantity: Quantity, variant: str) -> Plot:
    """Draw a cell for each case, for results of one dtype. A cell that was not measured stays blank."""
    (across, up), table = chart.axes, chart.table[chart.table.variant == variant]
    values = finite(table[quantity.column])
    if values.isna().all():
        return chart.empty(f"{quantity.name} of {variant}", quantity.needs)
    height_inches = HEIGHT_INCHES if len(up.values) < 9 else HEIGHT_INCHES + 1
    figure = Plot(chart.title(quantity, variant), height_inches, chart.caption(quantity))
    axes = tidy(figure.subplots())
    columns, rows = table.n.map(across.values.index), table.m.map(up.values.index)
    cells = np.full((len(up.values), len(across.values)), np.nan)
    cells[rows, columns] = values

    low, high, shades = values.min(), values.max(), "Blues"
    scale = Normalize(0, max(high, quantity.reference or 0) or 1)
    if quantity in (SPEEDUP, VS_PEER) and low > 0:  # white is the same speed, and red is slower
        reach = max(high, 1 / low, 1.5)
        scale, shades = (LogNorm(1 / reach, reach), "RdBu") if low < 1 else (LogNorm(1, reach), shades)
    elif quantity is not SHARE and high > 12 * low > 0:
        scale = LogNorm(low, high)
    mesh = axes.pcolormesh(cells, norm=scale, cmap=shades, edgecolors="white", linewidth=0.5)
    bar = figure.colorbar(mesh, label=chart.label(quantity), pad=0.02)
    if isinstance(scale, LogNorm):
        round_ticks(bar.ax.yaxis, scale.vmin or 1, scale.vmax or 1)
    plain_ticks(bar.ax.yaxis, "{:.0%}" if quantity is SHARE else "{:,.10g}")

    labelled = max(cells.shape) <= _MOST_LABELLED
    for column, row, value, status in zip(columns, rows, values, table.status, strict=True):
        failed = status in FAILED
        if not (labelled or failed):
            continue
        words = [quantity.text(value)] if labelled and not np.isnan(value) else []
        if status != "ok":
            words.append(status.replace(" ", "\n") if labelled else "×")
        size = 9 if max(cells.shape) < 9 and status == "ok" else 7
        text = axes.text(column + 0.5, row + 0.5, "\n".join(words), ha="center", va="center", size=size)
        text.set(color="#666666" if np.isnan(value) else ink_on(mesh.cmap(scale(value))), in_layout=False)
        if failed:
            text.set(color=INK, bbox={"facecolor": "white", "edgecolor": RED, "pad": 1.5})
    for side, axis in ((axes.xaxis, across), (axes.yaxis, up)):
        mark_values(side, axis.values, [place + 0.5 for place in range(len(axis.values))], 12)
    axes.set(xlabel=chart.axis_label(0), ylabel=chart.axis_label(1))
    return figure


def plot_gain_map(
    gains: pd.DataFrame, marks: Mapping[str, tuple[float, float]], title: str, caption: str
) -> Plot:
    """Draw a heat map of `gains`, whose named index and columns rise by equal factors. Each mark is (x, y)."""
    figure = Plot(title, 5.6, caption)
    axes = tidy(figure.subplots())
    xs, ys = np.log2(gains.columns.to_numpy(float)), np.log2(gains.index.to_numpy(float))
    scale = LogNorm(min(1, gains.min(axis=None)), max(2, gains.max(axis=None)))
    mesh = axes.pcolormesh(xs, ys, gains, norm=scale, cmap="Blues", shading="nearest", edgecolors="white")
    above_the_mark: dict[str, Any] = {"xytext": (0, 15), "textcoords": "offset points", "ha": "center"}
    for (row, column), gain in np.ndenumerate(gains.to_numpy()):
        if gain > 0:
            text = f"{gain:,.0f}×" if gain >= 10 else f"{gain:.1f}×"
            colour = ink_on(mesh.cmap(scale(gain)))
            axes.annotate(text, (xs[column], ys[row]), color=colour, size=9, **above_the_mark)
    for (name, (x, y)), marker in zip(marks.items(), itertools.cycle("osD^vP*X<>")):
        axes.scatter(
            np.log2(x), np.log2(y), s=70, marker=marker, color="white", edgecolors=INK, label=literal(name)
        )
    axes.set_xticks(xs, [f"{value:,}" for value in gains.columns])
    axes.set_yticks(ys, [f"{value:,}" for value in gains.index])
    axes.set(xlabel=literal(gains.columns.name), ylabel=literal(gains.index.name))
    axes.legend(loc="upper right", fontsize=8, frameon=False, title="published cases", title_fontsize=8)
    figure.colorbar(mesh, format="{x:,g}×", label="gain")
    return figure


def ink_on(background: Sequence[float]) -> str:
    """Return white or the usual text colour, whichever has more contrast with `background`."""
    luminance = np.dot([0.2126, 0.7152, 0.0722], np.power(background[:3], 2.2))
    return "white" if luminance < 0.21 else INK
