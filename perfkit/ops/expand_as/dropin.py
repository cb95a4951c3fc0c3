"""The last version as a drop-in function, which works with eager autograd and with torch.compile."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import Formula, Output, Task, allocate, compute, memory_order
from perfkit.ops._broadcast.eligible import can_launch, needs_autograd

_KERNEL = Kernel(Path(__file__).with_name("v3_split_reduction.cu"), "expand_or_sum")
COPY = Formula(_KERNEL, reads=((0,),), only_copies=True)


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """Return `x.expand_as(other).contiguous()`, with a gradient that is the same bit for bit in every run.

    It falls back to torch on the CPU, for dtypes other than float16, bfloat16, float32 and float64, and where
    nothing is expanded.
    """
    expanded_shape(x, other)
    if not can_launch(x) or (x.numel() == other.numel() and x.is_contiguous()):
        return x.expand_as(other).contiguous()
    return split_expand_as(x, other)


def split_expand_as(x: Tensor, other: Tensor) -> Tensor:
    """Run the kernels with no fallback. CPU tensors are an error outside the emulator."""
    if is_compiling():
        return _expand_op(x, other.shape)
    return _Expand.apply(x, other.shape) if needs_autograd(x) else expand_vectorized(x, other.shape)


def expanded_shape(x: Tensor, other: Tensor) -> torch.Size:
    """Return `other`'s shape, or raise an error if `x` does not expand to it."""
    if not (isinstance(x, Tensor) and isinstance(other, Tensor)):
        name, wrong = ("other", other) if isinstance(x, Tensor) else ("x", x)
        raise TypeError(f"expand_as takes two tensors, but {name} is a {type(wrong).__name__}.")
    sizes, shape = x.shape, other.shape
    if len(sizes) > len(shape):
        raise RuntimeError(f"x {list(x.shape)} does not expand to {list(shape)}, which has fewer dimensions.")
    for axis, size in enumerate(sizes, len(shape) - len(sizes)):
        if size != 1 and size != shape[axis]:
            raise RuntimeError(
                f"x {list(x.shape)} does not expand to {list(shape)}: dimension {axis} of the result is "
                f"{shape[axis]}, and x has {size} there. It must match, or be 1."
            )
    return shape


def expand_vectorized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    (out,) = compute(_expansion, (x,), shape)
    assert out is not None
    return out


def _expansion(inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Task:
    return Task(COPY, shape, tuple(range(len(shape))), (Output(shape, inputs[0].dtype),))


def sum_split(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    (out,) = compute(_summation, (grad,), shape)
    assert out is not None
    return out


def _summation(inputs: Sequence[Tensor], shape: tuple[int, ...]) -> Task:
    (grad,) = inputs
    return Task(COPY, grad.shape, memory_order(grad.shape, inputs), (Output(shape, grad.dtype),))


class _Expand(torch.autograd.Function):
    """Serves eager calls, where a custom op would have several times the host overhead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = x.shape
        return expand_vectorized(x, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # With create_graph=True this gradient is differentiated in turn, which the op knows how to do.
        return (_sum_op if is_grad_enabled() else sum_split)(grad, ctx.shape), None


@torch.library.custom_op("perfkit::expand", mutates_args=())
def _expand_op(x: Tensor, shape: Sequence[int]) -> Tensor:
    return expand_vectorized(x, tuple(shape))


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
