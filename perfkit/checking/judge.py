"""Check a function against a reference."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor

from perfkit.checking.budget import Expected, derive
from perfkit.checking.calls import (
    Function,
    backward,
    copy_arguments,
    forward,
    require_callable,
    writes_to_leaf,
)
from perfkit.checking.contract import Contract
from perfkit.checking.conventions import MUTATES_LEAF, Conventions, mutated_inputs, mutations
from perfkit.checking.diagnosis import diagnose
from perfkit.checking.evidence import Evidence, evidence_in, strongest, untested_tensors
from perfkit.checking.override import Budget, describe_override, multipliers
from perfkit.checking.primitives import relative_size, typical_size, weighted_rms
from perfkit.checking.reference import prepare_reference
from perfkit.checking.result import Check, ErrorMap, error_map, limited_by
from perfkit.checking.scoring import Score, excuse_tiny_outliers, in_budgets, mismatches, score
from perfkit.checking.settings import recording
from perfkit.checking.tensors import Tensors, dtype_name, replicas
from perfkit.plumbing.words import budgets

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
    """Derives one case's float64 truth and error budget once, and checks any number of functions against them."""

    @recording()
    def __init__(
        self,
        reference: Function,
        args: Sequence[Any],
        inplace: Iterable[int] = (),
        budget: Budget = None,
        seed: int = 0,
        contract: Contract | None = None,
    ) -> None:
        self._contract = contract or Contract()
        require_callable(reference, "reference")
        self._override = describe_override(budget)
        self._reference = prepare_reference(reference, copy_arguments(reference, args, inplace, seed))
        factors = multipliers(budget, list(self._reference.dtypes))
        try:
            self.expected = derive(self._reference, tf32=budget == "tf32")
        except RuntimeError as error:
            error.add_note(
                "This came while deriving the budget. The reference and its backward must run in float64 "
                "and float32, on inputs a rounding error away from args."
            )
            raise
        self._evidence = {name: _evidence(want) for name, want in self.expected.items()}
        self._caveats = self._find_caveats()
        for name, factor in factors.items():
            self.expected[name] = replace(self.expected[name], budget=self.expected[name].budget * factor)
        self._budgets = {name: relative_size(w.budget, w.truth) for name, w in self.expected.items()}
        self._conventions = Conventions(self._reference, self.expected)

    @recording()
    def check(self, fn: Function, conventions: bool = True) -> Check:
        """Check `fn`, in 8 calls if it is correct. Without `conventions`, call it once, on the given layouts."""
        require_callable(fn, "fn")
        reference, arguments = self._reference, self._reference.arguments
        tensors, upstream = replicas(arguments.tensors), replicas(reference.upstream)
        try:
            call = forward(fn, arguments, tensors, reference.written)
        except RuntimeError as error:
            if not writes_to_leaf(error):
                raise
            return self._result([MUTATES_LEAF])
        if failures := mismatches(call.outputs, self.expected):
            return self._result(failures)
        backward(call, upstream)

        misuse = mutated_inputs(tensors, arguments) + [
            f"{name}: the backward mutates its upstream gradient, which other nodes may share."
            for name in mutations(upstream, reference.upstream)
        ]
        results = call.results
        rows, maps, wrong, warnings = self._score(results)
        causes = dict.fromkeys(call.missing, "No gradient arrives: it is None, or the graph is cut.")
        if conventions:
            misuse, warnings = misuse + call.failures, warnings + call.warnings
            if wrong:
                results = replicas(results)  # a faulty function may write to them again
                causes = self._conventions.causes(fn, results) | causes
            elif not misuse:
                misuse, noted = self._conventions.run_trials(fn, call, tensors)
                warnings = warnings + noted
        failures = []
        for name, found in wrong.items():
            cause = causes.get(name) or diagnose(name, results[name], self.expected)
            failures.append(_failure(name, found, cause, results[name], self.expected[name]))
        return self._result(failures + misuse, warnings, rows, maps)

    def _score(self, results: Tensors) -> tuple[list[list[Any]], list[ErrorMap], dict[str, Score], list[str]]:
        """Return a table row and an error map for each result, the scores of the wrong ones, and warnings."""
        rows, maps, wrong, warnings = [], [], {}, []
        for name, want in self.expected.items():
            got = results[name]
            errors = in_budgets(got, want)
            if count := excuse_tiny_outliers(errors, want):
                warnings.append(
                    f"{name}: {count:,} of {got.numel():,} elements are far over their own budgets. They are tiny, "
                    "and their errors are below the rounding of the tensor's other elements."
                )
            found = score(errors, want.truth)
            passed = found.over_budget <= 1
            error = relative_size(got.double() - want.truth.double(), want.truth)
            labels = [name, dtype_name(got.dtype), list(got.shape)]
            rows.append([*labels, found.over_budget, error, self._budgets[name], list(found.index), passed])
            if errors.numel():
                maps.append(error_map(name, errors))
            if not passed:
                wrong[name] = found
        return rows, maps, wrong, warnings

    def _find_caveats(self) -> list[str]:
        """Return warnings about the case itself, which hold for every function that is checked on it."""
        reference, caveats = self._reference, untested_tensors(self._evidence)
        if self._override:
            caveats.append(f"The budget is overridden: {self._override}.")
        if reference.arguments.wants_grad and not reference.upstream:
            caveats.append("No gradient is checked: no output of the reference requires grad.")
        caveats += [
            f"{name}: the reference rounds it though given float64, so the truth is no more exact than that."
            for name in reference.narrowed
        ]
        for name, want in self.expected.items():
            if self._evidence[name] != "values":
                continue
            # Where the truth is zero, the budget is compared with the size of the other elements.
            sizes = want.truth.double().abs()
            sizes = sizes.where(sizes > 0, typical_size(sizes))
            if weighted_rms(want.budget > sizes / 4, sizes)[0] ** 2 > 1 / 3:
                caveats.append(
                    f"{name}: these inputs barely test it, since rounding or a kink can change it by much "
                    "of its size. Check other inputs too."
                )
        return caveats

    def _result(
        self,
        failures: list[str],
        warnings: Sequence[str] = (),
        rows: Sequence[list[Any]] = (),
        maps: Sequence[ErrorMap] = (),
    ) -> Check:
        table = pd.DataFrame(rows, columns=COLUMNS)
        found = Check(failures, [*self._caveats, *warnings], table, self._override, tuple(maps))
        return limited_by(strongest(self._evidence.values()), found)


def _evidence(want: Expected) -> Evidence:
    if want.truth.numel() and not want.truth.is_floating_point() and want.budget.isinf().all():
        return "ties"
    return evidence_in(want.truth, want.dtype)


def _failure(name: str, found: Score, cause: str, result: Tensor, want: Expected) -> str:
    got, truth = result[found.index].item(), want.truth[found.index].item()
    size, values = "is wrong", f"{got} where {truth} is right"
    if result.is_floating_point():
        digits = next((n for n in range(4, 17) if f"{got:.{n - 1}g}" != f"{truth:.{n - 1}g}"), 17)
        values = f"{got:.{digits}g} where {truth:.{digits}g} is right"
        if found.over_budget < math.inf:
            size = f"is {budgets(found.over_budget)}× its budget"
    return " ".join(filter(None, [f"{name} {size}.", cause, f"Worst at {list(found.index)}: {values}."]))
