"""Derive each element's error budget from how the reference's results move when its inputs are perturbed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from perfkit.checking.primitives import (
    TF32_ROUNDOFF,
    accumulator,
    finite,
    rms,
    roundoff,
    sample,
    typical_size,
    weighted_rms,
)
from perfkit.checking.reference import Reference
from perfkit.checking.tensors import Noise, Tensors, is_probability


@dataclass(frozen=True)
class Expected:
    """Holds the float64 ground truth of one output or gradient, and the error that is allowed."""

    truth: Tensor  # float64, unless the result is an integer
    budget: Tensor  # per element, in float64
    dtype: torch.dtype
    terms: int  # roughly how many terms are summed into an element
    negligible: float = 0.0  # the rounding error of an element of the tensor's RMS size


def derive(reference: Reference, tf32: bool = False) -> dict[str, Expected]:
    """Return the truth and the budget of every result. It takes 40 to 50 calls, each freed before the next."""
    dtype = reference.working_dtype
    u = max(roundoff(dtype), TF32_ROUNDOFF if tf32 else 0)
    ua = roundoff(accumulator(dtype))
    point = reference.point()
    probe = _Probe(reference, point, reference(point), Noise(reference.arguments.seed, stream=1))
    conditioning = _conditioning(probe, u, torch.finfo(dtype).tiny)
    terms = _terms(probe, conditioning, u)
    formula = _formula_rounding(probe, rounds=8 if u > ua else 4, new_upstream=u > ua)
    kinks = _kinks(probe, max(1024 * ua, 2 * u), jumps_only=2 * u < 1024 * ua)

    gradients = {name: rms(finite(truth)) for name, truth in probe.truth.items() if name.startswith("grad ")}
    expected = {}
    for name, truth in probe.truth.items():
        moved, own, jump = conditioning.pop(name), formula.pop(name), kinks.pop(name)
        if truth.is_floating_point():
            limits = torch.finfo(reference.dtypes[name])
            stored = max(u, limits.eps / 2) * finite(truth)
            rounding = (1 + 0.5 * math.sqrt(terms[name]) * ua / u) * torch.hypot(moved, stored)
            subnormal = limits.tiny * limits.eps
            if u > ua:
                rounding = torch.maximum(rounding, _stored_intermediates(own, u, subnormal, truth, rounding))
            # A few samples can all be lucky at one element, so its neighbours set a floor.
            floor = sample(own).quantile(0.9) if own.numel() else 0.0
            budget = rounding + 2 * ua / 2**-24 * (own + floor) + jump + subnormal
            if name in gradients and not truth.any():
                # Terms that cancel exactly in the reference need not in a kernel, as in attention to one key.
                budget += 64 * ua * max(gradients.values())
            negligible = u * float(rms(finite(truth)))
        else:  # An index is exact, unless rounding could have chosen another.
            budget, negligible = torch.full_like(moved, 1e-3).masked_fill_(moved + jump > 0, math.inf), 0.0
        expected[name] = Expected(truth, budget, reference.dtypes[name], terms[name], negligible)
    return expected


def _stored_intermediates(own: Tensor, u: float, subnormal: float, truth: Tensor, rounding: Tensor) -> Tensor:
    """Return what an element may lose when a kernel keeps intermediate values in the working dtype.

    Flash attention's backward starts from its rounded output, so a gradient that cancels to nearly zero keeps
    the error of the terms that cancelled. The reference's `own` float32 error shows where that happens, and it
    scales with the roundoff. It is allowed only up to the `rounding` of the tensor's main elements, because an
    intermediate that costs more, such as a float16 accumulator or coordinate, is a bug. A tensor that cancels as a
    whole, as the gradient of a bias before batch norm does, has no size to be held to.
    """
    allowed = own * (u / 2**-24) + 16 * subnormal
    return (
        allowed.clamp_max_(weighted_rms(rounding, rounding)[0]) if rms(finite(truth)) > rms(own) else allowed
    )


@dataclass(frozen=True)
class _Probe:
    reference: Reference
    point: Tensors
    truth: Tensors
    noise: Noise

    def zeros(self) -> Tensors:
        return {name: t.new_zeros(t.shape, dtype=torch.float64) for name, t in self.truth.items()}

    def change(self, results: Tensors, base: Tensors | None = None) -> Tensors:
        """Return `results` minus the truth. A step out of the function's domain counts as no change."""
        changes = {}
        for name, truth in (base or self.truth).items():
            if results[name].shape != self.truth[name].shape:
                raise ValueError(
                    f"the shape of the reference's {name} went from {list(self.truth[name].shape)} to "
                    f"{list(results[name].shape)} when its inputs moved by a rounding error: "
                    "use inputs that are further from the threshold that decides it"
                )
            changes[name] = finite(results[name].double() - truth.double())
        return changes

    def jitter(self, tensor: Tensor, size: float, smallest_normal: float = 0.0) -> Tensor:
        """Add noise like a rounding error to `tensor`. Zero is exact, and a subnormal has a normal's spacing."""
        spacing = finite(tensor).abs_().clamp_min_(smallest_normal).mul_(tensor != 0)
        return _in_range(tensor.addcmul(spacing, self.noise.normal(tensor), value=size), tensor)


