"""The buffers that the channels-last kernels share: x, the weight and the columns, and the kernel that fills those."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel, target
from perfkit.ops._broadcast.dims import ceil_pow2
from perfkit.ops.deform_conv.geometry import Geometry, Layer
from perfkit.ops.deform_conv.layout import Copy

MAX_COLUMN_BYTES = 2**30  # a larger batch is taken in parts
_GATHER = Kernel(Path(__file__).with_name("gather.cu"), "gather_columns")


class Staged(NamedTuple):
    """A tensor in the layout that a kernel needs. It has its values only once `copy` has been made."""

    tensor: Tensor
    copy: Copy | None


def batches(g: Geometry, layer: Layer) -> Iterator[tuple[slice, Geometry, Layer]]:
    """Yield parts of the batch, of at least one image, whose columns fit in MAX_COLUMN_BYTES."""
    largest = max(g.area * g.taps, g.size[0] * g.size[1]) * max(g.channels, g.outs) * g.dtype.itemsize
    step = max(1, MAX_COLUMN_BYTES // largest)
    if step >= g.images:
        yield slice(None), g, layer
        return
    for first in range(0, g.images, step):
        part = slice(first, first + step)
        yield part, g._replace(images=min(step, g.images - first)), layer.images(part)


def is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def empty_as(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor that is channels-last if `x` is, as a convolution's results are."""
    layout = torch.channels_last if is_channels_last(x) else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=layout)


def by_group(x: Tensor, groups: int) -> Tensor:
    """Return a view as [image, group, row, column, channel of the group]."""
    images, channels, height, width = x.shape
    return x.view(images, groups, channels // groups, height, width).permute(0, 1, 3, 4, 2)


def by_run(weight: Tensor, run: int) -> Tensor:
    """Return a view as [out, channel / run, kernel row, kernel column, channel % run], which is the columns' order."""
    return by_group(weight, weight.shape[1] // run)


def dense(view: Tensor, dtype: torch.dtype) -> Staged:
    if view.dtype == dtype and view.is_contiguous() and view.data_ptr() % 16 == 0:
        return Staged(view, None)
    tensor = view.new_empty(view.shape, dtype=dtype)
    return Staged(tensor, (tensor, view))


def stage_x(g: Geometry, layer: Layer) -> tuple[Staged, bytes]:
    """Return x with each group's channels last, and the Geometry struct that describes it."""
    pixels = g.size[0] * g.size[1]
    if is_channels_last(layer.x) and layer.x.dtype == g.dtype and layer.x.data_ptr() % 16 == 0:
        return Staged(layer.x, None), g.pack(layer, (pixels * g.channels, g.group, g.channels))
    strides = (pixels * g.channels, pixels * g.group, g.group)
    return dense(by_group(layer.x, g.offset_groups), g.dtype), g.pack(layer, strides)


def new_columns(g: Geometry, like: Tensor) -> Tensor:
    """Return empty columns, as the matrices [weight group, pixel, term]."""
    shape = (g.images * g.area, g.weight_groups, g.channels * g.taps // g.weight_groups)
    return like.new_empty(shape, dtype=g.dtype).transpose(0, 1)


def gather(g: Geometry, layer: Layer, x: Tensor, packed: bytes, columns: Tensor) -> None:
    """Fill `columns` with the samples."""
    width, threads = math.gcd(g.run, 16 // g.dtype.itemsize), 256
    vectors = g.run // width
    # Two vectors halve the cost of the coordinates. Wide types are bound by their stores, and want long runs more.
    half = g.dtype.itemsize == 2
    lanes = min(16 if half else 32, ceil_pow2(vectors // 2 if vectors >= (8 if half else 32) else vectors))
    pieces = 2 if vectors % (2 * lanes) == 0 else 1
    batch = 3 if pieces == 1 and g.taps % 3 == 0 else 1
    blocks = -(-g.images * g.area * lanes // threads) * (g.channels // g.run)
    blocks *= -(-vectors // (lanes * pieces))
    few_blocks = blocks < 2 * target(x.device).multiprocessors
    defines = g.defines | {"RUN": g.run, "WIDTH": width, "LANES": lanes, "PIECES": pieces}
    defines |= {"THREADS": threads, "BATCH": batch, "STRIP": 8 if lanes >= 4 else 16}
    grid = (blocks, min(g.taps // batch, 64) if few_blocks else 1)
    _GATHER(x, layer.offset, layer.mask, columns, packed, grid=grid, block=threads, defines=defines)
