"""Plan launches of odd_rows.cu, which copies and sums rows whose length defeats the general kernels' vector loads."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from perfkit.kernel import Kernel, Target
from perfkit.ops._broadcast.dims import Dim, broadcast_strides, cdiv, ceil_pow2, dense_strides, magic, merge
from perfkit.ops._broadcast.plan import Input, Launch

_EXPAND = Kernel(Path(__file__).with_name("odd_rows.cu"), "expand_odd_rows")
_SUM = Kernel(Path(__file__).with_name("odd_rows.cu"), "sum_odd_rows")
_SECTOR = 2  # vectors in a memory sector of 32 bytes
# Both kernels are in one file, so each is built with the other's macros too.
_DEFAULTS = {"INDEX": torch.uint32} | dict.fromkeys(("ALIGN", "SUMMED", "CLUSTER", "LANES", "TILE"), 1)


def plan_odd_rows(
    shape: tuple[int, ...], order: tuple[int, ...], x: Input, summed: tuple[int, ...], target: Target
) -> Launch | None:
    """Return a launch for `out = x`, or None unless the tensor is large and its rows are odd and repeated."""
    strides = [dense_strides(shape, order), broadcast_strides(x.shape, x.strides, len(shape))]
    dims = merge(shape, order, strides, summed)
    width, row = 16 // x.dtype.itemsize, dims[0]
    period = width // math.gcd(row.size, width)
    max_offset = sum((dim.size - 1) * dim.strides[1] for dim in dims)
    large = 8000 * target.multiprocessors <= math.prod(shape) < 2**29 and max_offset < 2**31
    if not large or width < 4 or period == 1 or len(dims) == 1 or dims[1].size < 2 * period:
        return None
    if not summed:
        repeated = row.strides[1] != 0 and dims[1].strides[1] == 0
        return _expand(dims, width, period) if repeated else None
    # The general kernel does as well where it can load two elements at once, or where rows are tiny.
    dense = x.misalignment == 0 and all(dim.strides[0] == dim.strides[1] for dim in dims)
    worth_it = period == width and row.size >= 2 * width
    return _sum(dims, width, target) if dense and worth_it and dims[1].summed and not row.summed else None


def _expand(dims: Sequence[Dim], width: int, period: int) -> Launch:
    row, repeats, *outer = dims
    length, slabs, block = row.size * repeats.size, math.prod(dim.size for dim in outer), 256
    span = cdiv(length + _SECTOR * width - 1, _SECTOR * width) * _SECTOR  # vectors that may touch a slab
    cycle = math.lcm(row.size * period // width, _SECTOR)
    cycle = min(span, cycle * cdiv(32, cycle))  # so that a warp's stores are coalesced
    cycles = cdiv(span, cycle)
    chunks = cdiv(cycles, 4)
    threads = slabs * chunks * cycle

    fields = [threads, slabs, length, row.strides[1], *_sizes(row.size, cycle, chunks)]
    fields += _dims([(dim.size, dim.strides[1]) for dim in outer])
    defines = {"WIDTH": width, "PERIOD": period, "ALIGN": _SECTOR * width, "THREADS": block}
    defines |= {"OUTER": len(outer) or 1, "UNROLL": cdiv(cycles, chunks)}
    return Launch(_packed(fields), _DEFAULTS | defines, (cdiv(threads, block), 1), block, _EXPAND)


def _sum(dims: Sequence[Dim], width: int, target: Target) -> Launch:
    row, rows, *outer = dims
    sms, max_cluster = target.multiprocessors, 8 if target.arch >= 90 else 1
    kept, summed = (
        [(dim.size, dim.strides[0] // row.size) for dim in outer if dim.summed == wanted]
        for wanted in (False, True)
    )
    sums, periods = math.prod(size for size, _ in kept), cdiv(rows.size, width)
    terms = periods * math.prod(size for size, _ in summed)

    # Wide tiles waste less on the vectors at their ends, and narrow ones make more blocks.
    fewest, most = (cdiv(row.size, vectors * width) for vectors in (31, 11))
    tile = cdiv(row.size, max(fewest, min(most, sms // (8 * sums))))
    tiles, vectors = cdiv(row.size, tile), (tile + 2 * width - 2) // width
    out_vectors = sums * tiles * vectors

    threads_per_sum = ceil_pow2(min(terms * width / 4, sms * 768 / out_vectors))
    lanes, unroll = max(width, ceil_pow2(32 / vectors), min(threads_per_sum, ceil_pow2(256 / vectors))), 4
    if threads_per_sum > max_cluster * lanes and out_vectors * max_cluster * lanes < 512 * sms:
        lanes, unroll = 2 * lanes, 2
    cluster, splits = min(max_cluster, max(1, threads_per_sum // lanes)), 1
    if threads_per_sum > 2 * lanes * cluster:
        cluster, splits = 1, min(threads_per_sum // lanes, cdiv(sms * 1024, out_vectors * lanes))

    fields = [math.prod(dim.size for dim in dims), sums * row.size, row.size, rows.size, terms]
    fields += _sizes(tiles, periods) + _dims(kept) + _dims(summed)
    defines = {"WIDTH": width, "PERIOD": width, "TILE": tile, "THREADS": lanes * vectors, "LANES": lanes}
    defines |= {"OUTER": len(kept) or 1, "SUMMED": len(summed) or 1, "CLUSTER": cluster}
    defines["UNROLL"] = min(unroll, ceil_pow2(terms * width / (lanes * cluster * splits)))
    grid = (sums * tiles * cluster, splits)
    return Launch(_packed(fields), _DEFAULTS | defines | {"ACC": torch.float32}, grid, lanes * vectors, _SUM)


def _sizes(*sizes: int) -> list[int]:
    return [n for size in sizes for n in (size, *magic(size))]


def _dims(dims: Sequence[tuple[int, int]]) -> list[int]:
    return [n for size, stride in dims or [(1, 0)] for n in (*_sizes(size), stride)]


def _packed(fields: Sequence[int]) -> bytes:
    return struct.pack(f"{len(fields)}I", *fields)
