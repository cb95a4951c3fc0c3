"""Derive each element's error budget from what the probes measure. docs/checking.md states the rule."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from perfkit.checking import probes
from perfkit.checking.primitives import (
    TF32_ROUNDOFF,
    accumulator,
    finite,
    is_float8,
    relative_size,
    rms,
    roundoff,
    sample,
    weighted_rms,
)
from perfkit.checking.reference import Reference
from perfkit.checking.tensors import Noise, Tensors
from perfkit.checking.ties import Selection, find_selections


@dataclass(frozen=True)
class Expected:
    """Holds the float64 ground truth of one output or gradient, and the error that is allowed."""

    truth: Tensor  # float64, unless the result is an integer
    budget: Tensor  # per element, in float64
    dtype: torch.dtype
    terms: int  # roughly how many terms are summed into an element
    negligible: float = 0.0  # the rounding error of an element of the tensor's RMS size
    selection: Selection | None = None  # for indices, which are judged by this and not by the budget

    @cached_property
    def relative_budget(self) -> float:
        """Return the RMS budget as a fraction of the truth's RMS."""
        return relative_size(self.budget, self.truth)


def derive(reference: Reference, tf32: bool = False) -> dict[str, Expected]:
    """Return the truth and the budget of every result. It takes 40 to 60 calls, each freed before the next."""
    dtype = reference.working_dtype
    u, ua = max(roundoff(dtype), TF32_ROUNDOFF if tf32 else 0), roundoff(accumulator(dtype))
    probe = probes.Probe(reference, reference(reference.point()), Noise(reference.arguments.seed, stream=1))
    budgets = probes.conditioning(probe, u)
    terms = probes.terms(probe, budgets, u)
    rounds = probes.ROUNDS if u > ua else 4  # it is a larger part of the budget in half precision
    formula, saved = probes.formula_rounding(probe, u, rounds) if reference.is_exact else ({}, {})
    for name, truth in probe.truth.items():
        if truth.is_floating_point():
            summing = 1 + 0.5 * math.sqrt(terms[name]) * ua / u
            rounding = torch.hypot(budgets[name].double(), u * finite(truth)).mul_(summing)
            rounding.clamp_min_(_storing(reference.dtypes[name]) * finite(truth).abs_())
            budget = _with_formula(rounding, formula.pop(name, None), saved.pop(name, None), truth, dtype, u)
            budgets[name] = budget.clamp_max_(torch.finfo(budgets[name].dtype).max).to(budgets[name].dtype)
            del rounding, budget
    jumps = probes.kinks(probe, max(1024 * ua, 2 * u), jumps_only=2 * u < 1024 * ua)
    selections = _selections(probe, u)

    expected = {}
    for name, truth in probe.truth.items():
        budget, jump, negligible = budgets.pop(name).double(), jumps.pop(name), 0.0
        if truth.is_floating_point():
            if reference.precision is None:  # its own rounding looks like a small jump everywhere
                jump *= jump > 4 * budget
            budget += jump + torch.tensor(_underflow(reference.dtypes[name]), dtype=torch.float64)
            if name in reference.complex:  # the rounding of either part of a number spills into the other
                budget = budget.amax(-1, keepdim=True).expand(truth.shape)
            negligible = u * float(rms(finite(truth)))
        else:  # An integer may be as far off as any perturbation moved it.
            budget = budget.mul_(math.sqrt(probes.ROUNDS)).maximum(jump).round_().clamp_min_(1e-3)
        expected[name] = Expected(
            truth, budget, reference.dtypes[name], terms[name], negligible, selections.get(name)
        )
    return expected


def _storing(dtype: torch.dtype) -> float:
    """Return the relative error of storing a result in `dtype`.

    Scoring takes float8's own rounding out of the error. What is left here lets a few elements take the next value.
    """
    return roundoff(dtype) / (8 if is_float8(dtype) else 1)


def _underflow(dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    return limits.tiny * limits.eps / (16 if is_float8(dtype) else 1)


def _with_formula(
    rounding: Tensor, own: Tensor | None, saved: Tensor | None, truth: Tensor, dtype: torch.dtype, u: float
) -> Tensor:
    """Add to `rounding` what the formula itself loses, given the two errors from `probes.formula_rounding`."""
    if own is None or saved is None:  # Nothing shows where terms cancel, so they might at any element.
        return rounding.clamp_min_(_ninetieth_percentile(rounding))
    own, ua = own.double(), roundoff(accumulator(dtype))
    if u > ua:
        # A kernel may keep intermediate values in the working dtype. The float32 error shows what that costs,
        # since it scales with the roundoff.
        stored = own * (u / 2**-24) + 16 * _underflow(dtype)
        # One rounding costs the tensor's main elements about half of their budget. An intermediate that costs more,
        # such as a float16 accumulator or coordinate, is a bug. A tensor that cancels as a whole, as the gradient
        # of a bias before batch norm does, has no main elements.
        if rms(finite(truth)) > rms(own):
            stored.clamp_max_(weighted_rms(rounding, rounding)[0] / 2)
        rounding = stored.clamp_min_(rounding)
    # Flash attention's backward starts from its rounded output, so a gradient that cancels keeps its terms' error.
    if rms(finite(truth)) < rms(saved):  # No length of a sum shows in a zero, so allow for 1,024 terms.
        saved = saved * (1 + 16 * ua / u)
    rounding.hypot_(saved)
    # A few samples can all be lucky at one element, so its neighbours set a floor.
    return rounding.add_(own + _ninetieth_percentile(own), alpha=2 * ua / 2**-24)


def _ninetieth_percentile(tensor: Tensor) -> Tensor | float:
    return sample(tensor).quantile(0.9) if tensor.numel() else 0.0


def _selections(probe: probes.Probe, u: float) -> dict[str, Selection]:
    def run(jittered: bool) -> Tensors:
        return probe.reference(probe.point(lambda _, t: probe.jitter(t, max(u, 2.0**-48)) if jittered else t))

    integers = [n for n, t in probe.truth.items() if not t.is_floating_point() and t.dtype != torch.bool]
    return find_selections(run, integers, u) if integers else {}
