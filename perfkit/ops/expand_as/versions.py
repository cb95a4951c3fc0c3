"""The versions of expand_as. The two passes are timed apart, so a version can change one idea in each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import steps
from perfkit.ops._broadcast.steps import PerSum, Step
from perfkit.ops._broadcast.version_files import kernels_in, recipe_for
from perfkit.ops.expand_as.dropin import expanded_shape, split_expand_as

FOLDER = Path(__file__).parent


class _Recipe(NamedTuple):
    file: str
    expand: str
    sum: str
    per_sum: PerSum = "block"
    merged: bool = True  # whether `expand` is given neighbouring dimensions as one, where they repeat alike
    vectorized: bool = False  # whether a thread of `expand` writes 16 bytes, and not one element


_RECIPES = {
    "v0 original": _Recipe(
        "v0_original.cu", "expand_by_division", "sum_thread_per_output", "thread", merged=False
    ),
    "v1 merged dims, block per output": _Recipe(
        "v1_block_per_output.cu", "expand_by_division", "sum_block_per_output"
    ),
    "v2 wide access, warp shuffles": _Recipe(
        "v2_warp_shuffles.cu", "expand_wide", "sum_warp_shuffles", vectorized=True
    ),
}


def build_version(name: str, **kernels: Kernel) -> Callable[[Tensor, Tensor], Tensor]:
    """Return one of v0 to v2 as a differentiable expand_as, with your kernels in place of its own.

    Each keyword names a `__global__` function in the version's file, as in `build_version(v2, expand_wide=my_expand)`.
    Yours may come from a `%%cuda` cell. It is launched as the one that it replaces, so it takes the same parameters.
    """
    recipe = recipe_for(name, _RECIPES)
    kernels = kernels_in(FOLDER / recipe.file, kernels)
    expand = partial(steps.expand, kernels[recipe.expand], merged=recipe.merged, vectorized=recipe.vectorized)
    return Version(expand, steps.summation(kernels[recipe.sum], recipe.per_sum))


@dataclass(frozen=True)
class Version:
    expand: Step
    sum: Step

    def __call__(self, x: Tensor, other: Tensor) -> Tensor:
        return _Expand.apply(x, expanded_shape(x, other), self)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: steps.Shape, version: Version) -> Tensor:
        ctx.shape, ctx.version = x.shape, version
        return version.expand(x, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.version.sum(grad, ctx.shape), None, None


VERSIONS = {name: build_version(name) for name in _RECIPES} | {"v3 split reduction": split_expand_as}
RUNGS = VERSIONS  # the released name