def _in_range(moved: Tensor, original: Tensor) -> Tensor:
    return torch.where(is_probability(original), moved.clamp(0, 1), moved) if moved.numel() else moved


def _conditioning(probe: _Probe, u: float, smallest_normal: float) -> Tensors:
    """Return the RMS change of the results when every input is off by a rounding error."""
    rounds = 8
    size = max(u, 2.0**-48)  # float64 cannot take a step as small as its own roundoff

    def jitter(tensor: Tensor) -> Tensor:
        return probe.jitter(tensor, size, smallest_normal)

    # The backward of softmax or tanh starts from the rounded output, so that is an input too.
    perturb_output = jitter if probe.reference.upstream and _smooth_in_saved_outputs(probe) else None
    total = probe.zeros()
    for _ in range(rounds):
        moved = {name: jitter(tensor) for name, tensor in probe.point.items()}
        for name, change in probe.change(probe.reference(moved, perturb_output=perturb_output)).items():
            total[name].hypot_(change)
    return {name: norm.mul_(u / size / math.sqrt(rounds)) for name, norm in total.items()}


def _smooth_in_saved_outputs(probe: _Probe) -> bool:
    """Return False for a backward like that of `max`, which looks for its output among its inputs with ==."""
    results = probe.reference(probe.point, perturb_output=lambda output: output * (1 - 2.0**-45))
    gradients = [(finite(results[n]), finite(t)) for n, t in probe.truth.items() if n.startswith("grad ")]
    return not any(rms(got - truth) > 1e-3 * rms(truth) for got, truth in gradients)


def _terms(probe: _Probe, conditioning: Tensors, u: float) -> dict[str, int]:
    """Estimate the reduction length: the largest 4^k for which one input in 4^k reaches a quarter of a result."""
    terms = dict.fromkeys(probe.truth, 1)
    live = {name: (moved > 0).sum() for name, moved in conditioning.items()}
    # A reference with atomics differs from run to run, but by much less than this.
    noise = {
        name: (conditioning[name] / u + finite(probe.truth[name].double()).abs()) * 2.0**-40 for name in live
    }
    one_in = 4
    while live:
        moved = {}
        for name, tensor in probe.point.items():
            moved[name] = tensor.clone()
            if count := round(tensor.numel() / one_in):
                places = probe.noise.indices(tensor, count)
                moved[name].view(-1)[places] = tensor.take(places) * (1 - 2.0**-12)
        changes = probe.change(probe.reference(moved))
        live = {n: count for n, count in live.items() if 4 * (changes[n].abs() > noise[n]).sum() > count}
        terms |= dict.fromkeys(live, one_in)
        one_in *= 4
        if all(2 * tensor.numel() < one_in for tensor in probe.point.values()):
            break
    return terms


def _formula_rounding(probe: _Probe, rounds: int, new_upstream: bool) -> Tensors:
    """Return the RMS error of the reference itself in float32, at the inputs and at points nearby.

    Those points can have new upstream gradients. A kernel that groups the terms of a gradient in another way
    does not share the reference's luck with the one that is checked.
    """
    total = probe.zeros()
    for draw in range(rounds):
        size = 2.0**-12 if draw else 0.0
        near = {name: probe.jitter(tensor, size).float() for name, tensor in probe.point.items()}
        if draw and new_upstream:
            near |= {name: probe.noise.normal(t) for name, t in near.items() if name.startswith("upstream ")}
        for name, error in probe.change(probe.reference(near, torch.float32), probe.reference(near)).items():
            total[name].hypot_(error)
    return {name: norm.div_(math.sqrt(rounds)) for name, norm in total.items()}


def _kinks(probe: _Probe, size: float, jumps_only: bool) -> Tensors:
    """Return the height of any discontinuity within a relative distance `size`, where either side is right."""
    steps = {
        name: finite(tensor).abs_().clamp_min_(typical_size(tensor)).mul_(size)
        for name, tensor in probe.point.items()
        if name in probe.reference.arguments.tensors and tensor.numel()
    }

    def bend(direction: Tensors, length: float) -> Tensors:
        total = probe.zeros()
        for signed in (length, -length):
            moved = {
                name: _in_range(probe.point[name].add(step, alpha=signed), probe.point[name])
                for name, step in direction.items()
            }
            for name, change in probe.change(probe.reference(probe.point | moved)).items():
                total[name] += change
        return total

    highest = probe.zeros()
    for _ in range(4):
        direction = {name: step * probe.noise.signs(step) for name, step in steps.items()}
        whole, half = bend(direction, 1.0), bend(direction, 0.5)
        for name in highest:
            # Over half the step, a curve bends a quarter as much, a corner half as much, a jump as much.
            height = torch.minimum(whole[name].abs(), whole[name].sub(half[name], alpha=4).abs_())
            if jumps_only:  # the step is far longer than a rounding error, and a corner would get too much
                height = torch.minimum(height, whole[name].sub(half[name], alpha=2).abs_())
            highest[name] = torch.maximum(highest[name], height)
    return highest
