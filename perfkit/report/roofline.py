"""The roofline figure: each case's throughput, under the GPU's speed of light."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfkit.device import Limits, Traffic
from perfkit.device.limits import rate_key
from perfkit.plumbing.words import number
from perfkit.report.chart import HEIGHT_INCHES, WRONG, Chart, legend
from perfkit.report.scales import round_ticks
from perfkit.report.style import DASHES, GREEN, GRID, INK, Plot, tidy


def plot_roofline(chart: Chart) -> Plot:
    """Draw FLOP/s by arithmetic intensity where there are matrix products, and otherwise bandwidth by size."""
    limits = chart.results.limits
    work = [
        [traffic for phase, traffic in row.traffic.items() if chart.phase in (phase, "total")]
        for row in chart.results.rows
    ]
    table = chart.table.assign(work=pd.Series(work, dtype=object), moved=chart.table.moved_bytes)
    table = table.query(
        "device_us > 0 and moved > 0 and limit_us > 0"
    )  # a beaten or unknown limit is no roof
    if limits is None or table.empty:
        needs = (
            "rows that have a limit, and the bytes and FLOPs behind it"
            if limits
            else "a GPU's measured limits"
        )
        return chart.empty("roofline", needs)

    arithmetic = (table.flops > 0).all()
    table["x"] = table.flops / table.moved if arithmetic else table.moved / 1e6
    table["rate"] = (table.flops if arithmetic else table.moved) / table.device_us / 1e6
    unit = "TFLOP/s" if arithmetic else "TB/s"
    right = table[(table.variant == chart.subject) & (table.status == "ok")]
    title = f"{chart.results.op}: roofline"
    if len(right):
        best = right.loc[right.rate.idxmax()]
        title = f"{chart.subject} peaks at {number(best.rate)} {unit}, {best.share_of_limit:.0%} of its limit"
    figure = Plot(title, HEIGHT_INCHES, chart.caption())
    axes = tidy(figure.subplots())

    entries: dict[str, Any] = {name: style | {"ls": ""} for name, style in chart.styles.items()}
    peak_tb_per_s = limits.df.tb_per_s.max()
    styles = zip(itertools.cycle(DASHES), itertools.cycle(("full", "none", "left", "top")))
    for (dtype, lines), (dash, fill) in zip(table.groupby("dtype", sort=False), styles, strict=False):
        for name, points in lines.groupby("variant", sort=False):
            axes.plot(points.x, points.rate, fillstyle=fill, zorder=3, **entries[name])
        if len(chart.dtypes) > 1:
            entries[dtype] = {"color": INK, "marker": "o", "fillstyle": fill, "ls": dash}
        low, high = table.x.min() / 4, table.x.max() * 4
        if arithmetic:
            # A float32 row's limit may have been computed with the TF32 rate, which is higher.
            rates = [_peak_tflops(limits, traffic, dtype) for passes in lines.work for traffic in passes]
            peak = max(*rates, (lines.flops / lines.limit_us).max() / 1e6)
            ridge = peak / peak_tb_per_s
            xs = np.array([min(low, ridge / 4), ridge, max(high, ridge * 4)])
            roof = np.minimum(peak, xs * peak_tb_per_s)
        else:
            xs = np.geomspace(low, high, 60)
            largest = lines.work[lines.moved.idxmax()]
            roof = np.array([_bandwidth(limits, largest, 1e6 * mb, dtype) for mb in xs])
        axes.plot(xs, roof, color=GREEN, ls=dash)
    entries["limit"] = {"color": GREEN}
    if len(wrong := table[table.status == "wrong"]):
        entries["wrong"] = WRONG
        axes.plot(wrong.x, wrong.rate, **WRONG)

    across = "matrix FLOPs for each byte read or written" if arithmetic else "bytes read plus written, MB"
    axes.set(xscale="log", yscale="log", xlabel=f"{across} (log scale)", ylabel=f"{unit} (log scale)")
    round_ticks(axes.xaxis, *axes.get_xlim())
    round_ticks(axes.yaxis, *axes.get_ylim())
    axes.grid(color=GRID)
    legend(axes, entries)
    return figure


def _peak_tflops(limits: Limits, traffic: Traffic, dtype: str) -> float:
    """Return the rate of its products, which for 8-bit factors is not that of the case's dtype."""
    return max(limits.tflops.get(rate_key(name), 0) for name in traffic.flops_by_dtype or [dtype])


def _moved(passes: Sequence[Traffic]) -> int:
    return sum(traffic.read_bytes + traffic.written_bytes for traffic in passes)


def _bandwidth(limits: Limits, passes: Sequence[Traffic], total_bytes: float, dtype: str) -> float:
    """Return the highest TB/s that the same mix of reads and writes can reach at another size."""
    factor, limit_us = total_bytes / _moved(passes), 0.0
    for traffic in passes:
        scaled = Traffic(round(traffic.read_bytes * factor), round(traffic.written_bytes * factor))
        limit_us += limits.floor_us(scaled, dtype)
    return total_bytes / (limit_us or np.inf) / 1e6
