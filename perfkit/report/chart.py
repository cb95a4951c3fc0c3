"""What the figures of a sweep over axes share: the quantities, their table, and each variant's style."""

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

from perfkit.plumbing.words import budgets, number, ratio
from perfkit.report.scales import plain_ticks, round_ticks
from perfkit.report.style import BLUE, GREEN, GREY, INK, PEER_STYLES, RED, SKY, Plot, literal
from perfkit.results import Results, Row
from perfkit.results.rows import NOT_COMPILED, POINT, compiler_line, with_shown_statuses
from perfkit.sweep.axes import LETTERS, Axis, numbers, pattern

HEIGHT_INCHES = 3.7  # so that a laptop's screen holds a figure and the explorer's controls
WRONG: dict[str, Any] = {"color": RED, "marker": "x", "markersize": 10, "mew": 1.8, "ls": "", "zorder": 5}
_OTHER_VARIANT_COLOURS = (SKY, "#6A51A3", "#8C6D31", "#A6A600", "#1B7F79")


@dataclass(frozen=True)
class Quantity:
    """Something that a figure can show for each row."""

    name: str
    column: str  # of Chart.table
    text: Callable[[float], str]
    sentence: str  # follows a variant's name in a title, and takes a value or a range
    needs: str  # what an empty figure says is missing
    reference: float | None = None  # where a line is drawn to compare with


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
    "a right variant, and a GPU's limit that is known and not beaten",
    1,
)
OVER_BUDGET = Quantity(
    "error ÷ budget", "error_over_budget", budgets, "uses {} of its error budget", "a check", 1
)
ERROR = Quantity(
    "relative error", "error", budgets, "has a relative error of {}", "results that keep each error"
)


@dataclass(frozen=True)
class Chart:
    """One phase of the results of a sweep over `axes`. With no axes, they are of a single case."""

    results: Results
    axes: Sequence[Axis] = ()
    phase: str = "total"

    @cached_property
    def subject(self) -> str:
        """The variant that a title is about."""
        return self.results.subject_name

    @cached_property
    def table(self) -> pd.DataFrame:
        """A line for each row, timed or not, with its place on the axes in `n` and `m`."""
        # As in the report, a subject that is itself a peer is compared with the other peers.
        rows = [
            row.model_copy(update={"role": "variant"}) if row.variant == self.subject else row
            for row in self.results.rows
        ]
        lines = with_shown_statuses(self.results.model_copy(update={"rows": rows}).df)
        shared = [*POINT, "variant", "role", "status", "error_over_budget"]
        table = lines[lines.phase == "total"][shared].merge(lines[lines.phase == self.phase], "left", shared)
        for axis, letter in zip(self.axes, LETTERS, strict=False):
            table[letter] = [numbers(row.case)[axis.slots[0]] for row in rows]
        return table.assign(error=[self._error(row) for row in rows])

    @cached_property
    def styles(self) -> dict[str, dict[str, Any]]:
        """A colour and a marker for each variant: the baseline is grey, the subject blue, the peers warm."""
        roles = {row.variant: row.role for row in self.results.rows}
        variants = itertools.cycle(zip(_OTHER_VARIANT_COLOURS, "<>pPh", strict=True))
        peers = itertools.cycle(PEER_STYLES)
        styles = {name: next(peers if role == "peer" else variants) for name, role in roles.items()}
        styles |= {self.results.baseline: (GREY, "s"), self.subject: (BLUE, "o")}
        return {name: {"color": styles[name][0], "marker": styles[name][1]} for name in roles}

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
        """Return an axis's name, with the letter that stands for it in the caption's shapes."""
        name = self.axes[place].name
        return literal(f"{LETTERS[place]} = {name}" if "[" in name else name)

    def title(self, quantity: Quantity, variant: str | None = None) -> str:
        variant = variant or self.subject
        lines = self.table[self.table.variant == variant]
        values, wrong = lines[quantity.column].dropna(), (lines.status == "wrong").sum()
        verdict = f"WRONG at {wrong} of {len(lines)} points" if len(lines) > 1 else "WRONG"
        if values.empty and (
            error := compiler_line(row for row in self.results.rows if row.variant == variant)
        ):
            return f"{variant} {NOT_COMPILED.upper()}\n{error}"
        if values.empty:
            return f"{variant} is {verdict}" if wrong else f"{self.results.op}: {quantity.name}"
        ends = dict.fromkeys(map(quantity.text, (values.min(), values.max())))
        title = f"{variant} {self._naming_the_peer(quantity.sentence.format(' to '.join(ends)))}"
        title = f"UNCHECKED: {title}" if (lines.status == "unchecked").any() else title
        return f"{title}, and is {verdict}" if wrong else title

    def caption(self, quantity: Quantity | None = None) -> str:
        timed = {phase for row in self.results.rows for phase in row.timings}
        whole = " plus ".join(sorted(timed, reverse=True))
        phase = whole if self.phase == "total" or quantity is OVER_BUDGET else self.phase
        case = textwrap.shorten(pattern(self.results.rows[0].case, self.axes), 300)
        facts = [case, ", ".join(self.dtypes), phase]
        if quantity is VS_PEER and len(peers := self.table[self.table.role == "peer"].variant.unique()) > 1:
            facts.append(f"peers: {', '.join(peers)}")
        return f"{'; '.join(filter(None, facts))}. {self.results.provenance}"

    def empty(self, name: str, needs: str) -> Plot:
        """Return a figure that says why there is nothing to show."""
        rows = self.results.rows
        if uncompiled := [row for row in rows if row.compile_error and row.variant == self.subject]:
            why = f"{self.subject} {NOT_COMPILED}.\n{compiler_line(uncompiled)}"
        elif self.results.emulated and any(row.tested for row in rows):
            why = "Timing needs a GPU. The “error” view shows what was checked."
        elif not any(row.timings for row in rows):
            why = f"Its rows are {' or '.join(dict.fromkeys(row.status for row in rows))}."
        elif all(row.status == "unchecked" for row in rows if row.timings):
            why = "Nothing was checked."
        elif self.phase == "backward" and not any("backward" in row.timings for row in rows):
            why = "There is no backward pass, since no input requires grad."
        else:
            why = f"It needs {needs}."
        return Plot(f"{self.results.op}: no {name} to show. {why}", 1.1, self.caption())

    def _naming_the_peer(self, text: str) -> str:
        """Put the best peer's name in `text`, if it is the same one at every point."""
        peers = self.table.query("role == 'peer' and device_us >= 0").sort_values("device_us", kind="stable")
        best = peers.drop_duplicates(POINT).variant.unique()
        return text.replace("the best peer", best[0]) if len(best) == 1 else text

    def _error(self, row: Row) -> float:
        errors = [
            error
            for tensor, error in row.errors.items()
            if self.phase in ("total", "backward" if tensor.startswith("grad ") else "forward")
        ]
        return max(errors, default=math.nan)


