"""The rungs. The two passes are timed apart, so each rung can change one idea in each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.ops.expand_as import steps
from perfkit.ops.expand_as.dropin import expanded_shape, split_expand_as

Step = Callable[[Tensor, steps.Shape], Tensor]


@dataclass(frozen=True)
class Rung:
    expand: Step
    sum: Step

    def __call__(self, x: Tensor, other: Tensor) -> Tensor:
        return _Expand.apply(x, expanded_shape(x, other), self)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: steps.Shape, rung: Rung) -> Tensor:
        ctx.shape, ctx.rung = x.shape, rung
        return rung.expand(x, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rung.sum(grad, ctx.shape), None, None


RUNGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "v0 original": Rung(steps.expand_by_division, steps.sum_thread_per_output),
    "v1 merged dims, block per output": Rung(steps.expand_merged, steps.sum_block_per_output),
    "v2 wide access, warp shuffles": Rung(steps.expand_wide, steps.sum_warp_shuffles),
    "v3 split reduction": split_expand_as,
}
