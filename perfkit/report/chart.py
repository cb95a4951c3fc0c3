"""What the figures of a sweep over axes share: the quantities, the table behind them, and each variant's look."""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Scale
from matplotlib.lines import Line2D

from perfkit.plumbing.words import number, ratio
from perfkit.report.scales import plain_ticks, round_ticks
from perfkit.report.style import BLUE, GREY, PEER_LOOKS, RED, SKY, Plot, literal
from perfkit.results import Results, Row
from perfkit.results.rows import POINT
from perfkit.sweep.axes import LETTERS, Axis, numbers, pattern

HEIGHT_INCHES = 3.7  # so that a laptop's screen holds a figure and the explorer's controls
WRONG: dict[str, Any] = {"color": RED, "marker": "x", "markersize": 10, "mew": 1.8, "ls": "", "zorder": 5}
_BETWEEN = (SKY, "#6A51A3", "#8C6D31", "#A6A600", "#1B7F79")


@dataclass(frozen=True)
class Quantity:
    name: str
    column: str  # of Chart.table
    text: Callable[[float], str]
    sentence: str  # follows a variant's name, and takes a value or a range
    needs: str
    par: float | None = None  # the value to hold it against


def _rough(value: float) -> str:
    """Two significant digits, or a whole number where those would need an exponent, as in 580."""
    return f"{value:,.0f}" if 10 <= value < 1e6 else f"{value:.2g}"


TIME = Quantity("time", "device_us", number, "takes {} µs", "a variant that ran")
SPEEDUP = Quantity(
    "speed-up over the baseline", "speedup", ratio, "has {} the baseline's speed", "a timed baseline", 1
)
VS_PEER = Quantity(
    "speed-up over the best peer", "vs_best_peer", ratio, "has {} the best peer's speed", "a timed peer", 1
)
SHARE = Quantity(
    "share of the limit",
    "share_of_limit",
    "{:.0%}".format,
    "reaches {} of the limit",
    "a right variant, and a GPU's measured limits",
    1,
)
OVER_BUDGET = Quantity(
    "error ÷ budget", "error_over_budget", _rough, "uses {} of its error budget", "a check", 1
)
ERROR = Quantity(
    "relative error", "error", _rough, "has a relative error of {}", "results that keep each error"
)


