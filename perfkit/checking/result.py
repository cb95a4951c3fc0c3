"""`Check`, the result of `check` and `gradcheck`."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from perfkit.checking.evidence import CANNOT_PASS, LIMITS, UNTESTED, Evidence
from perfkit.checking.tensors import dtype_name
from perfkit.plumbing.display import Figure, Table, Verdict, View, call_report
from perfkit.plumbing.words import budgets

_FAILED_ELSEWHERE = (
    "The table is for the arguments as given, whose results are right. The failure is elsewhere."
)


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """Shows where one tensor's error lies, over its last two dimensions that are longer than 1."""

    tensor: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]  # the dimensions shown: two, one or none
    cells: np.ndarray  # the largest error in each block of elements, in budgets
    block: tuple[int, int]  # the rows and columns in a block


def describe_tensor(tensor: Tensor, is_complex: bool) -> tuple[str, list[int]]:
    """Return the dtype and the shape that the user knows, for a tensor that may be the real view of a complex one."""
    if is_complex:
        return f"complex{16 * tensor.itemsize}", list(tensor.shape[:-1])
    return dtype_name(tensor.dtype), list(tensor.shape)


def error_map(name: str, errors: Tensor) -> ErrorMap:
    dims = tuple(dim for dim, size in enumerate(errors.shape) if size > 1)[-2:]
    rows, columns = [1, 1, *(errors.shape[dim] for dim in dims)][-2:]
    plane = errors.reshape(-1, rows, columns).amax(0)
    block_rows, block_columns = math.ceil(rows / 64), math.ceil(columns / 128)
    plane = F.pad(plane, (0, -columns % block_columns, 0, -rows % block_rows))
    cells = plane.reshape(plane.shape[0] // block_rows, block_rows, -1, block_columns).amax((1, 3))
    return ErrorMap(name, tuple(errors.shape), dims, cells.cpu().numpy(), (block_rows, block_columns))


@dataclass(frozen=True, eq=False, repr=False)
class Check(Verdict):
    """The result of a check. It is true if the function passed, so `assert pk.check(...)` works.

    `failures` and `warnings` are sentences. `df` has a row for each output and gradient, whose
    `over_budget` passes up to 1. `override` is the budget that the user asked for, in words, or None.
    `tested` is false if no fault was found and no value could have shown one, as when all are NaN or empty.
    `declared` is the kernel's contract in words. `weaker` is None unless the reference could not run in float64,
    and then says why.
    """

    failures: list[str]
    warnings: list[str]
    df: pd.DataFrame
    override: str | None = None
    error_maps: tuple[ErrorMap, ...] = ()
    _note: str = ""
    tested: bool = True
    declared: tuple[str, ...] = ()
    weaker: str | None = None

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def worst(self) -> float:
        """Return the largest error divided by its budget. Up to 1 passes, and a failure with no size gives inf."""
        largest = float(max(self.df["over_budget"], default=0.0))
        return math.inf if self.failures and largest <= 1 else largest

    def plot(self) -> Figure:
        """Plot each tensor's error against its budget, and where in the worst tensor the error lies."""
        return call_report("plot_check", self)

    @property
    def headline(self) -> str:
        if not self.tested:
            return self._note
        if self.passed:
            passed = "Passed, with no float64 truth" if self.weaker else "Passed"
            return f"{passed}: the largest error is {budgets(self.worst)} of its budget. {self._note}".strip()
        others = len(self.failures) - 1
        return f"FAILED: {self.failures[0]}" + (f" ({others} more below)" if others else "")

    def _view(self) -> View:
        notes = [f"Failure: {text}" for text in self.failures[1:]]
        notes += [f"Warning: {text}" for text in self.warnings if text != self._note]
        notes += [self.weaker] if self.weaker else []
        notes += [f"Declared: {'; '.join(self.declared)}."] if self.declared else []
        values_pass = self.failures and len(self.df) and self.df["passed"].all()
        return View(self.headline, notes, [Table(self.df, notes=[_FAILED_ELSEWHERE] if values_pass else [])])


def limited_by(evidence: Evidence, check: Check, limit: str = "") -> Check:
    """Return `check`, claiming no more than its `evidence` proves. `limit` replaces the usual sentence."""
    if check.failures or evidence == "values":
        return check
    limit = limit or LIMITS[evidence]
    check = replace(check, _note=limit, tested=evidence not in UNTESTED)
    if evidence in CANNOT_PASS:
        return replace(check, failures=[limit], df=check.df.assign(passed=False))
    return replace(check, warnings=[limit, *check.warnings])
