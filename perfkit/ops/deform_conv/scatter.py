"""Launch the kernels with which v2, v3 and v4 scatter the columns' gradients."""

import functools
import math
import struct
from pathlib import Path
from typing import Any

from perfkit.kernel import Kernel, Target, target
from perfkit.ops._broadcast.dims import cdiv, ceil_pow2
from perfkit.ops.deform_conv.backward import Scatter
from perfkit.ops.deform_conv.columns import gather
from perfkit.ops.deform_conv.geometry import Geometry

_THREADS = 256
_BINS_BYTES = 4 * 1025 + 128  # the rest of the kernel's Sorted, with room for its padding
_HERE = Path(__file__).parent
_ATOMICS = Kernel(_HERE / "v2_channels_last.cu", "scatter_atomics")
_POINTS = Kernel(_HERE / "v2_channels_last.cu", "point_grads")
_FUSED = Kernel(_HERE / "v3_fused_backward.cu", "fused_atomics")
_SORTED = Kernel(_HERE / "v4_sorted_scatter.cu", "sorted_scatter")


def in_three_kernels(job: Scatter) -> None:
    if job.grad_x is not None:
        _by_sample(_ATOMICS, job)
    if _wants(job)["WANTS_POINTS"]:
        _by_sample(_POINTS, job)
    if job.wants_columns:
        gather(job.g, job.layer, job.x, job.packed, job.columns)


def fused(job: Scatter) -> None:
    _by_sample(_FUSED, job)


def by_cell(job: Scatter) -> None:
    tiles, launch, defines = _plan(job.g, target(job.x.device))
    _SORTED(*_arguments(job), tiles, **launch, defines=defines | _wants(job))


def _by_sample(kernel: Kernel, job: Scatter) -> None:
    g, width = job.g, _width(job.g)
    lanes = min(32, ceil_pow2(g.group / width))
    blocks = cdiv(g.images * g.area * lanes, _THREADS) * g.offset_groups * g.taps
    defines = g.defines | _wants(job) | {"RUN": g.run, "WIDTH": width, "LANES": lanes}
    kernel(*_arguments(job), grid=blocks, block=_THREADS, defines=defines)


@functools.lru_cache(maxsize=1024)
def _plan(g: Geometry, gpu: Target) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    """Return v4_sorted_scatter.cu's Tiles, its launch and its macros."""
    width, itemsize = _width(g), g.accumulator.itemsize
    vectors = g.group // width
    pieces = 2 if vectors >= 4 else 1
    lanes = min(32 if vectors >= 128 else 16, ceil_pow2(vectors / pieces))

    # A larger tile saves more atomics, as long as there are enough tiles, and its samples fit in shared memory.
    taps = cdiv(g.taps, cdiv(g.taps, 32))
    fit = 1 << (4608 // (taps * itemsize)).bit_length() - 1
    most = min(fit, 64 if g.group >= 64 else _THREADS)  # long walks end unevenly, and leave threads idle
    pixels = min(most, max(16, ceil_pow2(g.images * g.area * g.offset_groups / (3 * gpu.multiprocessors))))
    tile = _tile(g, pixels)
    counts = [cdiv(size, side) for size, side in zip(g.out_size, tile, strict=True)]

    defines = {"RUN": g.run, "WIDTH": width, "LANES": lanes, "PIECES": pieces, "THREADS": _THREADS}
    defines |= {"PIXELS": pixels, "TILE_TAPS": taps, "BATCH": 2 if pieces * g.dtype.itemsize >= 8 else 4}
    launch = {
        "grid": (g.images * math.prod(counts) * g.offset_groups, cdiv(g.taps, taps)),
        "block": _THREADS,
        "shared_bytes": pixels * taps * (12 + 8 * itemsize) + _BINS_BYTES,
    }
    return struct.pack("4i", *tile, *counts), launch, g.defines | defines


def _tile(g: Geometry, pixels: int) -> tuple[int, int]:
    """Return the height and width, within `pixels`, whose tiles with the cells around them cover the least."""
    rows, columns = g.out_size
    # The kernel indexes a tile's columns with 32 bits.
    tallest = max(1, 2**31 // (columns * g.channels // g.run * g.taps))

    def cover(tile: tuple[int, int]) -> int:
        down, across = cdiv(rows, tile[0]), cdiv(columns, tile[1])
        return (rows + 4 * down) * (columns + 5 * across)

    widths = range(1, min(pixels, columns, max(4, 22 // g.stride[1])) + 1)
    height, width = min(((min(pixels // width, rows, tallest), width) for width in widths), key=cover)
    return cdiv(rows, cdiv(rows, height)), width


def _width(g: Geometry) -> int:
    """Return the number of channels that one atomic adds."""
    return math.gcd(g.run, 16 // g.accumulator.itemsize)


def _wants(job: Scatter) -> dict[str, bool]:
    points = job.grad_offset is not None or job.grad_mask is not None
    return {"WANTS_INPUT": job.grad_x is not None, "WANTS_POINTS": points, "WANTS_COLUMNS": job.wants_columns}


def _arguments(job: Scatter) -> tuple[Any, ...]:
    grads = job.grad_x, job.grad_offset, job.grad_mask
    return job.x, job.layer.offset, job.layer.mask, job.columns, *grads, job.packed
