"""The verdict, as a notebook, a terminal and pytest show it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from perfkit.checking.evidence import CANNOT_PASS, LIMITS, UNTESTED, Evidence
from perfkit.plumbing.display import Figure, call_report, card
from perfkit.plumbing.words import cell


@dataclass(frozen=True, eq=False)
class Picture:
    """Where the error of one tensor lies, over its last two dimensions that are longer than 1."""

    tensor: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]  # the dimensions shown: two, one or none
    cells: np.ndarray  # the largest error in each block of elements, in budgets
    block: tuple[int, int]  # the rows and columns in a block


def draw(name: str, errors: Tensor) -> Picture:
    dims = tuple(dim for dim, size in enumerate(errors.shape) if size > 1)[-2:]
    rows, columns = [1, 1, *(errors.shape[dim] for dim in dims)][-2:]
    plane = errors.reshape(-1, rows, columns).amax(0)
    high, wide = math.ceil(rows / 64), math.ceil(columns / 128)
    plane = F.pad(plane, (0, -columns % wide, 0, -rows % high))
    cells = plane.reshape(plane.shape[0] // high, high, -1, wide).amax((1, 3))
    return Picture(name, tuple(errors.shape), dims, cells.cpu().numpy(), (high, wide))


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """True if the function passed, so `assert pk.check(...)` works.

    `failures` and `warnings` are sentences. `df` has a row for each output and gradient, whose
    `over_budget` passes up to 1. `override` is the budget that the user asked for, in words, or None.
    `tested` is false if no fault was found and no value could have shown one, as when all are NaN or empty.
    """

    failures: list[str]
    warnings: list[str]
    df: pd.DataFrame
    override: str | None = None
    _pictures: tuple[Picture, ...] = ()
    _note: str = ""
    tested: bool = True

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def worst(self) -> float:
        """The largest error over its budget. Up to 1 passes; a failure that has no size is inf."""
        largest = float(max(self.df["over_budget"], default=0.0))
        return math.inf if self.failures and largest <= 1 else largest

    def plot(self) -> Figure:
        """Each tensor's error against its budget, and where in the worst tensor the error lies."""
        return call_report("plot_check", self)

    def __bool__(self) -> bool:
        return self.passed

    def _headline(self) -> str:
        if not self.tested:
            return self._note
        if self.passed:
            return f"Passed: the largest error is {self.worst:.2g} of its budget. {self._note}".strip()
        others = len(self.failures) - 1
        return f"FAILED: {self.failures[0]}" + (f" ({others} more below)" if others else "")

    def _remarks(self) -> list[str]:
        warnings = [f"Warning: {text}" for text in self.warnings if text != self._note]
        return [f"Failure: {text}" for text in self.failures[1:]] + warnings

    def __repr__(self) -> str:
        # pytest shows the two ends of a long repr, so the reason comes first and the table is left to str().
        return "\n".join([self._headline(), *self._remarks()])

    def __str__(self) -> str:
        table = self.df.to_string(index=False, float_format=cell) if len(self.df) else ""
        return f"{self!r}\n{table}".strip()

    def _repr_html_(self) -> str:
        table = self.df.to_html(index=False, float_format=cell, border=0) if len(self.df) else ""
        elsewhere = len(self.df) > 0 and self.df["passed"].all() and not self.passed
        note = (
            "The table is of the values on the arguments as given, which are right. The failure is elsewhere."
        )
        return card(self._headline(), self._remarks(), table, [note] * bool(elsewhere), self.passed)


def limited_by(evidence: Evidence, check: Check, limit: str = "") -> Check:
    """`check`, claiming no more than its `evidence` shows. `limit` replaces the usual words for that."""
    if check.failures or evidence == "values":
        return check
    limit = limit or LIMITS[evidence]
    check = replace(check, _note=limit, tested=evidence not in UNTESTED)
    if evidence in CANNOT_PASS:
        return replace(check, failures=[limit], df=check.df.assign(passed=False))
    return replace(check, warnings=[limit, *check.warnings])
