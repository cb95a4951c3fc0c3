"""The last version as a drop-in for torch.lerp, which works with eager autograd and with torch.compile."""

import functools
import numbers
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from perfkit.ops._broadcast import Output, allocate, memory_order
from perfkit.ops._broadcast.eligible import can_launch, needs_autograd
from perfkit.ops.lerp import fused


def lerp(input: Tensor, end: Tensor, weight: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """Compute `torch.lerp`, with a backward pass that sums broadcast gradients as it computes them.

    It falls back to torch on the CPU, for dtypes other than float16, bfloat16, float32 and float64, and with `out`.
    Under autocast, tensors of different dtypes are promoted to the widest.
    """
    if out is not None:
        return torch.lerp(input, end, weight, out=out)
    # Asking an abstract class is slow, so the usual types of weight are tried first.
    is_number = isinstance(weight, float) or (
        not isinstance(weight, Tensor) and isinstance(weight, numbers.Real)
    )
    if can_launch(input, end) if is_number else can_launch(input, end, weight):
        return fused_lerp(input, end, weight)
    return torch.lerp(input, end, weight)


def fused_lerp(x: Tensor, y: Tensor, weight: Tensor | float) -> Tensor:
    """Run the kernels. CPU tensors are an error outside the emulator."""
    w, scalar = (weight, 0.0) if isinstance(weight, Tensor) else (None, float(weight))
    if y.dtype != x.dtype or (w is not None and w.dtype != x.dtype):
        # A 0-dimensional weight may have any float dtype, unless it is what sets the result's.
        own_dtype = w is not None and w.dim() == 0 and w.is_floating_point() and x.dim() + y.dim() > 0
        dtypes = [tensor.dtype for tensor in ((x, y) if w is None or own_dtype else (x, y, w))]
        if any(dtype != x.dtype for dtype in dtypes):
            if not torch.is_autocast_enabled(x.device.type):
                return torch.lerp(x, y, weight)  # torch promotes the dtypes, or raises its own error
            dtype = functools.reduce(torch.promote_types, dtypes)
            x, y, w = x.to(dtype), y.to(dtype), w if w is None or own_dtype else w.to(dtype)
    if y.device != x.device or (w is not None and w.device != x.device):
        return torch.lerp(x, y, weight)  # torch accepts a 0-dimensional CPU tensor, or raises its own error
    if is_compiling():
        return _forward_op(x, y, w, scalar)
    return _Lerp.apply(x, y, w, scalar) if needs_autograd(x, y, w) else fused.forward(x, y, w, scalar)


class _Lerp(torch.autograd.Function):
    """Serves eager calls, where a custom op would have several times the host overhead."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        fused.save(ctx, inputs)
        return fused.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not is_grad_enabled():
            return (*fused.backward(grad, fused.saved(ctx), ctx.scalar, ctx.wanted), None)
        # create_graph=True: these gradients are to be differentiated in turn, so torch's ops make them.
        x, y, w = fused.saved(ctx)
        w = ctx.scalar if w is None else w
        slopes = zip((1 - w, w, 0 if x is None else y - x), ctx.wanted, strict=True)
        grads = ((grad * slope).sum_to_size(to.shape).to(to.dtype) if to else None for slope, to in slopes)
        return (*grads, None)


@torch.library.custom_op("perfkit::lerp", mutates_args=())
def _forward_op(x: Tensor, y: Tensor, w: Tensor | None, scalar: float) -> Tensor:
    return fused.forward(x, y, w, scalar)


@_forward_op.register_fake
def _(x: Tensor, y: Tensor, w: Tensor | None, scalar: float) -> Tensor:
    return allocate(x, *fused.result_layout(x, y, w))


@torch.library.custom_op("perfkit::lerp_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    x: Tensor | None,
    y: Tensor | None,
    w: Tensor | None,
    scalar: float,
    ranks: list[int],
    sizes: list[int],
) -> list[Tensor]:
    grads = fused.backward(grad, (x, y, w), scalar, _unpack(grad, w, ranks, sizes))
    return [result for result in grads if result is not None]


@_backward_op.register_fake
def _(
    grad: Tensor,
    x: Tensor | None,
    y: Tensor | None,
    w: Tensor | None,
    scalar: float,
    ranks: list[int],
    sizes: list[int],
) -> list[Tensor]:
    order = memory_order(grad.shape, (grad,))
    return [allocate(grad, output, order) for output in _unpack(grad, w, ranks, sizes) if output]


def _traced_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # An op's schema has no list of optional shapes, so they go end to end, with a rank of -1 for None.
    ranks = [len(output.shape) if output else -1 for output in ctx.wanted]
    sizes = [size for output in ctx.wanted if output for size in output.shape]
    grads = iter(_backward_op(grad, *fused.saved(ctx), ctx.scalar, ranks, sizes))
    return (*(next(grads) if output else None for output in ctx.wanted), None)


def _unpack(grad: Tensor, w: Tensor | None, ranks: list[int], sizes: list[int]) -> tuple[Output | None, ...]:
    remaining = iter(sizes)
    dtypes = (grad.dtype, grad.dtype, grad.dtype if w is None else w.dtype)
    return tuple(
        Output(tuple(next(remaining) for _ in range(rank)), dtype) if rank >= 0 else None
        for rank, dtype in zip(ranks, dtypes, strict=True)
    )


_forward_op.register_autograd(_traced_backward, setup_context=fused.save)
