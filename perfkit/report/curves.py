"""A quantity along one axis, or at a single case."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.report.chart import HEIGHT_INCHES, SHARE, TIME, WRONG, Chart, Quantity, finite, fit, legend
from perfkit.report.scales import mark_values
from perfkit.report.style import BLUE, DASHES, GREEN, GREY, GRID, INK, ORANGE, PINK, RED, Plot, literal, tidy

_ABSENT = {"crashed": RED, "skipped": GREY, "not recorded": GREY}


def plot_curves(chart: Chart, quantity: Quantity) -> Plot:
    """A line for each variant and dtype. It breaks where a value was not measured."""
    table, (axis,) = chart.table, chart.axes
    if table[quantity.column].isna().all():
        return chart.empty(quantity.name, quantity.needs)
    figure = Plot(chart.title(quantity), HEIGHT_INCHES, chart.caption(quantity))
    axes = tidy(figure.subplots())
    places = pd.Series(np.log2(axis.values) if axis.geometric else axis.values, axis.values, float)
    dashes = dict(zip(chart.dtypes, itertools.cycle(DASHES)))
    entries: dict[str, dict[str, Any]] = dict(chart.looks)
    entries |= {dtype: {"color": INK, "ls": dash} for dtype, dash in dashes.items() if len(dashes) > 1}

    shown = [table[quantity.column]]
    for dtype, dash in dashes.items():
        lines = table[table["dtype"] == dtype]
        for name, look in chart.looks.items():
            values = lines[lines.variant == name].set_index("n")[quantity.column].reindex(places.index)
            axes.plot(places, finite(values), ls=dash, lw=1.4, ms=4.5, clip_on=False, in_layout=False, **look)
        if quantity is TIME and lines.limit_us.notna().any():
            shown.append(lines.groupby("n").limit_us.max().reindex(places.index))
            entries["limit"] = {"color": GREEN, "marker": "_", "lw": 1}
            axes.plot(places, shown[-1], ls=dash, **entries["limit"])
    fit(axes, "y", pd.concat(shown), quantity, chart.label(quantity))
    if quantity.par:
        axes.axhline(quantity.par, color=GREEN if quantity is SHARE else INK, lw=0.8, zorder=1)
    entries |= _mark_failures(axes, table.n.map(places), finite(table[quantity.column]), table.status)

    margin = (places.max() - places.min()) / 40 or 1
    mark_values(axes.xaxis, axis.values, list(places), 70 // (len(f"{max(axis.values):,.10g}") + 2))
    axes.set_xlim(places.min() - margin, places.max() + margin)
    axes.set_xlabel(chart.axis_label(0) + (" (log scale)" if axis.geometric else ""))
    axes.grid(color=GRID)
    legend(axes, entries)
    return figure


def _mark_failures(axes: Axes, places: pd.Series, values: pd.Series, statuses: pd.Series) -> dict[str, Any]:
    """A cross on each wrong value. A row with no value is marked on the lower edge."""
    entries = {}
    edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
    if (wrong := statuses == "wrong").any():
        entries["wrong"] = WRONG
        axes.plot(places[wrong], values[wrong], **WRONG)
        valueless = places[wrong & values.isna()]
        axes.plot(valueless, [0] * len(valueless), **WRONG, **edge)
    for status, colour in _ABSENT.items():
        if len(absent := places[statuses == status]):
            entries[status] = {
                "color": colour,
                "marker": "X" if colour == RED else "o",
                "ls": "",
                "mfc": "white",
            }
            axes.plot(absent, [0] * len(absent), zorder=5, **entries[status], **edge)
    return entries


def plot_bars(chart: Chart, quantity: Quantity) -> Plot:
    """For one case: a bar for each variant and dtype."""
    table = chart.table
    if table[quantity.column].isna().all():
        return chart.empty(quantity.name, quantity.needs)
    names, dtypes = list(chart.looks), chart.dtypes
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
        entries["limit"] = {
            "mfc": "white",
            "mec": INK,
            "marker": "d",
            "ms": 8,
            "ls": "",
        }  # legible on any bar
        axes.plot(limits, places[limits.index], **entries["limit"])
    if quantity.par:
        axes.axvline(quantity.par, color=GREEN if quantity is SHARE else INK, lw=0.8)
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", color=GRID)
    legend(axes, entries)
    return figure
