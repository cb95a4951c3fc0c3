"""From shapes and strides to one launch: the macros that operand.cuh lists, its Layout, the grid and block."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from perfkit.kernel import Target
from perfkit.ops._broadcast.dims import Dim, dense_strides, merge, spread_strides
from perfkit.ops._broadcast.rule import Problem, Rule

_VECTOR_BYTES = 16
# In a shorter row, the loose elements at its ends would be more work than its vectors save.
_RAGGED_MIN_VECTORS = 8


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


def plan_launch(
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: Sequence[Input | None],
    output_roles: Sequence[str],
    summed: tuple[int, ...],
    target: Target,
    rule: Rule,
) -> Launch:
    """A launch that loops over `shape` in `order`, and sums its SUM outputs over the dimensions `summed`."""
    present = [each for each in inputs if each]
    strides = [
        dense_strides(shape, order),
        *(spread_strides(x.shape, x.strides, len(shape)) for x in present),
    ]
    dims = merge(shape, order, strides, summed)
    row, columns = dims[0].size, bool(summed) and not dims[0].summed
    width = _width(dims, present[0].dtype.itemsize)
    ragged = row % width != 0

    roles = [_role(dims, track, each, width) for track, each in enumerate(present, 1)]
    tracks = [0] + [track for track, role in enumerate(roles, 1) if role != "DENSE"]
    unread = iter(roles)
    all_roles = [next(unread) if each else "UNUSED" for each in inputs] + list(output_roles)

    if ragged and summed:
        dims[0] = dims[0]._replace(size=row // width * width)
    dims.sort(key=lambda dim: not dim.summed)
    kept = math.prod(dim.size for dim in dims if not dim.summed)
    terms = math.prod(dim.size for dim in dims if dim.summed)
    double = present[0].dtype == torch.float64
    problem = Problem(
        kept=kept if summed and not columns else kept // width,
        terms=terms // width if summed and not columns else terms,
        columns=columns,
        width=width,
        itemsize=present[0].dtype.itemsize,
        roles=tuple(all_roles),
        target=target,
    )
    tiling = rule(problem)

    reach = max(sum((dim.size - 1) * dim.strides[track] for dim in dims) for track in tracks)
    small = max(reach + width, math.prod(shape)) < 2**31
    fields = [kept, terms, row]
    for dim in dims:
        fields += [
            dim.size,
            *(_magic(dim.size) if small else (0, 0)),
            *(dim.strides[track] for track in tracks),
        ]
    defines = {
        "ROLES": ", ".join(all_roles),
        "RANK": len(dims),
        "SUMMED": sum(dim.summed for dim in dims),
        "INDEX": torch.uint32 if small else torch.uint64,
        "ACC": torch.float64 if double else torch.float32,
        "WIDTH": width,
        "UNROLL": tiling.unroll,
        "COLUMNS": columns,
        "RAGGED": ragged,
        "CLUSTER": tiling.cluster,
        "KEEPERS": tiling.keepers,
        "LANES": tiling.lanes,
    }
    per_block = tiling.keepers * (1 if summed else tiling.unroll)
    return Launch(
        layout=struct.pack(f"{len(fields)}{'I' if small else 'Q'}", *fields),
        defines=defines,
        grid=(-(-problem.kept // per_block) * tiling.cluster, tiling.splits),
        block=tiling.keepers * tiling.lanes,
    )


def _width(dims: Sequence[Dim], itemsize: int) -> int:
    """How many elements one access takes: 16 bytes, where the rows allow it."""
    width, row = _VECTOR_BYTES // itemsize, dims[0].size
    if not any(dim.summed for dim in dims):
        # A vector may run over into the next row, but not into a third.
        return min(width, 2 ** int(math.log2(row + (len(dims) > 1))))
    if dims[0].summed and row >= _RAGGED_MIN_VECTORS * width:
        return width
    return math.gcd(row, width)


def _role(dims: Sequence[Dim], track: int, operand: Input, width: int) -> str:
    aligned = operand.misalignment % (width * operand.dtype.itemsize) == 0
    inner, *outer = (dim.strides[track] for dim in dims)
    if inner == 0:
        return "REPEAT"
    if aligned and all(dim.strides[track] == dim.strides[0] for dim in dims):
        return "DENSE"
    if aligned and inner == 1 and all(each % width == 0 for each in (dims[0].size, *outer)):
        return "WIDE"
    return "GATHER"


def _magic(divisor: int) -> tuple[int, int]:
    """The multiplier and shift for Dim::divide (Granlund and Montgomery, 1994)."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift
