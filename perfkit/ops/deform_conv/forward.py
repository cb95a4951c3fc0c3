"""The forward pass on channels-last x: through columns and cuBLAS, or straight into tensor cores."""

from collections.abc import Callable

import torch
from torch import Tensor

from perfkit.kernel import target
from perfkit.ops.deform_conv import tensor_cores
from perfkit.ops.deform_conv.columns import (
    batches,
    by_group,
    by_run,
    dense,
    empty_as,
    gather,
    is_channels_last,
    new_columns,
    stage_x,
)
from perfkit.ops.deform_conv.geometry import Geometry, Layer, require_32_bits
from perfkit.ops.deform_conv.layout import copy_all

Fill = Callable[[Geometry, Layer, Tensor], None]


def new_output(g: Geometry, layer: Layer) -> Tensor:
    return empty_as(layer.x, (g.images, g.outs, *g.out_size), g.dtype)


def through_columns(g: Geometry, layer: Layer, out: Tensor) -> None:
    (x, x_copy), packed = stage_x(g, layer)
    weight, weight_copy = dense(by_run(layer.weight, g.run), g.dtype)
    copy_all(x_copy, weight_copy)
    columns = new_columns(g, x)
    gather(g, layer, x, packed, columns)
    del x, x_copy

    weight = weight.view(g.weight_groups, g.outs // g.weight_groups, -1)
    if g.weight_groups == 1 and is_channels_last(out):
        torch.mm(columns[0], weight[0].T, out=out.permute(0, 2, 3, 1).view(-1, g.outs))
    elif g.weight_groups == 1 and g.area * g.dtype.itemsize % 16 == 0:
        # cuBLAS is several times slower where the output's rows are not aligned.
        images = columns.view(g.images, g.area, -1).transpose(1, 2)
        torch.bmm(weight.expand(g.images, -1, -1), images, out=out.view(g.images, g.outs, g.area))
    else:
        by_pixel = out.new_empty((g.weight_groups, g.images, *g.out_size, weight.shape[1]))
        torch.bmm(columns, weight.transpose(1, 2), out=by_pixel.flatten(1, 3))
        copy_all((by_group(out, g.weight_groups), by_pixel.transpose(0, 1)))
    if layer.bias is not None:
        out += layer.bias.view(-1, 1, 1)


def fastest(g: Geometry, layer: Layer, out: Tensor) -> None:
    tiling = tensor_cores.choose(g, target(out.device))
    if tiling:
        tensor_cores.multiply(g, layer, out, tiling)
    else:
        through_columns(g, layer, out)


def forward(g: Geometry, layer: Layer, fill: Fill = fastest) -> Tensor:
    require_32_bits(g)
    out = new_output(g, layer)
    if out.numel():
        for part, sizes, tensors in batches(g, layer):
            fill(sizes, tensors, out[part])
    return out
