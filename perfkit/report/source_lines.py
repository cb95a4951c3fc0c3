"""Draw the emulator's counts by source line: what each line needs, and what it wastes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes

from perfkit.plumbing.words import clipped, number
from perfkit.report.scales import left_labels, right_labels
from perfkit.report.style import BLUE, ORANGE, PINK

_MOST_BARS = 8
_LEAST_IDLE = 0.25  # of a line's lanes, for its steps to be drawn


class Count(NamedTuple):
    """One kind of operation on one line."""

    line: str
    words: str
    needed: float = 0
    wasted: float = 0
    atomics: float = 0  # counts alone cannot say how many of them are needed

    @property
    def total(self) -> float:
        return self.needed + self.wasted + self.atomics


def largest_counts(table: pd.DataFrame) -> list[Count]:
    """Return the largest counts in `table`, which is `Explanation.df`, in the order of the source."""
    several = table.name.nunique() > 1
    counts = [count for row in table.itertuples() for count in _counts(row, several)]
    largest = sorted(range(len(counts)), key=lambda index: -counts[index].total)[:_MOST_BARS]
    return [counts[index] for index in sorted(largest)]


def draw_counts(axes: Axes, counts: Sequence[Count], width: float) -> None:
    """Draw a bar for each count, on a scale that ends at `width`."""
    table, left = pd.DataFrame(counts), 0
    for part, colour in (("needed", BLUE), ("wasted", ORANGE), ("atomics", PINK)):
        if table[part].any():
            axes.barh(table.index, table[part], 0.65, left=left, color=colour, label=part)
            left += table[part]
    for label in (*left_labels(axes, list(table.line)), *right_labels(axes, list(table.words))):
        label.set_fontsize(8)
    axes.set_xlim(0, width)


def _counts(row: Any, with_kernel: bool) -> Iterator[Count]:
    place = (f"{clipped(row.name, 22)}, " if with_kernel else "") + clipped(row.place, 28)
    line = f"{place}\n{clipped(row.text, 44)}"
    for count, fewest, unit in (
        (row.sectors, row.fewest_sectors, "sectors"),
        (row.wavefronts, row.fewest_wavefronts, "shared passes"),
    ):
        if count:
            excess = f"\n{number(count / fewest)}× those needed" if count > fewest > 0 else ""
            yield Count(line, f"{count:,} {unit}{excess}", min(count, fewest), max(0, count - fewest))
    if row.atomics:
        words = f"{row.atomics:,} atomics\n{row.most_on_one_address:,} on one address"
        yield Count(line, words, atomics=row.atomics)
    if row.warp_steps and (idle := 1 - row.lane_steps / row.possible_lane_steps) >= _LEAST_IDLE:
        words = f"{row.warp_steps:,} warp steps\n{idle:.0%} of lanes idle"
        yield Count(line, words, row.warp_steps * (1 - idle), row.warp_steps * idle)
