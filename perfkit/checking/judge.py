"""Check a function against a reference."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import pandas as pd

from perfkit.checking.budget import Expected, derive
from perfkit.checking.calls import (
    Call,
    Function,
    backward,
    forward,
    require_callable,
    take_apart,
    writes_to_leaf,
)
from perfkit.checking.conventions import MUTATES, Conventions, mutations
from perfkit.checking.diagnosis import diagnose
from perfkit.checking.oracle import consult
from perfkit.checking.result import Check, Picture, draw
from perfkit.checking.scoring import Score, in_budgets, mismatches, relative_size, score
from perfkit.checking.settings import recording
from perfkit.checking.tensors import dtype_name, replicas

Budget = float | Mapping[str, float] | Literal["tf32"] | None

COLUMNS = ["tensor", "dtype", "shape", "over_budget", "error", "budget", "worst_index", "passed"]


def check(
    fn: Function,
    reference: Function,
    args: Sequence[Any],
    *,
    inplace: Iterable[int] = (),
    budget: Budget = None,
    seed: int = 0,
) -> Check:
    """Check the outputs of `fn(*args)`, the gradients of the args that require grad, and how it is called.

    `reference` runs in float64 and float32 on copies of `args`, and the error budget comes from how its
    results move. `inplace` lists the positions of the args that `fn` may write to. `budget` overrides the
    derived budget, and the result says so: a multiplier, a dict of multipliers by tensor such as
    `{"grad x": 4}`, or "tf32" to allow TF32 in float32. An exception from `fn` on `args` propagates.
    """
    require_callable(fn, "fn")
    return Judge(reference, args, inplace, budget, seed).check(fn)


class Judge:
    """One case's truth and budget, derived once and shared by every function that is checked on it."""

    @recording()
    def __init__(
        self,
        reference: Function,
        args: Sequence[Any],
        inplace: Iterable[int] = (),
        budget: Budget = None,
        seed: int = 0,
    ) -> None:
        require_callable(reference, "reference")
        self._override = describe_override(budget)
        self._oracle = consult(reference, take_apart(reference, args, inplace, seed))
        factors = _factors(budget, list(self._oracle.dtypes))
        self.expected = derive(self._oracle, tf32=budget == "tf32")
        self._caveats = self._find_caveats()
        for name, factor in factors.items():
            self.expected[name] = replace(self.expected[name], budget=self.expected[name].budget * factor)
        self._budgets = {name: relative_size(w.budget, w.truth) for name, w in self.expected.items()}
        self._conventions = Conventions(self._oracle, self.expected)

    @recording()
    def check(self, fn: Function, conventions: bool = True) -> Check:
        """Check `fn`, in 7 calls if it is sound. Without `conventions`: one call, on the given layouts."""
        require_callable(fn, "fn")
        oracle, arguments = self._oracle, self._oracle.arguments
        tensors, upstream = replicas(arguments.tensors), replicas(oracle.upstream)
        try:
            call = forward(fn, arguments, tensors, oracle.written)
        except RuntimeError as error:
            if not writes_to_leaf(error):
                raise
            return self._verdict([f"It mutates an input that requires grad. {MUTATES}"])
        if failures := mismatches(call.outputs, self.expected):
            return self._verdict(failures)
        backward(call, upstream)

        rows, pictures, wrong = self._values(call)
        misuse = [
            f"{name}: the function mutates this input. {MUTATES}"
            for name in mutations(tensors, arguments.tensors, arguments.inplace)
        ] + [
            f"{name}: the backward mutates its upstream gradient, which other nodes may share."
            for name in mutations(upstream, oracle.upstream)
        ]
        warnings = []
        if conventions:
            misuse, warnings = misuse + call.failures, call.warnings
            if wrong:
                results = replicas(call.results)  # a faulty function may write to them again
                cause = self._conventions.explain(fn, results)
                wrong = [f"{wrong[0]} {cause}".strip(), *wrong[1:], *self._conventions.unwritten(fn, results)]
            elif not misuse:
                misuse, noted = self._conventions.all(fn, call, tensors)
                warnings = warnings + noted
        return self._verdict(wrong + misuse, warnings, rows, pictures)

    def _values(self, call: Call) -> tuple[list[list[Any]], list[Picture], list[str]]:
        """A row and a picture for each result, and a sentence for each wrong one."""
        rows, pictures, failures = [], [], []
        results = call.results
        for name, want in self.expected.items():
            got = results[name]
            errors = in_budgets(got, want)
            found = score(errors)
            passed = found.over_budget <= 1
            error = relative_size(got.double() - want.truth.double(), want.truth)
            identity = [name, dtype_name(got.dtype), list(got.shape)]
            rows.append([*identity, found.over_budget, error, self._budgets[name], list(found.index), passed])
            if errors.numel():
                pictures.append(draw(name, errors))
            if name in call.unreached and not passed:
                failures.append(
                    f"{name}: no gradient arrives. The backward returns None, or the graph is cut."
                )
            elif not passed:
                fault = diagnose(name, got, self.expected)
                failures.append(_sentence(name, found, fault, got[found.index].item(), want))
        return rows, pictures, failures

    def _find_caveats(self) -> list[str]:
        """Warnings about the case itself, which hold for every function that is checked on it."""
        oracle, caveats = self._oracle, []
        if self._override:
            caveats.append(f"The budget is overridden: {self._override}.")
        if oracle.arguments.wants_grad and not oracle.upstream:
            caveats.append("No gradient is checked: no output of the reference requires grad.")
        caveats += [
            f"{name}: the reference rounds it though given float64, so the truth is no more exact than that."
            for name in oracle.narrowed
        ]
        for name, want in self.expected.items():
            if want.truth.is_floating_point():
                blind = 0.25 < relative_size(want.budget, want.truth) < math.inf
            else:
                blind = bool(want.budget.isinf().sum() > 0.25 * want.budget.numel())
            if blind:
                caveats.append(
                    f"{name}: these inputs barely test it, since rounding or a kink can change it by much "
                    "of its size. Check other inputs too."
                )
        return caveats

    def _verdict(
        self,
        failures: list[str],
        warnings: Sequence[str] = (),
        rows: Sequence[list[Any]] = (),
        pictures: Sequence[Picture] = (),
    ) -> Check:
        table = pd.DataFrame(rows, columns=COLUMNS)
        return Check(failures, [*self._caveats, *warnings], table, self._override, tuple(pictures))