@dataclass(frozen=True)
class Chart:
    """One phase of the results of a grid with these axes, of which there may be none."""

    results: Results
    axes: Sequence[Axis] = ()
    phase: str = "total"

    @cached_property
    def table(self) -> pd.DataFrame:
        """A line for each row, timed or not, with its place on the axes in `n` and `m`."""
        lines, rows = self.results.df, self.results.rows
        shared = [*POINT, "variant", "role", "status", "error_over_budget"]
        table = lines[lines.phase == "total"][shared].merge(lines[lines.phase == self.phase], "left", shared)
        for axis, letter in zip(self.axes, LETTERS, strict=False):
            table[letter] = [numbers(row.case)[axis.slots[0]] for row in rows]
        return table.assign(error=[self._error(row) for row in rows])

    @cached_property
    def looks(self) -> dict[str, dict[str, Any]]:
        """A colour and a marker for each variant: the baseline is grey, the subject blue, the peers warm."""
        roles = {row.variant: row.role for row in self.results.rows}
        between = itertools.cycle(zip(_BETWEEN, "<>pPh", strict=True))
        peers = itertools.cycle(PEER_LOOKS)
        looks = {name: next(peers if role == "peer" else between) for name, role in roles.items()}
        looks |= {self.results.baseline: (GREY, "s"), self.subject: (BLUE, "o")}
        return {name: {"color": looks[name][0], "marker": looks[name][1]} for name in roles}

    @cached_property
    def subject(self) -> str:
        """The variant that a title is about."""
        return self.results.subject_name

    @property
    def dtypes(self) -> list[str]:
        return list(self.table["dtype"].unique())

    def label(self, quantity: Quantity) -> str:
        if quantity is TIME:
            return f"{'GPU' if self.results.environment.gpu else 'wall'} time, µs"
        if quantity is SPEEDUP:
            return literal(f"speed-up over {self.results.baseline}")
        return literal(self._naming_the_peer(quantity.name))

    def axis_label(self, place: int) -> str:
        """With the letter that stands for it in the caption's shapes."""
        name = self.axes[place].name
        return literal(f"{LETTERS[place]} = {name}" if "[" in name else name)

    def title(self, quantity: Quantity, variant: str | None = None) -> str:
        variant = variant or self.subject
        lines = self.table[self.table.variant == variant]
        values, wrong = lines[quantity.column].dropna(), (lines.status == "wrong").sum()
        verdict = f"WRONG at {wrong} of {len(lines)} points" if len(lines) > 1 else "WRONG"
        if values.empty:
            return f"{variant} is {verdict}" if wrong else f"{self.results.op}: {quantity.name}"
        ends = dict.fromkeys(map(quantity.text, (values.min(), values.max())))
        title = f"{variant} {self._naming_the_peer(quantity.sentence.format(' to '.join(ends)))}"
        return f"{title}, and is {verdict}" if wrong else title

    def caption(self, quantity: Quantity | None = None) -> str:
        timed = {phase for row in self.results.rows for phase in row.timings}
        whole = " plus ".join(sorted(timed, reverse=True))
        phase = whole if self.phase == "total" or quantity is OVER_BUDGET else self.phase
        case = textwrap.shorten(pattern(self.results.rows[0].case, self.axes), 300)
        peers = f"peers: {', '.join(self._peers)}" if quantity is VS_PEER and self._peers[1:] else ""
        facts = filter(None, [case, ", ".join(self.dtypes), phase, peers])
        return f"{'; '.join(facts)}. {self.results.provenance}"

    def empty(self, name: str, needs: str) -> Plot:
        """In place of a figure that has nothing to show, why."""
        rows = self.results.rows
        if self.results.emulated and any(row.tested for row in rows):
            why = "Timing needs a GPU. The “error” view shows what was checked."
        elif not any(row.timings for row in rows):
            why = f"Its rows are {' or '.join(self.table.status.unique())}."
        elif self.phase == "backward" and not any("backward" in row.timings for row in rows):
            why = "There is no backward pass, since no input requires grad."
        else:
            why = f"It needs {needs}."
        return Plot(f"{self.results.op}: no {name} to show. {why}", 1.1, self.caption())

    @property
    def _peers(self) -> list[str]:
        return list(self.table[self.table.role == "peer"].variant.unique())

    def _naming_the_peer(self, text: str) -> str:
        """A lone peer need not be the best that there is, so it goes by its name."""
        return text.replace("the best peer", self._peers[0]) if len(self._peers) == 1 else text

    def _error(self, row: Row) -> float:
        chosen = [
            error
            for tensor, error in row.errors.items()
            if self.phase in ("total", "backward" if tensor.startswith("grad ") else "forward")
        ]
        return max(chosen, default=math.nan)


def finite(values: pd.Series) -> pd.Series:
    return values.where(values.abs() < math.inf)


def fit(axes: Axes, which: str, values: pd.Series, quantity: Quantity, label: str) -> None:
    """Scale "x" or "y" for `values`: by logarithms if they span decades, and otherwise from zero."""
    values = finite(values).dropna()
    positive = [*values[values > 0], *([quantity.par] if quantity.par else [])] or [1]
    low, high = min(positive), max(positive)
    scale: Scale = getattr(axes, f"{which}axis")
    if high <= 12 * low or quantity is SHARE or (quantity is OVER_BUDGET and high < 3):
        axes.set(**{f"{which}lim": (0, 1.07 * high), f"{which}label": label})
    else:
        axes.set(**{f"{which}label": f"{label} (log scale)"})
        if values.min() > 0:
            getattr(axes, f"set_{which}scale")("log")
            axes.set(**{f"{which}lim": (low / 1.4, high * 1.4)})
            round_ticks(scale, low, high)
        else:  # an exact result has no error, and a pass that launches nothing takes no time
            getattr(axes, f"set_{which}scale")("symlog", linthresh=10 ** math.floor(math.log10(low)))
            axes.set(**{f"{which}lim": (0, high * 1.4)})
    suffix = "×" if quantity in (SPEEDUP, VS_PEER) else ""
    plain = "{:.0%}" if quantity is SHARE else "{:,.6g}" if quantity is ERROR else "{:,.10g}" + suffix
    plain_ticks(scale, plain)


def legend(axes: Axes, entries: dict[str, dict[str, Any]]) -> None:
    """From each entry's look: above the axes, or beside them if it is long."""
    labels = [literal(textwrap.shorten(name, 44, placeholder="…") or name[:44]) for name in entries]
    handles = [Line2D([], [], **look) for look in entries.values()]
    columns = max(1, 100 // (max(map(len, labels)) + 7))
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns, "fontsize": 9}
    if len(labels) > 2 * columns:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 8}
    axes.legend(handles, labels, frameon=False, columnspacing=1.2, borderaxespad=0.2, **place)
