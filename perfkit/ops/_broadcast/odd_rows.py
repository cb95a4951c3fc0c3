"""When and how to launch odd_rows.cu, which copies and sums rows that the general kernels cannot load wide."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.dims import Dim, dense_strides, magic, merge, spread_strides
from perfkit.ops._broadcast.plan import Input, Launch
from perfkit.ops._broadcast.rule import power

_EXPAND = Kernel(Path(__file__).with_name("odd_rows.cu"), "expand_odd_rows")
_SUM = Kernel(Path(__file__).with_name("odd_rows.cu"), "sum_odd_rows")
TUNE: dict[str, Any] = {}


def plan_odd_rows(
    shape: tuple[int, ...], order: tuple[int, ...], x: Input, summed: tuple[int, ...], target: Target
) -> Launch | None:
    """A launch for `out = x`, if the tensor is large and its innermost rows are odd and repeated."""
    dims = merge(
        shape, order, [dense_strides(shape, order), spread_strides(x.shape, x.strides, len(shape))], summed
    )
    width, elements = 16 // x.dtype.itemsize, math.prod(shape)
    period = width // math.gcd(dims[0].size, width)
    reach = sum((dim.size - 1) * dim.strides[1] for dim in dims)
    large = 8000 * target.multiprocessors <= elements < 2**29 and reach < 2**31
    if TUNE.get("off") or not large or period == 1 or len(dims) == 1 or dims[1].size < 2 * period:
        return None
    defines = {"INDEX": torch.uint32, "WIDTH": width, "PERIOD": period}
    if summed:
        dense = x.misalignment == 0 and all(dim.strides[0] == dim.strides[1] for dim in dims)
        return _sum(dims, defines, target) if dense and dims[1].summed and not dims[0].summed else None
    return _expand(dims, defines) if dims[0].strides[1] and not dims[1].strides[1] else None


def _expand(dims: Sequence[Dim], defines: dict[str, Any]) -> Launch:
    row, repeats, *outer = dims
    width, length = defines["WIDTH"], row.size * repeats.size
    aligned = TUNE.get("align", 2)  # vectors
    reach = -(-(length + aligned * width - 1) // (aligned * width)) * aligned  # vectors that may touch a slab
    cycle = math.lcm(row.size * defines["PERIOD"] // width, aligned)
    cycle = min(
        reach, cycle * -(-TUNE.get("span", 32) // cycle)
    )  # so that neighbouring threads store side by side
    periods = -(-reach // cycle)
    chunks, slabs = -(-periods // TUNE.get("stores", 4)), math.prod(dim.size for dim in outer)
    threads = slabs * chunks * cycle
    fields = [threads, slabs, length, row.strides[1], *_sizes(row.size, cycle, chunks)]
    fields += _dims([(dim.size, dim.strides[1]) for dim in outer])
    block = TUNE.get("block", 256)
    defines |= {
        "OUTER": len(outer) or 1,
        "UNROLL": -(-periods // chunks),
        "THREADS": block,
        "ALIGN": aligned * width,
    }
    defines |= {"SUMMED": 1, "CLUSTER": 1, "LANES": 1, "TILE": 1}
    return Launch(struct.pack(f"{len(fields)}I", *fields), defines, (-(-threads // block), 1), block, _EXPAND)


def _sum(dims: Sequence[Dim], defines: dict[str, Any], target: Target) -> Launch:
    row, rows, *outer = dims
    width, period, multiprocessors = defines["WIDTH"], defines["PERIOD"], target.multiprocessors
    kept, summed = (
        [(d.size, d.strides[0] // row.size) for d in outer if d.summed == s] for s in (False, True)
    )
    sums, periods = math.prod(size for size, _ in kept), -(-rows.size // period)
    terms = periods * math.prod(size for size, _ in summed)
    most_in_cluster = 8 if target.arch >= 90 else 1

    # Wide tiles waste less on the vectors at their ends, and narrow ones make more blocks.
    narrowest = -(-row.size // (TUNE.get("narrowest", 11) * width))
    tiles = max(
        -(-row.size // (TUNE.get("widest", 31) * width)), min(narrowest, multiprocessors // (8 * sums))
    )
    tile = -(-row.size // tiles)
    tiles, vectors = -(-row.size // tile), (tile + 2 * width - 2) // width

    sharers = power(
        min(terms * period / 4, multiprocessors * TUNE.get("threads", 768) / (sums * tiles * vectors))
    )
    lanes = max(period, power(32 / vectors), min(sharers, power(TUNE.get("block", 512) / 2 / vectors), 128))
    if sharers > most_in_cluster * lanes and 2 * lanes * vectors <= 1024 and lanes < 128:
        lanes *= 2
    cluster, splits = min(most_in_cluster, max(1, sharers // lanes)), 1
    if sharers > TUNE.get("patience", 2) * lanes * cluster:
        cluster, splits = (
            1,
            min(sharers // lanes, -(-multiprocessors * 1024 // (sums * tiles * vectors * lanes))),
        )

    fields = [math.prod(dim.size for dim in dims), sums * row.size, row.size, rows.size, terms]
    fields += _sizes(tiles, periods) + _dims(kept) + _dims(summed)
    unroll = min(TUNE.get("unroll", 4), power(terms * period / (lanes * cluster * splits)))
    defines |= {"OUTER": len(kept) or 1, "SUMMED": len(summed) or 1, "UNROLL": unroll, "TILE": tile}
    defines |= {"THREADS": lanes * vectors, "LANES": lanes, "CLUSTER": cluster, "ALIGN": 1}
    defines["ACC"] = torch.float64 if width == 2 else torch.float32
    layout = struct.pack(f"{len(fields)}I", *fields)
    return Launch(layout, defines, (sums * tiles * cluster, splits), lanes * vectors, _SUM)


def _sizes(*sizes: int) -> list[int]:
    return [n for size in sizes for n in (size, *magic(size))]


def _dims(dims: Sequence[tuple[int, int]]) -> list[int]:
    return [n for size, stride in dims or [(1, 0)] for n in (*_sizes(size), stride)]
