"""The last version's forward and backward pass, without autograd."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import Formula, Output, broadcast_shape, evaluate, memory_order

_SOURCE = Path(__file__).with_name("v5_wide_loads.cu")
FORWARD = Formula(Kernel(_SOURCE, "lerp_forward"), reads=((0, 1, 2),))
BACKWARD = Formula(
    Kernel(_SOURCE, "lerp_backward"),
    reads=((0, 3), (0, 3), (0, 1, 2)),
    arrange=lambda grad, x, y, w, dx, dy, dw, *rest: (grad, dx, dy, *rest, x, y, w, dw),
)


def result_layout(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor | None) -> tuple[Output, tuple[int, ...]]:
    """Return the result's shape and dtype, and the order of its dimensions in memory."""
    shape = broadcast_shape(input=x.shape, end=y.shape, weight=() if w is None else w.shape)
    return Output(shape, x.dtype), memory_order(shape, (x, y, w))


def forward(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor | None, scalar: float) -> torch.Tensor:
    """Return the blend of `x` and `y`. The weight is `w`, or `scalar` where that is None."""
    output, order = result_layout(x, y, w)
    (result,) = evaluate(FORWARD, output.shape, order, (x, y, w), (output,), (scalar, 1 - scalar))
    assert result is not None
    return result


def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor | None = None) -> None:
    """Keep on an autograd context what `backward` will need of `forward`'s inputs."""
    x, y, w, ctx.scalar = inputs
    ctx.wanted = tuple(
        Output(tensor.shape, tensor.dtype) if needed else None
        for tensor, needed in zip((x, y, w), ctx.needs_input_grad, strict=False)
    )
    ctx.save_for_backward(*((x, y, w) if ctx.wanted[2] else (None, None, w)))


def backward(
    grad: torch.Tensor, saved: Sequence[torch.Tensor | None], scalar: float, wanted: tuple[Output | None, ...]
) -> list[torch.Tensor | None]:
    """Return the `wanted` gradients of x, y and w, which are `saved`. x and y are read only for w's gradient."""
    order = memory_order(grad.shape, (grad,))
    return evaluate(BACKWARD, grad.shape, order, (grad, *saved), wanted, (scalar, 1 - scalar))
