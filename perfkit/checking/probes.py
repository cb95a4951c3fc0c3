"""Measure how the reference's results move when its inputs are perturbed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from perfkit.checking.primitives import accumulator, finite, rms, roundoff, typical_size
from perfkit.checking.reference import Reference
from perfkit.checking.tensors import Noise, Tensors, is_probability

ROUNDS = 8


@dataclass(frozen=True)
class Probe:
    """Holds the truth, and nothing else in float64 between calls, since memory limits the size of a check."""

    reference: Reference
    truth: Tensors
    noise: Noise

    def zeros(self) -> Tensors:
        dtype = accumulator(self.reference.working_dtype)
        return {name: t.new_zeros(t.shape, dtype=dtype) for name, t in self.truth.items()}

    def point(self, move: Callable[[str, Tensor], Tensor]) -> Tensors:
        """Return the inputs in float64, each passed with its name through `move`, which must not write to it."""
        return {name: move(name, t.double().contiguous()) for name, t in self.reference.inputs().items()}

    def change(self, results: Tensors, base: Tensors | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield `results` minus the truth, and empty `results`. A step out of the domain counts as no change."""
        dtype = accumulator(self.reference.working_dtype)
        for name, truth in (base or self.truth).items():
            if results[name].shape != self.truth[name].shape:
                raise ValueError(
                    f"the shape of the reference's {name} went from {list(self.truth[name].shape)} to "
                    f"{list(results[name].shape)} when its inputs moved by a rounding error: "
                    "use inputs that are further from the threshold that decides it"
                )
            yield name, (results.pop(name).double() - truth).to(dtype).nan_to_num_(0.0, 0.0, 0.0)

    def jitter(self, tensor: Tensor, size: float, smallest_normal: float = 0.0) -> Tensor:
        """Add noise like a rounding error to `tensor`. Zero is exact, and a subnormal has a normal's spacing."""
        spacing = finite(tensor).abs_().clamp_min_(smallest_normal).mul_(tensor != 0)
        return _in_range(spacing.mul_(self.noise.normal(tensor)).mul_(size).add_(tensor), tensor)


def _in_range(moved: Tensor, original: Tensor) -> Tensor:
    return torch.where(is_probability(original), moved.clamp(0, 1), moved) if moved.numel() else moved


def conditioning(probe: Probe, u: float) -> Tensors:
    """Return the RMS change of the results when every input is off by a rounding error."""
    size = max(u, 2.0**-48)  # float64 cannot take a step as small as its own roundoff
    tiny = torch.finfo(probe.reference.working_dtype).tiny
    # A float32 input beside float16 ones, such as an optimizer's state, does not underflow where they do.
    normals = {name: min(tiny, torch.finfo(t.dtype).tiny) for name, t in probe.reference.inputs().items()}

    def jitter(name: str, tensor: Tensor) -> Tensor:
        return probe.jitter(tensor, size, normals.get(name, tiny))

    # The backward of softmax or tanh starts from the rounded output, so that is an input too.
    smooth = probe.reference.upstream and _smooth_in_saved_outputs(probe)
    perturb_output = partial(jitter, "") if smooth else None
    total = probe.zeros()
    for _ in range(ROUNDS):
        results = probe.reference(probe.point(jitter), perturb_output=perturb_output)
        for name, change in probe.change(results):
            total[name].hypot_(change)
    return {name: norm.mul_(u / size / math.sqrt(ROUNDS)) for name, norm in total.items()}


def _smooth_in_saved_outputs(probe: Probe) -> bool:
    """Return False for a backward like that of `max`, which looks for its output among its inputs with ==."""
    if (
        not probe.reference.is_exact
    ):  # the test needs float64, and a rounded reference shows this error itself
        return False
    results = probe.reference(probe.reference.point(), perturb_output=lambda output: output * (1 - 2.0**-45))
    gradients = ((finite(results[n]), finite(t)) for n, t in probe.truth.items() if n.startswith("grad "))
    return not any(rms(got - truth) > 1e-3 * rms(truth) for got, truth in gradients)


