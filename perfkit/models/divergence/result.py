"""What `diverge` and `compare_backends` return."""

import math
from collections import Counter
from typing import Any

import pandas as pd
from pydantic import BaseModel, PrivateAttr

from perfkit.checking.evidence import CANNOT_PASS, LIMITS, UNTESTED, Evidence
from perfkit.device import Environment
from perfkit.models.divergence.stepping import ROOT
from perfkit.models.divergence.suspect import Suspect
from perfkit.plumbing.display import Figure, Table, Verdict, View, call_report
from perfkit.plumbing.words import budgets, cell

_SHOWN_ROWS = 8
_LEFT_OUT = "Gradients were left out."


class Row(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """Holds one call of one layer. docs/models.md describes the columns."""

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
    gradient_error: float = math.nan
    gradient_budget: float = math.nan
    gradient_over_budget: float = math.nan


class _Comparison(Verdict, BaseModel, ser_json_inf_nan="strings"):
    """Says where a comparison's numbers came from. `model_dump_json` saves it."""

    environment: Environment
    origin: str = "Measured now"

    @property
    def provenance(self) -> str:
        return self.environment.provenance(self.origin)


class Divergence(_Comparison):
    """`first` names the first wrong layer, or is None. `df` has a row for each call of each layer.

    `first_gradient` is the first layer with a wrong gradient, in the order of the backward pass. It is `first` too
    if the forward pass is right. `gradients` says whether they were asked for.

    It is false if a layer is wrong, if a pass stopped early, if every layer is NaN or random, or if gradients were
    asked for and there were none.
    """

    first: str | None
    problem: str
    rows: list[Row]
    notes: list[str]
    evidence: Evidence = "values"  # the most that any layer's result could show
    finished: bool = True
    gradients: bool = False
    first_gradient: str | None = None
    _suspect: Suspect | None = PrivateAttr(None)

    @property
    def passed(self) -> bool:
        tested = self.evidence not in CANNOT_PASS and not self._lacks_gradients
        return self.first is None and self.finished and tested

    @property
    def _lacks_gradients(self) -> bool:
        return self.gradients and all(math.isnan(row.gradient_over_budget) for row in self.rows)

    @property
    def verdict(self) -> str:
        """Return "ok", "wrong", "unfinished" or "not tested"."""
        if self.first is not None:
            return "wrong"
        if not self.finished:
            return "unfinished"
        return "not tested" if self.evidence in UNTESTED or self._lacks_gradients else "ok"

    @property
    def headline(self) -> str:
        if self.verdict == "wrong":
            return f"The first wrong layer is {self.first}: {self.problem}."
        if self.verdict == "unfinished":
            return "Unfinished: a pass stopped early, so some layers were not judged."
        if self.evidence != "values":
            return LIMITS[self.evidence]
        if self._lacks_gradients:
            return "No gradient was tested: no output depends on a weight or an input that requires one."
        worst = f"the worst uses {budgets(self.df.over_budget.max())} of its budget"
        if self.gradients:
            worst += f", and the worst gradient {budgets(self.df.gradient_over_budget.max())}"
        end = "" if self.gradients else f" {_LEFT_OUT}"
        if skipped := sum(row.verdict != "ok" for row in self.rows):
            return f"No judged layer is wrong: {worst}. Not judged: {skipped} of {len(self.rows)} calls.{end}"
        return f"No layer is wrong: {worst}.{end}"

    @property
    def df(self) -> pd.DataFrame:
        columns = [name for name in Row.model_fields if self.gradients or not name.startswith("gradient")]
        return pd.DataFrame([row.model_dump() for row in self.rows], columns=columns)

    @property
    def wrong(self) -> list[str]:
        """Return the name of every wrong layer."""
        return list(dict.fromkeys(row.layer for row in self.rows if row.verdict.startswith("wrong")))

    @property
    def output_error(self) -> float:
        """Return the RMS error of the model's output over the reference's RMS, or NaN if there are no numbers."""
        return next((row.accumulated_error for row in self.rows if row.layer == ROOT), math.nan)

    @property
    def ran_on(self) -> str:
        places = Counter(place for row in self.rows for place in row.ran_on.split(" + ") if place)
        return " + ".join(place for place, _ in places.most_common())

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Return the first wrong layer's inputs, in the model's dtype and strides."""
        return self.suspect[2]

    @property
    def suspect(self) -> tuple[Any, Any, tuple[Any, ...]]:
        """Return the first wrong layer, its reference and its inputs, for `pk.check(*result.suspect)`."""
        if self.first is None:
            raise ValueError(f"There is no wrong layer to check. {self.headline}")
        if self._suspect is None:
            raise ValueError("The wrong layer is kept only for a torch module, and is never saved.")
        return self._suspect.for_check()

    def plot(self) -> Figure:
        """Plot the accumulated error by depth, and each layer's own error beside its budget."""
        return call_report("plot_divergence", self)

    def _view(self) -> View:
        table = self.df
        summary = f"It ran on {self.ran_on}."
        if not math.isnan(self.output_error):
            summary = f"The output is off by {cell(self.output_error)} of its RMS. {summary}"
        wrong = table[table.verdict.str.startswith("wrong")]
        more = [f"{len(wrong)} calls are wrong: .df has them all."] if len(wrong) > _SHOWN_ROWS else []
        if not self.gradients and _LEFT_OUT not in self.headline:
            summary += f" {_LEFT_OUT}"
        elif self.first_gradient not in (None, self.first):
            summary += f" The first wrong gradient is that of {self.first_gradient}."
        if self.gradients and (wrong.verdict == "wrong gradient").all():
            wrong = wrong.drop(columns=["accumulated_error", "own_error", "budget", "over_budget"])
        notes = [summary, *self.notes, *more]
        return View(self.headline, notes, [Table(wrong.head(_SHOWN_ROWS))], [self.provenance])


class Backends(_Comparison):
    """Compares several backends with one reference. `backends["name"]` is that backend's Divergence."""

    divergences: dict[str, Divergence]
    wall_ms: dict[str, float]
    gpu_ms: dict[str, float | None]
    notes: list[str]

    def __getitem__(self, name: str) -> Divergence:
        return self.divergences[name]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.divergences.values())

    @property
    def df(self) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                "backend": name,
                "ran_on": result.ran_on,
                "output_error": result.output_error,
                "worst_over_budget": result.df.filter(like="over_budget").max(axis=None),
                "first_wrong": result.first,
                "wall_ms": self.wall_ms[name],
            }
            for name, result in self.divergences.items()
        )
        return table.assign(gpu_ms=table.backend.map(self.gpu_ms).astype(float))

    def plot(self) -> Figure:
        """Plot each backend's error and time."""
        return call_report("plot_backends", self)

    @property
    def headline(self) -> str:
        counts = Counter(result.verdict for result in self.divergences.values())
        texts = {"wrong": "A layer is wrong", "unfinished": "Unfinished", "not tested": "Nothing was tested"}
        found = [
            f"{text} in {counts[verdict]} of {len(self.divergences)} backends"
            for verdict, text in texts.items()
            if counts[verdict]
        ]
        return ". ".join(found) or "Rounding explains every difference"

    def _view(self) -> View:
        notes = [f"{name}: {note}" for name, result in self.divergences.items() for note in result.notes]
        if not all(result.gradients for result in self.divergences.values()):
            notes.append(_LEFT_OUT)
        first_wrong = [
            result.first or ("none" if result.verdict == "ok" else f"({result.verdict})")
            for result in self.divergences.values()
        ]
        table = self.df.assign(first_wrong=first_wrong).dropna(axis="columns", how="all")
        return View(f"{self.headline}.", notes + self.notes, [Table(table)], [self.provenance])
