"""Measure how the reference's results move when its inputs are perturbed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from perfkit.checking.primitives import accumulator, finite, is_dense, rms, roundoff, typical_size
from perfkit.checking.reference import Reference
from perfkit.checking.tensors import Noise, Tensors, as_real, is_probability, unexpanded
from perfkit.plumbing import torch_internals

ROUNDS = 8
_UNIT_STEP = 112  # a direction is held in int8, where this stands for 1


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
            yield name, (results.pop(name).double() - truth.double()).to(dtype).nan_to_num_(0.0, 0.0, 0.0)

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

    total = probe.zeros()
    for _ in range(ROUNDS):
        point = probe.point(lambda name, tensor: probe.jitter(tensor, size, normals[name]))
        for name, change in probe.change(probe.reference(point)):
            total[name].hypot_(change)
        del point
    return {name: norm.mul_(u / size / math.sqrt(ROUNDS)) for name, norm in total.items()}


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


def formula_rounding(probe: Probe, u: float, rounds: int) -> tuple[Tensors, Tensors]:
    """Return the reference's RMS error in float32, and in float64 if what it saves for backward is rounded by `u`.

    They are measured at the inputs and at points nearby. Those have new upstream gradients, since a kernel that
    groups a gradient's terms in another way does not share the reference's luck with the one that is checked.
    """

    def nearby(name: str, tensor: Tensor) -> Tensor:
        if name.startswith("upstream "):
            drawn = probe.noise.normal(tensor)
            return drawn.mul_(finite(rms(tensor) / rms(drawn)))  # a loss has one number, which keeps its size
        return probe.jitter(tensor, 2.0**-12).float()

    own, saved = probe.zeros(), probe.zeros()
    size = max(u, 2.0**-48)
    for draw in range(rounds):
        near = probe.point(nearby if draw else lambda _, tensor: tensor.float())
        exact = probe.reference(near)
        for name, error in probe.change(probe.reference(near, torch.float32), exact):
            own[name].hypot_(error.div_(math.sqrt(rounds)))
        if probe.reference.upstream:
            for name, error in _with_saved_rounded(probe, near, exact, partial(_rounded, size, draw)):
                saved[name].hypot_(error.mul_(u / size / math.sqrt(rounds)))
        del near, exact
    return own, saved


def _with_saved_rounded(
    probe: Probe, point: Tensors, exact: Tensors, rounded: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    try:
        with saved_tensors_hooks(Tensor.detach, rounded):
            return probe.change(probe.reference(point), exact)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # torch.func refuses them
            raise
        return iter(())


def _rounded(size: float, draw: int, tensor: Tensor) -> Tensor:
    """Move each value up or down by a typical error of rounding it with the roundoff `size`.

    True rounding would give the same error in every draw, and a value that it happened to leave alone would get no
    budget. The sign is a hash of the value, because the backward of `max` looks for its output among its inputs.
    """
    if not is_dense(tensor) or as_real(tensor).dtype not in (torch.float32, torch.float64):
        return tensor

    def moved(values: Tensor, keys: Tensor, step: float) -> Tensor:
        bits = (keys.abs() if keys.is_complex() else keys).double().view(torch.int64)
        upwards = bits * (0x9E37_79B9_7F4A_7C15 * (2 * draw + 1) % 2**63) < 0
        return torch.where(upwards, values * (1 + step), values * (1 - step))

    values = moved(unexpanded(tensor), unexpanded(tensor), 0.7 * size).expand(tensor.shape)
    # A fused softmax saves one number for a row in place of the row, so the whole row shares that number's error.
    if (dim := torch_internals.dim_of_running_softmax_backward()) is not None and tensor.numel():
        return moved(values, values.amax(dim, keepdim=True), size)  # another step, so the two never cancel
    return values


def kinks(probe: Probe, size: float, jumps_only: bool) -> Tensors:
    """Return the height of any discontinuity within a relative distance `size`, where either side is right."""

    def move(signs: Tensors, length: float, name: str, tensor: Tensor) -> Tensor:
        if name not in signs:
            return tensor
        step = finite(tensor).abs_().clamp_min_(typical_size(tensor)).mul_(signs[name])
        return _in_range(step.mul_(length * size / _UNIT_STEP).add_(tensor), tensor)

    def bend(signs: Tensors, length: float) -> Tensors:
        total = probe.zeros()
        for signed in (length, -length):
            for name, change in probe.change(probe.reference(probe.point(partial(move, signs, signed)))):
                total[name] += change
        return total

    highest = probe.zeros()
    for _ in range(4):
        signs = {  # Their sizes differ a little, to separate values that are equal.
            name: probe.noise.signs(tensor).mul_(probe.noise.uniform(tensor, _UNIT_STEP, 127)).to(torch.int8)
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
