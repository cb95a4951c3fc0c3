"""Figures of a quantity along one axis, or at a single case."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.report.chart import HEIGHT_INCHES, TIME, WRONG, Chart, Quantity, finite, fit, legend
from perfkit.report.scales import left_labels, mark_values
from perfkit.report.style import BLUE, DASHES, GREEN, GREY, GRID, INK, ORANGE, PINK, RED, Plot, tidy
from perfkit.results.rows import NOT_COMPILED

_NO_VALUE = {
    "crashed": (RED, "X"),
    NOT_COMPILED: (RED, "s"),
    "skipped": (GREY, "o"),
    "not recorded": (GREY, "o"),
}
_LIMIT_ON_A_BAR: dict[str, Any] = {"mfc": "white", "mec": INK, "marker": "d", "ms": 8, "ls": ""}


def plot_curves(chart: Chart, quantity: Quantity) -> Plot:
    """Draw a line for each variant and dtype. It breaks where a value was not measured."""
    table, (axis,) = chart.table, chart.axes
    if table[quantity.column].isna().all():
        return chart.empty(quantity.name, quantity.needs)
    figure = Plot(chart.title(quantity), HEIGHT_INCHES, chart.caption(quantity))
    axes = tidy(figure.subplots())
    places = pd.Series(np.log2(axis.values) if axis.geometric else axis.values, axis.values, float)
    dashes = dict(zip(chart.dtypes, itertools.cycle(DASHES)))
    entries: dict[str, dict[str, Any]] = dict(chart.styles)
    entries |= {dtype: {"color": INK, "ls": dash} for dtype, dash in dashes.items() if len(dashes) > 1}

    shown = [table[quantity.column]]
    for dtype, dash in dashes.items():
        lines = table[table["dtype"] == dtype]
        for name, style in chart.styles.items():
            values = lines[lines.variant == name].set_index("n")[quantity.column].reindex(places.index)
            axes.plot(
                places, finite(values), ls=dash, lw=1.4, ms=4.5, clip_on=False, in_layout=False, **style
            )
        if quantity is TIME and lines.limit_us.notna().any():
            shown.append(lines.groupby("n").limit_us.max().reindex(places.index))
            entries["limit"] = {"color": GREEN, "marker": "_", "lw": 1}
            axes.plot(places, shown[-1], ls=dash, **entries["limit"])
    fit(axes, "y", pd.concat(shown), quantity, chart.label(quantity))
    entries |= _mark_failures(axes, table.n.map(places), finite(table[quantity.column]), table.status)

    margin = (places.max() - places.min()) / 40 or 1
    mark_values(axes.xaxis, axis.values, list(places), 70 // (len(f"{max(axis.values):,.10g}") + 2))
    axes.set_xlim(places.min() - margin, places.max() + margin)
    axes.set_xlabel(chart.axis_label(0) + (" (log scale)" if axis.geometric else ""))
    axes.grid(color=GRID)
    legend(axes, entries)
    return figure


def _mark_failures(axes: Axes, places: pd.Series, values: pd.Series, statuses: pd.Series) -> dict[str, Any]:
    """Cross out each wrong value, mark each row with no value on the lower edge, and return the legend's entries."""
    entries = {}
    edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
    if (wrong := statuses == "wrong").any():
        entries["wrong"] = WRONG
        axes.plot(places[wrong], values[wrong], **WRONG)
        valueless = places[wrong & values.isna()]
        axes.plot(valueless, [0] * len(valueless), **WRONG, **edge)
    for status, (colour, marker) in _NO_VALUE.items():
        if len(absent := places[statuses == status]):
            entries[status] = {"color": colour, "marker": marker, "ls": "", "mfc": "white"}
            axes.plot(absent, [0] * len(absent), zorder=5, **entries[status], **edge)
    return entries


def plot_bars(chart: Chart, quantity: Quantity) -> Plot:
    """Draw a bar for each variant and dtype, for results that hold one case."""
    table = chart.table
    if table[quantity.column].isna().all():
        return chart.empty(quantity.name, quantity.needs)
    names, dtypes = list(chart.styles), chart.dtypes
    figure = Plot(
        chart.title(quantity), 1.9 + len(names) * (0.12 + 0.22 * len(dtypes)), chart.caption(quantity)
    )
    axes = tidy(figure.subplots())
    limits = table.limit_us.dropna() if quantity is TIME else table.limit_us[:0]
    fit(axes, "x", pd.concat([table[quantity.column], limits]), quantity, chart.label(quantity))
    left, height = axes.get_xlim()[0], 0.8 / len(dtypes)
    colours = dict(zip(dtypes, itertools.cycle((BLUE, ORANGE, PINK, GREY))))
    entries: dict[str, Any] = {
        dtype: {"color": colour, "marker": "s", "ls": ""} for dtype, colour in colours.items()
    }

    places = table.variant.map(names.index) + (table["dtype"].map(dtypes.index) + 0.5) * height - 0.4
    values = finite(table[quantity.column]).fillna(left)
    bars = axes.barh(places, values - left, 0.9 * height, left, color=list(table["dtype"].map(colours)))
    texts = [
        f"{quantity.text(value) if pd.notna(value) else ''} {'' if status == 'ok' else status.upper()}".strip()
        for value, status in zip(table[quantity.column], table.status, strict=True)
    ]
    for label, status in zip(axes.bar_label(bars, texts, padding=3, fontsize=9), table.status, strict=True):
        label.set_color(INK if status == "ok" else RED)
    if len(limits):
        entries["limit"] = _LIMIT_ON_A_BAR
        axes.plot(limits, places[limits.index], **_LIMIT_ON_A_BAR)
    left_labels(axes, names)
    axes.grid(axis="x", color=GRID)
    legend(axes, entries)
    return figure
