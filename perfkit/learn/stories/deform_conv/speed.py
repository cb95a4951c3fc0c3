"""Where the time goes."""

import re

import numpy as np
import pandas as pd

from perfkit.ops.deform_conv.investigation import FIRST, FUSED, LAST, PEER, SECOND
from perfkit.plumbing.words import number, ratio
from perfkit.report.style import BLUE, GREY, INK, ORANGE, PINK, RED, SKY, Plot, tidy
from perfkit.results import Results
from perfkit.results.recording import require_times

# The first pattern that is found in a kernel's name says what it does.
_JOBS = {
    "atomics, perhaps with other work": (r"col2im_kernel|atomics", RED),
    "sorted scatter, with other work": (r"(sorted|patch|narrow)_scatter", PINK),
    "gradients of offsets and mask": (r"col2im|point_grads", ORANGE),
    "sampling, perhaps with its product": (r"im2col|gather_columns|sample_", BLUE),
    "matrix products": (r"gemm|nvjet|cutlass|splitK|^Kernel2$", SKY),
    "layouts, copies and fills": (r"", GREY),
}


def float16_gain(results: Results) -> Plot:
    """Plot how much faster each pass is in float16 than in float32, for torchvision and the first and last version."""
    require_times(results)
    times = results.df.pivot_table("device_us", ["phase", "variant", "label"], "dtype", sort=False)
    gains = times.float32 / times.float16
    slower = gains["backward", PEER] < 1
    title = f"torchvision's backward pass is slower in float16 on {slower.sum()} of {len(slower)} cases"
    figure = Plot(title, 4.2, f"Each mark is one case. {results.provenance}")
    names = [PEER, FIRST, results.subject_name]
    for axes, phase in zip(figure.subplots(2, sharex=True), ("forward", "backward"), strict=True):
        for index, (name, colour) in enumerate(zip(names, (ORANGE, GREY, BLUE), strict=True)):
            values = gains[phase, name]
            axes.scatter(values, index + np.linspace(-0.2, 0.2, len(values)), color=colour, s=24)
        tidy(axes).axvline(1, color=INK, lw=0.8)
        axes.set_yticks(range(len(names)), names)
        axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(0, 1.05 * gains.max()))
        axes.set_title(phase, loc="left", fontsize=10)
    axes.set_xlabel("float32 time ÷ float16 time; left of the line, float16 is the slower")
    return figure


def time_by_kernel(results: Results) -> Plot:
    """Plot forward plus backward time by what the kernels do, for results that hold one case."""
    require_times(results)
    kernels = results.kernels
    kernels = kernels[(kernels["dtype"] == "float16") | (kernels.variant == PEER)]
    jobs = [
        next(job for job, (pattern, _) in _JOBS.items() if re.search(pattern, name)) for name in kernels.name
    ]
    bars = kernels.variant + ", " + kernels["dtype"]
    table = kernels.device_us.groupby([bars, np.array(jobs)], sort=False).sum().unstack(fill_value=0)
    table = table.reindex(index=sorted(table.index, key=lambda bar: (bar != f"{PEER}, float32", bar)))
    table = table.reindex(columns=list(_JOBS), fill_value=0)

    peer = table.loc[f"{PEER}, float16"]
    title = f"Atomics are {peer.iloc[0] / peer.sum():.0%} of torchvision's time in float16"
    figure = Plot(title, 3.0 + 0.3 * len(table), f"{kernels.case.iloc[0]}. {results.provenance}")
    # The fast versions would be slivers beside the slow ones, so they have a scale of their own.
    slow = table.index.str.startswith((PEER, FIRST, SECOND))
    parts = table[slow], table[~slow]
    panels = figure.subplots(2, height_ratios=[max(1, len(part)) for part in parts])
    for axes, part in zip(panels, parts, strict=True):
        for job, (_, colour) in _JOBS.items():
            left = part.cumsum(axis=1)[job] - part[job]
            drawn = tidy(axes).barh(part.index, part[job], left=left, color=colour, label=job)
        axes.bar_label(drawn, [f"{number(us)} µs" for us in part.sum(axis=1)], padding=3, fontsize=9)
        axes.set_xlim(0, 1.14 * part.sum(axis=1).max())
        axes.invert_yaxis()
    zoom = parts[0].sum(axis=1).max() / parts[1].sum(axis=1).max()
    axes.set_title(f"magnified {zoom:.0f} times", loc="left", size=10)
    axes.set_xlabel("GPU time, forward plus backward, µs")
    figure.axes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize=9, frameon=False)
    return figure


def by_offset_size(results: Results, plain: Results) -> Plot:
    """Plot the total time against `offset_px`, above a plain convolution of the same shape."""
    require_times(results)
    totals = results.df.query("phase == 'total'").assign(px=[row.case["offset_px"] for row in results.rows])
    times = totals.pivot(index="px", columns="variant", values="device_us")
    gains = times[PEER] / times[LAST]
    title = f"The gain over torchvision runs from {ratio(gains.min())} to {ratio(gains.max())}"
    case = {key: value for key, value in results.rows[0].case.items() if key != "offset_px"}
    figure = Plot(title, 4.4, f"x={case['x']}, {case['out_channels']} outputs, float16. {results.provenance}")
    axes = tidy(figure.subplots())
    positions = range(len(times))
    for name, colour, marker in ((PEER, ORANGE, "D"), (FUSED, SKY, "s"), (LAST, BLUE, "o")):
        axes.plot(positions, times[name], color=colour, marker=marker, label=name)
    floor = pd.Series(plain.summary().device_us).iloc[0]
    axes.axhline(floor, color=INK, ls="--", lw=1, label="a plain cuDNN convolution")
    ticks = [tick for power in range(7) for tick in (10**power, 2 * 10**power, 5 * 10**power)]
    axes.set(yscale="log", ylabel="forward plus backward, µs (log scale)")
    axes.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(floor / 1.3, 1.3 * times.max(axis=None))
    axes.set_xticks(positions, [f"{px:g}" for px in times.index])
    axes.set_xlabel("standard deviation of the offsets, pixels")
    axes.grid(color="#E6E6E6")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=9)
    return figure
