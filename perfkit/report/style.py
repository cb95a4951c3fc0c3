"""The one look that every figure shares."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, ORANGE, RED, GREEN, PINK = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#009E73", "#CC79A7"
GREY, INK = "#999999", "#222222"


class Plot(Figure):
    """A figure that shows itself in a notebook without pyplot, and so without global state."""

    def __init__(self, title: str, height_inches: float = 4.0, caption: str = "") -> None:
        super().__init__(figsize=(8, height_inches), dpi=100, layout="constrained")
        self.suptitle(literal(title), x=0.01, ha="left", fontsize=12, fontweight="bold", wrap=True)
        if caption:
            self.supxlabel(literal(caption), x=0.01, ha="left", fontsize=8, color="#555555", wrap=True)

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def literal(text: str) -> str:
    """`text` as matplotlib must be given it, so that a pair of dollar signs is not set as a formula."""
    return text.replace("$", r"\$")


def tidy(axes: Axes) -> Axes:
    """Drop the box around `axes`, and keep any grid behind the data."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    return axes
