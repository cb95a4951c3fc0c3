"""The versions of lerp. Each removes the largest cost that is left in the one before."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import steps
from perfkit.ops._broadcast.dims import cdiv
from perfkit.ops._broadcast.steps import PerSum, Shape, Step
from perfkit.ops._broadcast.version_files import kernels_in, recipe_for
from perfkit.ops.lerp.dropin import fused_lerp
from perfkit.ops.lerp.fused import result_layout, save, saved

FOLDER = Path(__file__).parent
Tensors = Sequence[Tensor | None]


class _Recipe(NamedTuple):
    file: str
    prefix: str  # of the names of the forward and the backward kernel
    sum: str = "sum_split"
    per_sum: PerSum = "blocks"
    stray_copy: bool = False  # whether the incoming gradient is first copied, for no purpose
    vectorized: bool = False  # whether a thread takes 16 bytes, and not one element


_RECIPES = {
    "v0 original": _Recipe(
        "v0_original.cu", "same_shape", "sum_thread_per_output", "thread", stray_copy=True
    ),
    "v1 block per output": _Recipe(
        "v1_block_per_output.cu", "same_shape", "sum_block_per_output", "block", stray_copy=True
    ),
    "v2 split reduction": _Recipe("v2_split_reduction.cu", "same_shape", stray_copy=True),
    "v3 no stray copy": _Recipe("v3_no_stray_copy.cu", "same_shape"),
    "v4 strided loads": _Recipe("v4_strided_loads.cu", "strided"),
    "v5 wide loads": _Recipe("v5_wide_loads.cu", "wide", vectorized=True),
}


def build_version(name: str, **kernels: Kernel) -> Callable[[Tensor, Tensor, Tensor | float], Tensor]:
    """Return one of v0 to v5 as a differentiable lerp, with your kernels in place of its own.

    Each keyword names a `__global__` function in the version's file, as in `build_version(v4, sum_split=my_sum)`.
    Yours may come from a `%%cuda` cell. It is launched as the one that it replaces, so it takes the same parameters.
    """
    recipe = recipe_for(name, _RECIPES)
    kernels = kernels_in(FOLDER / recipe.file, kernels)
    return Version(
        kernels[f"{recipe.prefix}_forward"],
        kernels[f"{recipe.prefix}_backward"],
        steps.summation(kernels[recipe.sum], recipe.per_sum),
        kernels.get("expand_by_division"),
        recipe.stray_copy,
        recipe.vectorized,
    )


@dataclass(frozen=True)
class Version:
    forward: Kernel
    backward: Kernel
    sum: Step
    expand: Kernel | None  # writes an input out at full size, in the versions that take no strides
    stray_copy: bool
    vectorized: bool

    def __call__(self, x: Tensor, y: Tensor, weight: Tensor | float) -> Tensor:
        w, scalar = (weight, 0.0) if isinstance(weight, Tensor) else (None, weight)
        return _Lerp.apply(x, y, w, scalar, self)

    def launch(self, kernel: Kernel, inputs: Tensors, outputs: Tensors, shape: Shape, scalar: float) -> None:
        if self.expand:
            layouts = []
            inputs = [x if x is None else _full_size(self.expand, x, shape) for x in inputs]
        else:
            absent = torch.empty((), device="meta")
            layouts = [steps.strided(absent if x is None else x, shape) for x in inputs]
        count = math.prod(shape)
        width = 16 // max(x.itemsize for x in inputs if x is not None) if self.vectorized else 1
        grid = steps.blocks(cdiv(count, width))
        kernel(*inputs, *outputs, count, scalar, *layouts, grid=grid, block=steps.THREADS)


def _full_size(expand: Kernel, x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape and x.is_contiguous() else steps.expand(expand, x, shape)


class _Lerp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, w: Tensor | None, scalar: float, version: Version) -> Tensor:
        save(ctx, (x, y, w, scalar))
        ctx.version = version
        out = x.new_empty(result_layout(x, y, w)[0].shape)
        version.launch(version.forward, (x, y, w), (out,), out.shape, scalar)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        version = ctx.version
        if version.stray_copy:
            grad = grad.clone()  # as a reshape does when it cannot tell that a view would do
        grads = [grad.new_empty(grad.shape, dtype=to.dtype) if to else None for to in ctx.wanted]
        version.launch(version.backward, (grad, *saved(ctx)), grads, grad.shape, ctx.scalar)
        pairs = zip(grads, ctx.wanted, strict=True)
        sums = (g if g is None or g.shape == to.shape else version.sum(g, to.shape) for g, to in pairs)
        return (*sums, None, None)


VERSIONS = {name: build_version(name) for name in _RECIPES} | {"v6 fused backward": fused_lerp}
RUNGS = VERSIONS  # the released name
