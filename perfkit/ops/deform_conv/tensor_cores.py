"""When and how to launch v5_tensor_cores.cu."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.rule import power
from perfkit.ops.deform_conv.columns import TUNE, is_channels_last, stage_x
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
    resident: int  # blocks that are to fit on a multiprocessor
    strip: int = 16


def choose(g: Geometry, gpu: Target) -> Tiling | None:
    """None where the kernel cannot run, or where columns and cuBLAS are faster."""
    if "tiling" in TUNE:
        return TUNE["tiling"]
    outs, width = g.outs // g.weight_groups, 16 // g.dtype.itemsize
    if g.channels // g.weight_groups % (4 * width) or g.group % width or outs % 16 or g.outs >= 2**20:
        return None
    if g.dtype == torch.float32:
        # With TF32, cuBLAS is several times faster than float64 tensor cores.
        if gpu.arch != 90 or torch.backends.cuda.matmul.fp32_precision == "tf32":
            return None
    # Many outputs make the product the larger part, which cuBLAS does better, unless samples are only one vector.
    elif g.dtype == torch.float64 or gpu.arch < 80 or (outs > 64 and g.group > width):
        return None

    tile = min(128, max(32, power(outs)))
    work = g.images * g.area * g.weight_groups * -(-outs // tile) / gpu.multiprocessors  # pixels, for each
    threads = 128 if work >= 96 and tile <= 64 else 256
    pixels = min(32, max(8, power(work / 1.5)))
    resident = 512 // threads if work >= 48 and g.dtype.itemsize == 2 else 1
    return Tiling(threads, pixels, tile, min(32, tile // 2), depth=2, resident=resident)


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
    tensors = (
        x,
        layer.offset,
        layer.mask,
        weights,
        None if layer.bias is None else layer.bias.contiguous(),
        out,
    )
    _KERNEL(*tensors, packed, product, grid=grid, block=tiling.threads, defines=defines)
