"""Decide whether to use v5_warpgroups.cu, and launch it."""

import math
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.dims import cdiv
from perfkit.ops.deform_conv.columns import dense, padded_weight, stage_x
from perfkit.ops.deform_conv.geometry import Geometry, Layer
from perfkit.ops.deform_conv.layout import copy_all
from perfkit.ops.deform_conv.padding import padded
from perfkit.ops.deform_conv.plan import Plan
from perfkit.ops.deform_conv.tensor_cores import fused_arguments

_KERNEL = Kernel(Path(__file__).with_name("v5_warpgroups.cu"), "sample_into_wgmma")
_STEP = 32  # terms of the sum
_PRODUCT = 64  # the pixels and the outputs of one wgmma


class Tiling(NamedTuple):
    """The kernel's macros of the same names."""

    threads: int
    ring: int
    resident: int  # blocks that must fit on an SM


def choose(real: Geometry, gpu: Target) -> Tiling | None:
    """Return a tiling, or None where the kernel cannot run or where another way is faster."""
    g = padded(real, outs_multiple=_PRODUCT)
    if gpu.arch != 90 or g.dtype.itemsize != 2 or g.run % _STEP or g.group_outs % _PRODUCT or g.outs >= 2**20:
        return None
    # A warpgroup takes its stages one after another, so with few of them an SM mostly waits.
    warpgroups = g.images * g.area * g.weight_groups / _PRODUCT / gpu.multiprocessors
    if warpgroups < 1.5 or g.group_outs > 256:
        return None
    if g.group_outs == _PRODUCT and warpgroups > 2:
        return Tiling(128, ring=3, resident=3)
    return Tiling(256, ring=4 if g.group_outs <= 128 else 3, resident=1)


def multiply(plan: Plan, real: Geometry, layer: Layer, out: Tensor, tiling: Tiling) -> None:
    g = padded(real, outs_multiple=_PRODUCT)
    (x, x_copy), packed = stage_x(plan, real, g, layer)
    slab = math.gcd(2 * _STEP, g.run) if g == real else g.run
    # A step's term is (lane, word, place in the word), and a ring's stage is [step, word, out, lane, place].
    by_step = padded_weight(plan, real, g, layer.weight, slab).unflatten(-1, (-1, 4, 4, 2))
    operands = by_step.unflatten(0, (g.weight_groups, -1)).transpose(-3, -2).movedim(1, -3)
    weights, weight_copy = dense(plan, operands, g.dtype)
    copy_all(plan, x_copy, weight_copy)

    steps = 1 if slab % (2 * _STEP) else 2
    defines = {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"SLAB": slab, "RUN": g.run, "WIDTH": 8, "LANES": 4, "STEPS": steps, "OUTS": g.group_outs}
    defines |= {"BIASED": layer.bias is not None, "PADDED": g.outs != real.outs}
    plan.launch(
        _KERNEL,
        *fused_arguments(plan, g, layer, x, weights, out, packed),
        grid=(cdiv(g.images * g.area, tiling.threads // 2), g.weight_groups),
        block=tiling.threads,
        shared_bytes=tiling.ring * (steps * _STEP * g.group_outs * g.dtype.itemsize + 16),
        defines=g.defines | defines,
    )
