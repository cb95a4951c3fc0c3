"""Deformable convolution in torch's own ops, for what kernels cannot serve: the CPU, vmap, and second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.ops.deform_conv.geometry import Geometry, Layer

_FAR = 2.0**30  # outside any map


def composite(g: Geometry, layer: Layer) -> Tensor:
    """Return the same values and gradients as the kernels, at several times their memory."""
    height, width = g.size
    points = (g.images, g.offset_groups, 1, *g.kernel)
    offset = layer.offset.to(g.accumulator).reshape(*points, 2, *g.out_size).clamp(-_FAR, _FAR)
    whole = offset.detach().floor()
    down, right = (offset - whole).unbind(5)
    top, left = whole.nan_to_num(_FAR).long().unbind(5)
    top = top + _plain_positions(g, 0, offset.device)[:, None, :, None]
    left = left + _plain_positions(g, 1, offset.device)[None, :, None, :]

    # One zero after each map is what every corner outside it reads.
    x = F.pad(layer.x.to(g.accumulator).reshape(g.images, g.offset_groups, g.group, height * width), (0, 1))

    def corner(y: Tensor, column: Tensor) -> Tensor:
        inside = (y >= 0) & (y < height) & (column >= 0) & (column < width)
        index = torch.where(inside, y * width + column, height * width).flatten(3)
        return x.gather(3, index.expand(-1, -1, g.group, -1)).unflatten(3, y.shape[3:])

    upper = (1 - right) * corner(top, left) + right * corner(top, left + 1)
    lower = (1 - right) * corner(top + 1, left) + right * corner(top + 1, left + 1)
    columns = (1 - down) * upper + down * lower
    if layer.mask is not None:
        columns = columns * layer.mask.to(g.accumulator).reshape(*points, *g.out_size)

    terms = g.channels // g.weight_groups * g.taps
    weight = layer.weight.to(g.accumulator).reshape(g.weight_groups, g.outs // g.weight_groups, terms)
    out = weight @ columns.reshape(g.images, g.weight_groups, terms, g.area)
    out = out.reshape(g.images, g.outs, *g.out_size)
    return (out if layer.bias is None else out + layer.bias.view(-1, 1, 1)).to(g.dtype)


def _plain_positions(g: Geometry, axis: int, device: torch.device) -> Tensor:
    """Return where a plain convolution reads along one axis, as [tap, output pixel]."""
    taps, pixels = (torch.arange(sizes[axis], device=device) for sizes in (g.kernel, g.out_size))
    return taps[:, None] * g.dilation[axis] + pixels * g.stride[axis] - g.padding[axis]
