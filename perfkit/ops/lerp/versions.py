"""The versions of lerp. Each removes the largest cost that is left in the one before."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import Output, steps
from perfkit.ops.lerp import fused
from perfkit.ops.lerp.dropin import fused_lerp

Tensors = Sequence[Tensor | None]
_HERE = Path(__file__).parent
_SAME_SHAPE = [Kernel(_HERE / "v0_original.cu", f"same_shape_{phase}") for phase in ("forward", "backward")]
_STRIDED = [Kernel(_HERE / "v4_strided_loads.cu", f"strided_{phase}") for phase in ("forward", "backward")]


@dataclass(frozen=True)
class Version:
    """A way to compute full-size results and gradients, and then to sum the gradients of broadcast inputs."""

    sum: Callable[[Tensor, steps.Shape], Tensor]
    stray_copy: bool
    loads: Literal["materialized", "strided", "vectorized"]

    def __call__(self, x: Tensor, y: Tensor, weight: Tensor | float) -> Tensor:
        w, scalar = (weight, 0.0) if isinstance(weight, Tensor) else (None, weight)
        return _Lerp.apply(x, y, w, scalar, self)

    def launch(self, inputs: Tensors, outputs: Tensors, shape: steps.Shape, scalar: float) -> None:
        """Launch the forward kernel if there is one output, and otherwise the backward one."""
        backward, count = len(outputs) > 1, math.prod(shape)
        if self.loads == "materialized":
            kernel, layouts = _SAME_SHAPE[backward], []
            inputs = [
                x
                if x is None or (x.shape == shape and x.is_contiguous())
                else steps.expand_by_division(x, shape)
                for x in inputs
            ]
        else:
            kernel, absent = _STRIDED[backward], torch.empty((), device="meta")
            layouts = [steps.strided(absent if x is None else x, shape) for x in inputs]
        kernel(*inputs, *outputs, count, scalar, *layouts, grid=steps.blocks(count), block=steps.THREADS)


class _Lerp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, w: Tensor | None, scalar: float, version: Version) -> Tensor:
        fused.save(ctx, (x, y, w, scalar))
        ctx.version = version
        if version.loads == "vectorized":
            return fused.forward(x, y, w, scalar)
        out = x.new_empty(fused.result_layout(x, y, w)[0].shape)
        version.launch((x, y, w), (out,), out.shape, scalar)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        version = ctx.version
        if version.stray_copy:
            grad = grad.clone()  # as a reshape does when it cannot tell that a view would do
        full_size = tuple(Output(grad.shape, wanted.dtype) if wanted else None for wanted in ctx.wanted)
        if version.loads == "vectorized":
            grads = fused.backward(grad, fused.saved(ctx), ctx.scalar, full_size)
        else:
            grads = [grad.new_empty(out.shape, dtype=out.dtype) if out else None for out in full_size]
            version.launch((grad, *fused.saved(ctx)), grads, grad.shape, ctx.scalar)
        pairs = zip(grads, ctx.wanted, strict=True)
        sums = (g if g is None or g.shape == to.shape else version.sum(g, to.shape) for g, to in pairs)
        return (*sums, None, None)


_V0 = Version(steps.sum_thread_per_output, stray_copy=True, loads="materialized")
_V1 = replace(_V0, sum=steps.sum_block_per_output)
_V2 = replace(_V1, sum=steps.sum_split)
_V3 = replace(_V2, stray_copy=False)
_V4 = replace(_V3, loads="strided")
_V5 = replace(_V4, loads="vectorized")

VERSIONS: dict[str, Callable[[Tensor, Tensor, Tensor | float], Tensor]] = {
    "v0 original": _V0,
    "v1 block per output": _V1,
    "v2 split reduction": _V2,
    "v3 no stray copy": _V3,
    "v4 strided loads": _V4,
    "v5 wide loads": _V5,
    "v6 fused backward": fused_lerp,
}
RUNGS = VERSIONS  # the released name