def terms(probe: Probe, moved: Tensors, u: float) -> dict[str, int]:
    """Estimate the reduction length: the largest 4^k for which one input in 4^k reaches a quarter of a result.

    `moved` is the result of `conditioning`.
    """
    counts = dict.fromkeys(probe.truth, 1)
    live = {name: (change > 0).sum() for name, change in moved.items()}
    own_roundoff = roundoff(probe.reference.precision or probe.reference.working_dtype)
    step, one_in = max(2.0**-12, 4 * own_roundoff), 4

    def move(name: str, tensor: Tensor) -> Tensor:
        result = tensor.clone()
        if count := round(tensor.numel() / one_in):
            places = probe.noise.indices(tensor, count)
            result.view(-1)[places] = tensor.take(places) * (1 - step)
        return result

    def reached(name: str, change: Tensor) -> Tensor:
        # A reference with atomics differs from run to run, but in float64 by much less than this.
        noise = finite(probe.truth[name].double()).abs_().add_(moved[name], alpha=1 / u).mul_(2.0**-40)
        return (change.abs() > noise).sum()

    while live:
        changes = probe.change(probe.reference(probe.point(move)))
        live = {n: live[n] for n, change in changes if n in live and 4 * reached(n, change) > live[n]}
        counts |= dict.fromkeys(live, one_in)
        one_in *= 4
        if all(2 * tensor.numel() < one_in for tensor in probe.reference.inputs().values()):
            break
    return counts


def formula_rounding(probe: Probe, new_upstream: bool) -> Tensors:
    """Return the RMS error of the reference itself in float32, at the inputs and at points nearby.

    Those points can have new upstream gradients, and there are then more of them. A kernel that groups the terms of
    a gradient in another way does not share the reference's luck with the upstream gradient that is checked.
    """

    def nearby(name: str, tensor: Tensor) -> Tensor:
        if new_upstream and name.startswith("upstream "):
            return probe.noise.normal(tensor)
        return probe.jitter(tensor, 2.0**-12).float()

    total, rounds = probe.zeros(), ROUNDS if new_upstream else 4
    for draw in range(rounds):
        near = probe.point(nearby if draw else lambda _, tensor: tensor.float())
        exact = probe.reference(near)
        for name, error in probe.change(probe.reference(near, torch.float32), exact):
            total[name].hypot_(error)
        del near, exact
    return {name: norm.div_(math.sqrt(rounds)) for name, norm in total.items()}


def kinks(probe: Probe, size: float, jumps_only: bool) -> Tensors:
    """Return the height of any discontinuity within a relative distance `size`, where either side is right."""

    def move(signs: Tensors, length: float, name: str, tensor: Tensor) -> Tensor:
        if name not in signs:
            return tensor
        step = finite(tensor).abs_().clamp_min_(typical_size(tensor)).mul_(signs[name])
        return _in_range(step.mul_(length * size).add_(tensor), tensor)

    def bend(signs: Tensors, length: float) -> Tensors:
        total = probe.zeros()
        for signed in (length, -length):
            for name, change in probe.change(probe.reference(probe.point(partial(move, signs, signed)))):
                total[name] += change
        return total

    highest = probe.zeros()
    for _ in range(4):
        signs = {
            name: probe.noise.signs(tensor).to(torch.int8)
            for name, tensor in probe.reference.inputs().items()
            if name in probe.reference.arguments.tensors and tensor.numel()
        }
        whole, half = bend(signs, 1.0), bend(signs, 0.5)
        for name in highest:
            far, near = whole.pop(name), half.pop(name)
            # Over half the step, a curve bends a quarter as much, a corner half as much, a jump as much.
            height = torch.minimum(far.abs(), far.sub(near, alpha=4).abs_())
            if jumps_only:  # the step is far longer than a rounding error, and a corner would get too much
                height = torch.minimum(height, far.sub(near, alpha=2).abs_())
            highest[name] = torch.maximum(highest[name], finite(height))
    return highest
