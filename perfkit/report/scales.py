"""Ticks and labels that several figures share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.axis import Axis as Scale
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter


def plain_ticks(scale: Scale, form: str = "{:,.10g}") -> None:
    """Numbers in `form` and not as powers of ten, on the major ticks only."""
    scale.set_major_formatter(FuncFormatter(lambda value, _: form.format(value)))
    scale.set_minor_formatter(NullFormatter())


def round_ticks(scale: Scale, low: float, high: float) -> None:
    """Round, plain numbers on a log scale."""
    scale.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    plain_ticks(scale)


def mark_values(scale: Scale, values: Sequence[float], places: Sequence[float], most: int) -> None:
    """Label as many of an axis's own values as there is room for, the round ones first."""
    room = (max(places) - min(places)) / most
    chosen: dict[float, float] = {}
    for value, place in sorted(
        zip(values, places, strict=True), key=lambda pair: pair[0] % 2 == 1 != pair[0]
    ):
        if all(abs(place - other) >= room for other in chosen):
            chosen[place] = value
    scale.set_ticks(list(chosen), [f"{value:,.10g}" for value in chosen.values()])


def right_labels(axes: Axes, texts: Sequence[str]) -> list[Text]:
    """A text at the right of each of the rows 0, 1, 2 and so on."""
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(texts)), texts, fontsize=9)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return right.get_yticklabels()
