"""Plan one launch from shapes and strides: the macros that operand.cuh lists, its Layout, the grid and the block."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.dims import Dim, broadcast_strides, dense_strides, magic, merge
from perfkit.ops._broadcast.rule import Problem, Rule


class Input(NamedTuple):
    """All that a launch depends on in an input tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int  # bytes past a multiple of 16


@dataclass(frozen=True)
class Launch:
    layout: bytes
    defines: dict[str, Any]
    grid: tuple[int, int]  # the second is the number of partial sums that each output is left in
    block: int
    kernel: Kernel | None = None  # in place of the formula's own


def plan_launch(
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: Sequence[Input | None],
    output_roles: Sequence[str],
    summed: tuple[int, ...],
    target: Target,
    rule: Rule,
) -> Launch:
    """Return a launch that loops over `shape` in `order`, and sums its SUM outputs over the dimensions `summed`."""
    present = [x for x in inputs if x]
    strides = [
        dense_strides(shape, order),
        *(broadcast_strides(x.shape, x.strides, len(shape)) for x in present),
    ]
    dims = merge(shape, order, strides, summed)
    problem = Problem(
        kept=math.prod(dim.size for dim in dims if not dim.summed),
        terms=math.prod(dim.size for dim in dims if dim.summed),
        row=dims[0].size,
        columns=bool(summed) and not dims[0].summed,
        itemsize=present[0].dtype.itemsize,
        loads=sum(any(dim.strides[track] for dim in dims if dim.summed) for track in range(1, len(strides))),
        stores=output_roles.count("STORE"),
        target=target,
    )
    tiling = rule(problem)
    width = tiling.width

    roles = [_role(dims, track, x, width) for track, x in enumerate(present, 1)]
    # A track is a position in each Dim's strides. Dense operands need none, since they share the loop's.
    tracks = [0] + [track for track, role in enumerate(roles, 1) if role != "DENSE"]
    remaining = iter(roles)
    all_roles = [next(remaining) if x else "UNUSED" for x in inputs] + list(output_roles)
    max_offset = max(sum((dim.size - 1) * dim.strides[track] for dim in dims) for track in tracks)
    small = max_offset < 2**31 - 1
    layout, steps = _layout(dims, tracks, width, small)
    defines = {
        "ROLES": ", ".join(all_roles),
        "RANK": len(dims),
        "SUMMED": sum(dim.summed for dim in dims),
        "INDEX": torch.uint32 if small else torch.uint64,
        "ACC": torch.float64 if problem.itemsize == 8 else torch.float32,
        "WIDTH": width,
        "UNROLL": tiling.unroll,
        "COLUMNS": problem.columns,
        "RAGGED": problem.row % width != 0,
        "STRIDES": ", ".join(str(min(step, 2)) for step in steps),
        "CLUSTER": tiling.cluster,
        "SPLIT": tiling.splits > 1,
        "KEEPERS": tiling.outputs_per_block,
        "LANES": tiling.lanes,
    }
    return Launch(
        layout=layout,
        defines=defines,
        grid=(tiling.blocks(problem) // tiling.splits, tiling.splits),
        block=tiling.outputs_per_block * tiling.lanes,
    )


def _layout(dims: Sequence[Dim], tracks: Sequence[int], width: int, small: bool) -> tuple[bytes, list[int]]:
    """Return operand.cuh's Layout, in 32-bit numbers if it is `small`, and the strides in it."""
    row = dims[0].size
    if dims[0].summed:
        dims = [dims[0]._replace(size=row // width * width), *dims[1:]]
    summed, kept = ([dim for dim in dims if dim.summed == wanted] for wanted in (True, False))
    strides = [dim.strides[track] for dim in summed + kept for track in tracks]
    sizes = [n for dim in summed + kept for n in (dim.size, *(magic(dim.size) if small else (0, 0)))]
    fields = [math.prod(dim.size for dim in kept)]
    fields += [math.prod(dim.size for dim in summed), *strides, row, *sizes] if summed else sizes + strides
    return struct.pack(f"{len(fields)}{'I' if small else 'Q'}", *fields), strides


def _role(dims: Sequence[Dim], track: int, operand: Input, width: int) -> str:
    aligned = operand.misalignment % (width * operand.dtype.itemsize) == 0
    inner, *outer = (dim.strides[track] for dim in dims)
    if inner == 0:
        return "REPEAT"
    if aligned and all(dim.strides[track] == dim.strides[0] for dim in dims):
        return "DENSE"
    if aligned and inner == 1 and all(step % width == 0 for step in (dims[0].size, *outer)):
        return "WIDE"
    return "GATHER"
