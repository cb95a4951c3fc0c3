"""Ticks, labels and legends that several figures share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis as Scale
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullFormatter

from perfkit.report.style import literal


def plain_ticks(scale: Scale, form: str = "{:,.10g}") -> None:
    """Label only the major ticks, with numbers in the format `form` and not as powers of ten."""
    scale.set_major_formatter(lambda value, _: form.format(value))
    scale.set_minor_formatter(NullFormatter())


def round_ticks(scale: Scale, low: float, high: float) -> None:
    """Put the ticks of a log scale at round numbers."""
    scale.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    plain_ticks(scale)


def mark_values(scale: Scale, values: Sequence[float], places: Sequence[float], most: int) -> None:
    """Put ticks at about `most` of the values that were swept. Odd sizes are the first to be left out."""
    gap = (max(places) - min(places)) / most
    chosen: dict[float, float] = {}
    for value, place in sorted(
        zip(values, places, strict=True), key=lambda tick: tick[0] % 2 == 1 != tick[0]
    ):
        if all(abs(place - other) >= gap for other in chosen):
            chosen[place] = value
    scale.set_ticks(list(chosen), [f"{value:,.10g}" for value in chosen.values()])


def left_labels(axes: Axes, names: Sequence[str]) -> list[Text]:
    """Give the figure a row for each name, at y = 0, 1, 2 and so on from the top, and return the labels."""
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    return axes.get_yticklabels()


def right_labels(axes: Axes, texts: Sequence[str]) -> list[Text]:
    """Write a text at the right of each of those rows, and return the labels."""
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(texts)), texts, fontsize=9)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return right.get_yticklabels()


def legend_above(axes: Axes, edge: str, x: float, columns: int) -> None:
    """Draw the legend above the axes, with its "left", "center" or "right" at `x`, a share of their width."""
    place: dict[str, Any] = {"loc": f"lower {edge}", "bbox_to_anchor": (x, 1)}
    axes.legend(ncols=columns, frameon=False, fontsize=9, columnspacing=1, **place)
