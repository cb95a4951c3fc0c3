"""When and how to launch v5_tensor_cores.cu."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast import sum_parts
from perfkit.ops._broadcast.rule import power
from perfkit.ops.deform_conv.columns import TUNE, is_channels_last, stage_x
from perfkit.ops.deform_conv.geometry import Geometry, Layer
from perfkit.ops.deform_conv.layout import copy_all

_KERNEL = Kernel(Path(__file__).with_name("v5_tensor_cores.cu"), "sample_and_multiply")


class Tiling(NamedTuple):
    """The kernel's macros of the same names, and the number of blocks that share each sum."""

    threads: int
    pixels: int
    outs: int
    warp_pixels: int
    warp_outs: int
    lanes: int
    depth: int
    resident: int
    splits: int = 1
    strip: int = 16
    packed: int = 0
    slab: int = 64


def choose(g: Geometry, gpu: Target) -> Tiling | None:
    """None where the kernel cannot run, or columns and cuBLAS are faster."""
    if "tiling" in TUNE:
        return TUNE["tiling"]
    return _choose(g, gpu)


@functools.lru_cache(maxsize=1024)
def _choose(g: Geometry, gpu: Target) -> Tiling | None:
    outs = g.outs // g.weight_groups
    if (
        g.dtype.itemsize != 2
        or gpu.arch < 80
        or g.channels // g.weight_groups % 32
        or g.group % 8
        or outs % 16
    ):
        return None
    run = math.gcd(g.group, _slab(g))
    tile = min(256, max(32, power(outs)))
    lanes, depth = run // 8, 2
    return Tiling(
        256, 64, tile, 64 if tile == 256 else 32, min(32, tile // 2), lanes, depth, 1 if tile == 256 else 2
    )


def multiply(g: Geometry, layer: Layer, out: Tensor, tiling: Tiling) -> None:
    slab, outs = math.gcd(tiling.slab, g.channels // g.weight_groups), g.outs // g.weight_groups
    run, terms = math.gcd(g.group, slab), g.channels // g.weight_groups * g.taps
    (x, x_copy), packed = stage_x(g, layer)
    # As mma.cuh's operands. A slab's channel is (32, lane, product, word, half), and a tile's row is (word, lane).
    operands = layer.weight.view(g.outs // 16, 2, 8, -1, slab // 32, 4, 2, 2, 2, *g.kernel)
    operands = operands.permute(0, 3, 9, 10, 4, 6, 2, 5, 7, 1, 8)
    weights = x.new_empty(operands.shape)
    copy_all(x_copy, (weights, operands))

    stage = run * tiling.threads * tiling.depth // (tiling.pixels * tiling.lanes)
    stages = -(-terms // (stage * tiling.splits))
    splits = -(-terms // (stage * stages))
    sums = out if splits == 1 else out.new_empty((splits, out.numel()), dtype=torch.float32)
    channels_last = is_channels_last(out)
    strides = (*((1, g.outs) if channels_last else (g.area, 1)), g.outs * g.area, out.numel())
    sums_bytes = tiling.threads // 32 * tiling.warp_pixels // tiling.pixels * 16 * (tiling.pixels + 4) * 4
    defines = {name.upper(): value for name, value in tiling._asdict().items() if name != "splits"}
    _KERNEL(
        *(x, layer.offset, layer.mask, weights, layer.bias, sums),
        *(packed, struct.pack("3i2I2q", outs, terms, stages, *strides)),
        grid=(-(-g.images * g.area // tiling.pixels), g.weight_groups * -(-outs // tiling.outs), splits),
        block=tiling.threads,
        shared_bytes=8 * tiling.pixels + max(4 * tiling.pixels * stage, sums_bytes),
        defines=g.defines
        | defines
        | {
            "SLAB": slab,
            "RUN": run,
            "WIDTH": 8,
            "CHANNELS_LAST": channels_last,
            "BIASED": layer.bias is not None,
        },
    )
    if splits > 1:
        sum_parts(sums, out)


def _slab(g: Geometry) -> int:
    return math.gcd(64, g.channels // g.weight_groups)
