"""What `diverge` and `compare_backends` return."""

import math
from collections import Counter
from typing import Any

import pandas as pd
from pydantic import BaseModel, PrivateAttr

from perfkit.checking.evidence import CANNOT_PASS, LIMITS, UNTESTED, Evidence
from perfkit.device import Environment
from perfkit.models.divergence.lanes import ROOT
from perfkit.models.divergence.suspect import Suspect
from perfkit.plumbing.display import Figure, call_report, card
from perfkit.plumbing.words import cell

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
        return self.environment.provenance(self.origin)

    @property
    def passed(self) -> bool:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.passed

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
    """`first` names the first wrong layer, or is None. `df` has a row for each call of each layer.

    It is false if a layer is wrong, if a pass stopped early, or if every layer is NaN or random.
    """

    first: str | None
    problem: str
    rows: list[Row]
    notes: list[str]
    evidence: Evidence = "values"  # the most that any layer's result could show
    finished: bool = True
    _suspect: Suspect | None = PrivateAttr(None)

    @property
    def passed(self) -> bool:
        return self.first is None and self.finished and self.evidence not in CANNOT_PASS

    @property
    def verdict(self) -> str:
        """One of "ok", "wrong", "unfinished" and "not tested"."""
        if self.first is not None:
            return "wrong"
        if not self.finished:
            return "unfinished"
        return "not tested" if self.evidence in UNTESTED else "ok"

    @property
    def headline(self) -> str:
        if self.verdict == "wrong":
            return f"The first wrong layer is {self.first}: {self.problem}."
        if self.verdict == "unfinished":
            return "Unfinished: a pass stopped early, so some layers were not judged."
        if self.evidence != "values":
            return LIMITS[self.evidence]
        worst = f"the worst uses {self.df.over_budget.max():.2g} of its budget"
        if skipped := sum(row.verdict != "ok" for row in self.rows):
            return f"No judged layer is wrong: {worst}. Not judged: {skipped} of {len(self.rows)} calls."
        return f"No layer is wrong: {worst}."

    @property
    def df(self) -> pd.DataFrame:
        return pd.DataFrame([row.model_dump() for row in self.rows], columns=list(Row.model_fields))

    @property
    def wrong(self) -> list[str]:
        """Every wrong layer."""
        return list(dict.fromkeys(row.layer for row in self.rows if row.verdict.startswith("wrong")))

    @property
    def output_error(self) -> float:
        """The RMS error of the model's output, as a share of the RMS of the reference's; NaN if it has no numbers."""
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
        if self.first is None:
            raise ValueError(f"There is no wrong layer to check. {self.headline}")
        if self._suspect is None:
            raise ValueError("Only a live comparison keeps the wrong layer, and only one that a module has.")
        return self._suspect.for_check()

    def plot(self) -> Figure:
        """Both errors by depth: what has piled up, and each layer's own beside its budget."""
        return call_report("plot_divergence", self)

    def _parts(self) -> tuple[list[str], pd.DataFrame]:
        table = self.df
        summary = f"It ran on {self.ran_on}."
        if not math.isnan(self.output_error):
            summary = f"The output is off by {cell(self.output_error)} of its RMS. {summary}"
        wrong = table[table.verdict.str.startswith("wrong")]
        more = [f"{len(wrong)} calls are wrong: .df has them all."] if len(wrong) > _SHOWN_ROWS else []
        return [self.headline, summary, *self.notes, *more], wrong.head(_SHOWN_ROWS)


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

    def plot(self) -> Figure:
        """Each backend's error and time."""
        return call_report("plot_backends", self)

    @property
    def headline(self) -> str:
        counts = Counter(each.verdict for each in self.divergences.values())
        texts = {"wrong": "A layer is wrong", "unfinished": "Unfinished", "not tested": "Nothing was tested"}
        found = [
            f"{text} in {counts[verdict]} of {len(self.divergences)} backends"
            for verdict, text in texts.items()
            if counts[verdict]
        ]
        return ". ".join(found) or "Rounding explains every difference"

    def _parts(self) -> tuple[list[str], pd.DataFrame]:
        notes = [f"{name}: {note}" for name, each in self.divergences.items() for note in each.notes]
        first_wrong = [
            each.first or ("none" if each.verdict == "ok" else f"({each.verdict})")
            for each in self.divergences.values()
        ]
        table = self.df.assign(first_wrong=first_wrong).dropna(axis="columns", how="all")
        if "gpu_ms" in table:
            table["gpu_ms"] = [cell(each) if each >= 0 else "" for each in table.gpu_ms]
        return [f"{self.headline}.", *notes, *self.notes], table
