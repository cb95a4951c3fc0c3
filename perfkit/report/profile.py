"""Plot a model's profile."""

from typing import Any

import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from perfkit.plumbing.words import plural
from perfkit.report.style import BLUE, GREY, INK, ORANGE, PINK, Plot, literal, tidy
from perfkit.timing.by_op import BETWEEN, TO_GPU, TO_HOST

_BARS = 10
_KINDS = {BLUE: "on the GPU", ORANGE: "on the CPU", PINK: "copy"}


def plot_profile(table: pd.DataFrame, title: str, caption: str) -> Plot:
    """Draw a bar for each of the largest rows of `table`, which is `Profile.df`."""
    shown, rest = table[:_BARS], table[_BARS:]
    if len(rest):
        sums = rest[["ms", "share", "calls", "flops_share"]].sum()
        others = {"op": f"({len(rest)} more)", "device": "", **sums}
        shown = pd.concat([shown, pd.DataFrame([others])], ignore_index=True)
    colours = [_colour(row.op, row.device) for row in shown.itertuples()]
    figure = Plot(title, 1.7 + 0.3 * len(shown), caption)
    axes = tidy(figure.subplots())
    axes.barh(shown.index, shown.ms, 0.7, color=colours)
    mark: dict[str, Any] = {"marker": "d", "ls": "", "mfc": "white", "mec": INK}
    axes.plot(shown.limit_ms, shown.index, **mark)
    ends = shown[["ms", "limit_ms"]].max(axis=1)
    for row, end in zip(shown.itertuples(), ends, strict=True):
        words = [f"{row.share:.0%}" if row.share >= 0.01 else "<1%"]
        if row.calls > 0:
            words.append(plural(row.calls, "call"))
        if row.flops_share >= 0.005:
            words.append(f"{row.flops_share:.0%} of counted FLOPs")
        place: dict[str, Any] = {"xytext": (7, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(", ".join(words), (end, row.Index), fontsize=8, **place)
    axes.set_yticks(shown.index, [literal(op if len(op) < 34 else f"{op[:32]}…") for op in shown.op])
    axes.set(xlabel="ms in one run", xlim=(0, 1.55 * ends.max() or 1), ylim=(len(shown) - 0.4, -0.6))
    key: list[Patch | Line2D] = [Patch(color=c, label=kind) for c, kind in _KINDS.items() if c in colours]
    if shown.limit_ms.notna().any():
        key.append(Line2D([], [], label="this GPU's limit", **mark))
    if len(key) > 1:
        axes.legend(handles=key, frameon=False, loc="lower right", fontsize=9)
    return figure


def _colour(op: str, device: str) -> str:
    if op == BETWEEN or not device:
        return GREY
    return PINK if op in (TO_GPU, TO_HOST) else ORANGE if device == "cpu" else BLUE
