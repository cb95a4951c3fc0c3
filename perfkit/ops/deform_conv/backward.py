"""The backward pass on channels-last x: cuBLAS, a kernel over the columns' gradients, and cuBLAS again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.ops.deform_conv.columns import (
    batches,
    by_group,
    by_run,
    dense,
    empty_as,
    gather,
    new_columns,
    stage_x,
)
from perfkit.ops.deform_conv.geometry import Geometry, Layer
from perfkit.ops.deform_conv.layout import copy_all
from perfkit.plumbing.torch_internals import alert_not_deterministic


class Scatter(NamedTuple):
    """What a kernel over the columns' gradients is given. A gradient that is None is not wanted."""

    g: Geometry
    layer: Layer
    x: Tensor
    packed: bytes
    columns: Tensor
    grad_x: Tensor | None  # zeros to add to
    grad_offset: Tensor | None
    grad_mask: Tensor | None
    wants_columns: bool  # written over their gradients


def new_grads(layer: Layer, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Return empty gradients, each in its input's dtype. Those of x and the weight are channels-last if they are."""
    return [
        None
        if not want or like is None
        else empty_as(like, like.shape, like.dtype)
        if name in ("x", "weight")
        else like.new_empty(like.shape)
        for name, like, want in zip(Layer._fields, layer, wanted, strict=True)
    ]


def backward(
    g: Geometry, layer: Layer, grad: Tensor, wanted: Sequence[bool], scatter: Callable[[Scatter], None]
) -> list[Tensor | None]:
    """Return the gradients that are `wanted`, in the order of a Layer."""
    if grad.numel() == 0:
        return [None if result is None else result.zero_() for result in new_grads(layer, wanted)]
    if wanted[0]:
        alert_not_deterministic("perfkit's deform_conv2d (the gradient of its input)")
    _, grad_offset, _, grad_bias, grad_mask = new_grads(layer, (False, wanted[1], False, *wanted[3:]))
    if grad_bias is not None:
        grad_bias.copy_(grad.sum((0, 2, 3), dtype=g.accumulator))

    grad_x = grad_weight = weight_sum = None
    for part, sizes, tensors in batches(g, layer) if any(wanted[:3]) or wanted[4] else ():
        points = [None if result is None else result[part] for result in (grad_offset, grad_mask)]
        x_sum, weight_part = _sums(sizes, tensors, grad[part], wanted, points, scatter)
        if not part.start:  # only now that the columns are freed, to keep the peak memory down
            grad_x, _, grad_weight, *_ = new_grads(layer, (wanted[0], False, wanted[2], False, False))
        copies = [] if grad_x is None else [(by_group(grad_x[part], g.offset_groups), x_sum)]
        if grad_weight is not None and weight_part is not None:
            weight_sum = weight_part if weight_sum is None else weight_sum.add_(weight_part)
            to = by_run(grad_weight, g.run).unflatten(0, (g.weight_groups, -1))
            copies.append((to, weight_sum.view(to.shape)))
        copy_all(*copies)
        del copies, x_sum
    return [grad_x, grad_offset, grad_weight, grad_bias, grad_mask]


def _sums(
    g: Geometry,
    layer: Layer,
    grad: Tensor,
    wanted: Sequence[bool],
    points: Sequence[Tensor | None],
    scatter: Callable[[Scatter], None],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of x and the weight, in float32 or better and the kernels' layouts, and fill `points`."""
    wants_x, wants_points, wants_weight = wanted[0], wanted[1] or wanted[4], wanted[2]
    if wants_points or wants_weight:
        (x, x_copy), packed = stage_x(g, layer)
    else:
        x, x_copy, packed = grad.new_empty(0, dtype=g.dtype), None, g.pack(layer)
    weight, weight_copy = (
        dense(by_run(layer.weight, g.run), g.dtype) if wants_x or wants_points else (None, None)
    )
    by_pixel, grad_copy = dense(by_group(grad, g.weight_groups).transpose(0, 1), g.dtype)
    x_sum = (
        x.new_empty((g.images, g.offset_groups, *g.size, g.group), dtype=g.accumulator) if wants_x else None
    )
    copy_all(x_copy, weight_copy, grad_copy, None if x_sum is None else (x_sum, None))

    by_pixel, columns = by_pixel.view(g.weight_groups, g.images * g.area, -1), new_columns(g, x)
    if weight is None:
        gather(g, layer, x, packed, columns)
    else:
        torch.bmm(by_pixel, weight.view(g.weight_groups, by_pixel.shape[2], -1), out=columns)
        scatter(Scatter(g, layer, x, packed, columns, x_sum, points[0], points[1], wants_weight))
    del x, x_copy, weight, weight_copy  # so that the last product does not raise the peak memory
    return x_sum, _weight_sum(by_pixel, columns, g.accumulator) if wants_weight else None


def _weight_sum(grad: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight's gradient. A float32 result also stops cuBLAS from adding partial sums in half precision."""
    # In float32, cuBLAS wastes half of each tile on a result of few rows, and not on one of few columns.
    flipped = grad.dtype == torch.float32 and grad.shape[2] <= 64
    a, b = (columns.mT, grad) if flipped else (grad.mT, columns)
    out = a.new_empty((a.shape[0], a.shape[1], b.shape[2]), dtype=dtype)
    if a.dtype == dtype or a.is_cpu:
        torch.bmm(a.to(dtype), b.to(dtype), out=out)
    else:
        torch.bmm(a, b, out_dtype=dtype, out=out)
    return out.mT if flipped else out