def _sentence(name: str, found: Score, fault: str, got: float, want: Expected) -> str:
    truth = want.truth[found.index].item()
    digits = next((n for n in range(4, 17) if f"{got:.{n - 1}g}" != f"{truth:.{n - 1}g}"), 17)
    if not want.truth.is_floating_point():
        size, values = "differs", f"{got} for {truth}"
    else:
        size = f"is {found.over_budget:.3g}× its budget" if found.over_budget < math.inf else "is wrong"
        values = f"{got:.{digits}g} for {truth:.{digits}g}"
    return f"{name} {size}; at worst {values}, at {list(found.index)}. {fault}".strip()


def describe_override(budget: Budget) -> str | None:
    """`budget` in words, for a report. Raises an error if it is not a valid override."""
    if budget is None:
        return None
    if isinstance(budget, str) and budget == "tf32":
        return "TF32 is allowed"
    factors = budget if isinstance(budget, Mapping) else {"every tensor": budget}
    for factor in factors.values():
        if not isinstance(factor, Real) or isinstance(factor, bool) or not 0 < float(factor) < math.inf:
            raise ValueError(
                'budget must be a positive multiplier, a dict of them such as {"grad x": 4}, or "tf32", '
                f"not {budget!r}"
            )
    return ", ".join(f"{factor:g}× for {name}" for name, factor in factors.items()) or None


def _factors(budget: Budget, names: list[str]) -> Mapping[str, float]:
    if budget is None or isinstance(budget, str):
        return {}
    if not isinstance(budget, Mapping):
        return dict.fromkeys(names, budget)
    if unknown := [name for name in budget if name not in names]:
        raise ValueError(f"budget names {unknown[0]!r}, but the tensors of this case are {names}")
    return budget
