"""Decide whether to use v5_tensor_cores.cu, and launch it."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.device.tf32 import tf32_allowed
from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.dims import ceil_pow2
from perfkit.ops.deform_conv.columns import is_channels_last, stage_x
from perfkit.ops.deform_conv.geometry import Geometry, Layer
from perfkit.ops.deform_conv.layout import copy_all

_KERNEL = Kernel(Path(__file__).with_name("v5_tensor_cores.cu"), "sample_and_multiply")


class Tiling(NamedTuple):
    """The kernel's macros of the same names."""

    threads: int
    pixels: int
    outs: int
    warp_outs: int
    depth: int
    resident: int  # blocks that must fit on an SM


def choose(g: Geometry, gpu: Target) -> Tiling | None:
    """Return a tiling, or None where the kernel cannot run or where columns and cuBLAS are faster."""
    outs, width, half = g.outs // g.weight_groups, 16 // g.dtype.itemsize, g.dtype.itemsize == 2
    # With TF32, cuBLAS is several times faster than float64 tensor cores.
    exact = g.dtype == torch.float32 and not tf32_allowed()
    if not ((half and gpu.arch >= 80) or (exact and gpu.arch == 90)):
        return None
    if g.channels // g.weight_groups % (4 * width) or g.group % width or outs % 16 or g.outs >= 2**20:
        return None

    work = g.images * g.area * g.weight_groups / gpu.multiprocessors  # pixels for each SM
    if outs <= 64:
        tile = max(32, ceil_pow2(outs))
        if work >= 96:
            return Tiling(128, 32, tile, tile // 2, depth=2, resident=4 if half else 2)
        return Tiling(256, 16, tile, 16, 1, 2) if work > 12 else Tiling(256, 8, tile, tile // 2, 1, 2)
    # More outputs make the product the larger part, and cuBLAS does that better. But it cannot make up for
    # columns that are written 16 bytes at a time, or for float32 arithmetic.
    tiles = -(-outs // 128)
    if work * tiles >= 48 and (g.group == width if half else outs in (128, 256)):
        return Tiling(256 if half else 128, 32, 128, 32, depth=2, resident=2)
    return None


def multiply(g: Geometry, layer: Layer, out: Tensor, tiling: Tiling) -> None:
    width, channels, outs = 16 // g.dtype.itemsize, g.channels // g.weight_groups, g.outs // g.weight_groups
    slab = math.gcd(8 * width, channels)
    run = math.gcd(g.group, slab)
    (x, x_copy), packed = stage_x(g, layer)
    # A row of 16 is (word, lane), and a slab's channel is (step, lane, product, word, place in the word).
    operands = layer.weight.view(g.outs // 16, 2, 8, -1, slab // (4 * width), 4, 2, 2, width // 4, *g.kernel)
    operands = operands.permute(0, 3, 9, 10, 4, 6, 2, 5, 7, 1, 8)
    weights = x.new_empty(operands.shape)
    copy_all(x_copy, (weights, operands))

    channels_last = is_channels_last(out)
    strides = (1, g.outs) if channels_last else (g.area, 1)
    product = struct.pack("4Iq", outs, channels * g.taps, *strides, g.outs * g.area)
    defines = g.defines | {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"SLAB": slab, "RUN": run, "WIDTH": width, "LANES": run // width}
    defines |= {"CHANNELS_LAST": channels_last, "BIASED": layer.bias is not None}
    grid = (-(-g.images * g.area // tiling.pixels), g.weight_groups * -(-outs // tiling.outs))
    bias = None if layer.bias is None else layer.bias.contiguous()
    tensors = x, layer.offset, layer.mask, weights, bias, out
    _KERNEL(*tensors, packed, product, grid=grid, block=tiling.threads, defines=defines)
