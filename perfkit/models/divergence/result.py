"""What `diverge` and `compare_backends` return."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import BaseModel, PrivateAttr

from perfkit.device import Environment
from perfkit.display import card, cell
from perfkit.models.divergence.lanes import ROOT
from perfkit.models.divergence.suspect import Suspect

if TYPE_CHECKING:
    from perfkit.report.style import Plot

_SHOWN_ROWS = 8


class Row(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """docs/models.md describes the columns."""

    layer: str
    call: int
    kind: str
    ran_on: str
    precision: str
    accumulated_error: float
    own_error: float
    budget: float
    over_budget: float
    verdict: str


class _Shown(BaseModel, ser_json_inf_nan="strings"):
    """A headline, notes and a table, with where they came from. `model_dump_json` saves it."""

    environment: Environment
    origin: str = "Measured now"

    @property
    def provenance(self) -> str:
        return f"{self.origin} on {self.environment}."

    @property
    def passed(self) -> bool:
        raise NotImplementedError

    def _parts(self) -> tuple[list[str], pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        lines, table = self._parts()
        shown = [table.to_string(index=False, float_format=cell)] if len(table) else []
        return "\n".join([*lines, *shown, self.provenance])

    __str__ = __repr__

    def _repr_html_(self) -> str:
        (headline, *notes), table = self._parts()
        shown = table.to_html(index=False, float_format=cell, border=0) if len(table) else ""
        return card(headline, notes, shown, [self.provenance], self.passed)


class Divergence(_Shown):
    """`first` names the first wrong layer, or is None. `df` has a row for each call of each layer."""

    first: str | None
    problem: str
    rows: list[Row]
    notes: list[str]
    _suspect: Suspect | None = PrivateAttr(None)

    @property
    def passed(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.passed

    @property
    def df(self) -> pd.DataFrame:
        return pd.DataFrame([row.model_dump() for row in self.rows], columns=list(Row.model_fields))

    @property
    def wrong(self) -> list[str]:
        """Every wrong layer."""
        return list(dict.fromkeys(row.layer for row in self.rows if row.verdict.startswith("wrong")))

    @property
    def output_error(self) -> float:
        """The RMS error of the model's output, as a share of the RMS of the reference's."""
        return next((row.accumulated_error for row in self.rows if row.layer == ROOT), math.nan)

    @property
    def ran_on(self) -> str:
        places = Counter(place for row in self.rows for place in row.ran_on.split(" + ") if place)
        return " + ".join(place for place, _ in places.most_common())

    @property
    def inputs(self) -> tuple[Any, ...]:
        """What the first wrong layer was given, in the model's dtype and strides."""
        return self.suspect[2]

    @property
    def suspect(self) -> tuple[Any, Any, tuple[Any, ...]]:
        """The first wrong layer, its reference and its inputs: `pk.check(*result.suspect)`."""
        if self.passed:
            raise ValueError("No layer is wrong, so there is none to check.")
        if self._suspect is None:
            raise ValueError("Only a live comparison keeps the wrong layer, and only one that a module has.")
        return self._suspect.for_check()

    def plot(self) -> "Plot":
        """Both errors by depth: what has piled up, and each layer's own beside its budget."""
        from perfkit.report.depth import plot_divergence

        return plot_divergence(self)

    def _parts(self) -> tuple[list[str], pd.DataFrame]:
        table = self.df
        if self.passed:
            headline = f"No layer is wrong: the worst uses {table.over_budget.max():.2g} of its budget."
        else:
            headline = f"The first wrong layer is {self.first}: {self.problem}."
        summary = f"The output is off by {self.output_error:.2g} of its RMS. It ran on {self.ran_on}."
        wrong = table[table.verdict.str.startswith("wrong")]
        more = [f"{len(wrong)} calls are wrong: .df has them all."] if len(wrong) > _SHOWN_ROWS else []
        return [headline, summary, *self.notes, *more], wrong.head(_SHOWN_ROWS)


class Backends(_Shown):
    """Several ways to run a model, beside one reference. `backends["name"]` is that one's Divergence."""

    divergences: dict[str, Divergence]
    wall_ms: dict[str, float]
    gpu_ms: dict[str, float | None]
    notes: list[str]

    def __getitem__(self, name: str) -> Divergence:
        return self.divergences[name]

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.divergences.values())

    @property
    def df(self) -> pd.DataFrame:
        rows = [
            [name, each.ran_on, each.output_error, each.df.over_budget.max(), each.first, self.wall_ms[name]]
            for name, each in self.divergences.items()
        ]
        columns = ["backend", "ran_on", "output_error", "worst_over_budget", "first_wrong", "wall_ms"]
        table = pd.DataFrame(rows, columns=columns)
        return table.assign(gpu_ms=table.backend.map(self.gpu_ms).astype(float))

    def plot(self) -> "Plot":
        """Each backend's error and time."""
        from perfkit.report.depth import plot_backends

        return plot_backends(self)

    @property
    def headline(self) -> str:
        if wrong := sum(not each.passed for each in self.divergences.values()):
            return f"A layer is wrong in {wrong} of {len(self.divergences)} backends"
        return "Rounding explains every difference"

    def _parts(self) -> tuple[list[str], pd.DataFrame]:
        notes = [f"{name}: {note}" for name, each in self.divergences.items() for note in each.notes]
        table = self.df.fillna({"first_wrong": "none"}).dropna(axis="columns", how="all")
        if "gpu_ms" in table:
            table["gpu_ms"] = [f"{each:.3g}" if each >= 0 else "" for each in table.gpu_ms]
        return [f"{self.headline}.", *notes, *self.notes], table