def finite(values: pd.Series) -> pd.Series:
    return values.where(values.abs() < math.inf)


def fit(axes: Axes, which: str, values: pd.Series, quantity: Quantity, label: str) -> None:
    """Scale and label the axis "x" or "y": a log scale if `values` span decades, and otherwise from zero."""
    values = finite(values).dropna()
    positive = [*values[values > 0], *filter(None, [quantity.reference])] or [1]
    low, high = min(positive), max(positive)
    scale: Scale = getattr(axes, f"{which}axis")
    set_scale, set_limits = getattr(axes, f"set_{which}scale"), getattr(axes, f"set_{which}lim")
    is_linear = high <= 12 * low or quantity is SHARE or (quantity is OVER_BUDGET and high < 3)
    if is_linear:
        set_limits(0, 1.07 * high)
    elif values.min() > 0:
        set_scale("log")
        set_limits(low / 1.4, high * 1.4)
        round_ticks(scale, low, high)
    else:  # an exact result has no error, and a pass that launches nothing takes no time
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(low)))
        set_limits(0, high * 1.4)
    scale.set_label_text(label if is_linear else f"{label} (log scale)")
    formats = {SHARE: "{:.0%}", ERROR: "{:,.6g}", SPEEDUP: "{:,.10g}×", VS_PEER: "{:,.10g}×"}
    plain_ticks(scale, formats.get(quantity, "{:,.10g}"))
    if quantity.reference:
        line = axes.axvline if which == "x" else axes.axhline
        line(quantity.reference, color=GREEN if quantity is SHARE else INK, lw=0.8, zorder=1)


def legend(axes: Axes, entries: dict[str, dict[str, Any]]) -> None:
    """Draw a legend from a line style for each name: above the axes, or beside them if it is long."""
    labels = [literal(textwrap.shorten(name, 44, placeholder="…") or name[:44]) for name in entries]
    handles = [Line2D([], [], **style) for style in entries.values()]
    columns = max(1, 100 // (max(map(len, labels)) + 7))
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns, "fontsize": 9}
    if len(labels) > 2 * columns:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 8}
    axes.legend(handles, labels, frameon=False, columnspacing=1.2, borderaxespad=0.2, **place)
