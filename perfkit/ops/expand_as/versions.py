"""The versions of expand_as. The two passes are timed apart, so a version can change one idea in each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import steps
from perfkit.ops.expand_as.dropin import expanded_shape, split_expand_as

Step = Callable[[Tensor, steps.Shape], Tensor]
_WARP_SHUFFLES = Kernel(Path(__file__).with_name("v2_warp_shuffles.cu"), "sum_warp_shuffles")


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


_expand_merged = partial(steps.expand_by_division, merged=True)
_sum_warp_shuffles = partial(steps.launch_sum, _WARP_SHUFFLES)

VERSIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "v0 original": Version(steps.expand_by_division, steps.sum_thread_per_output),
    "v1 merged dims, block per output": Version(_expand_merged, steps.sum_block_per_output),
    "v2 wide access, warp shuffles": Version(steps.expand_vectorized, _sum_warp_shuffles),
    "v3 split reduction": split_expand_as,
}
RUNGS = VERSIONS  # the released name
