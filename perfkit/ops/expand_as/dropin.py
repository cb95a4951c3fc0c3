"""`expand_as`: the last rung as a function for real models, for eager autograd and for torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.ops._broadcast import Output, allocate, has_kernels, memory_order
from perfkit.ops.expand_as.steps import expand_wide, sum_split


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """`x.expand_as(other).contiguous()`, with a gradient that is the same bit for bit in every run.

    It is torch's own op on the CPU, for other dtypes than the four floats, and where nothing is expanded.
    """
    expanded_shape(x, other)
    if not has_kernels(x) or (x.numel() == other.numel() and x.is_contiguous()):
        return x.expand_as(other).contiguous()
    return split_expand_as(x, other)


def split_expand_as(x: Tensor, other: Tensor) -> Tensor:
    """The kernels themselves, which refuse CPU tensors outside the emulator."""
    return _expand_op(x, other.shape) if torch.compiler.is_compiling() else _Expand.apply(x, other.shape)


def expanded_shape(x: Tensor, other: Tensor) -> torch.Size:
    """`other`'s shape, once it is known that `x` expands to it."""
    for name, tensor in (("x", x), ("other", other)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expand_as takes two tensors, but {name} is a {type(tensor).__name__}.")
    shape = other.shape
    if x.dim() > len(shape):
        raise RuntimeError(f"x {list(x.shape)} does not expand to {list(shape)}, which has fewer dimensions.")
    for axis, size in enumerate(x.shape, len(shape) - x.dim()):
        if size != 1 and size != shape[axis]:
            raise RuntimeError(
                f"x {list(x.shape)} does not expand to {list(shape)}: dimension {axis} of the result is "
                f"{shape[axis]}, and x has {size} there. It must match, or be 1."
            )
    return shape


class _Expand(torch.autograd.Function):
    """For eager calls, where a custom op would cost the host several times as much."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = x.shape
        return expand_wide(x, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # With create_graph=True this gradient is differentiated in turn, which the op knows how to do.
        return (_sum_op if torch.is_grad_enabled() else sum_split)(grad, ctx.shape), None


@torch.library.custom_op("perfkit::expand", mutates_args=())
def _expand_op(x: Tensor, shape: Sequence[int]) -> Tensor:
    return expand_wide(x, tuple(shape))


@torch.library.custom_op("perfkit::sum_to", mutates_args=())
def _sum_op(x: Tensor, shape: Sequence[int]) -> Tensor:
    return sum_split(x, tuple(shape))


def _save_shape(ctx: Any, inputs: tuple[Tensor, Sequence[int]], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


_expand_op.register_fake(lambda x, shape: x.new_empty(shape))
_sum_op.register_fake(
    lambda x, shape: allocate(x, Output(tuple(shape), x.dtype), memory_order(x.shape, (x,)))
)
# Each is the other's gradient.
_expand_op.register_autograd(lambda ctx, grad: (_sum_op(grad, ctx.shape), None), setup_context=_save_shape)
_sum_op.register_autograd(lambda ctx, grad: (_expand_op(grad, ctx.shape), None), setup_context=_save_shape)
