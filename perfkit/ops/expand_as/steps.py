"""Each rung's way to expand a tensor and to sum one, on plain tensors. lerp's early rungs use them too."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast import COPY, Output, evaluate, memory_order
from perfkit.ops._broadcast.dims import merge, spread_strides, summed_axes

Shape = tuple[int, ...]
THREADS = 256
_MAX_RANK = 8  # of strided.cuh
_HERE = Path(__file__).parent
_EXPAND = Kernel(_HERE / "v0_original.cu", "expand_by_division")
_THREAD_PER_OUTPUT = Kernel(_HERE / "v0_original.cu", "sum_thread_per_output")
_BLOCK_PER_OUTPUT = Kernel(_HERE / "v1_block_per_output.cu", "sum_block_per_output")
_WARP_SHUFFLES = Kernel(_HERE / "v2_warp_shuffles.cu", "sum_warp_shuffles")


def blocks(threads: int) -> int:
    return -(-threads // THREADS)


def strided(x: Tensor, shape: Shape, axes: Sequence[int] | None = None, merged: bool = True) -> bytes:
    """strided.cuh's struct for `x` read as `shape`, over all of its dimensions or only `axes`."""
    axes = range(len(shape)) if axes is None else axes
    strides = spread_strides(x.shape, x.stride(), len(shape))
    if merged:
        dims = [(dim.size, dim.strides[0]) for dim in merge(shape, axes, [strides])]
    else:
        dims = [(shape[axis], strides[axis]) for axis in reversed(axes)]
    if len(dims) > _MAX_RANK:
        raise ValueError(
            f"The early rungs take up to {_MAX_RANK} dimensions, not {len(dims)}. The last has no limit."
        )
    sizes, steps = zip(*dims, *[(1, 0)] * (_MAX_RANK - len(dims)), strict=True)
    return struct.pack(f"{2 + 2 * _MAX_RANK}q", len(dims), math.prod(sizes), *sizes, *steps)


def expand_by_division(x: Tensor, shape: Shape, merged: bool = False) -> Tensor:
    out = x.new_empty(shape)
    _EXPAND(x, out, strided(x, shape, merged=merged), grid=blocks(out.numel()), block=THREADS)
    return out


def expand_merged(x: Tensor, shape: Shape) -> Tensor:
    return expand_by_division(x, shape, merged=True)


def expand_wide(x: Tensor, shape: Shape) -> Tensor:
    (out,) = evaluate(COPY, shape, tuple(range(len(shape))), (x,), (Output(shape, x.dtype),))
    assert out is not None
    return out


def sum_thread_per_output(grad: Tensor, shape: Shape) -> Tensor:
    return _sum(_THREAD_PER_OUTPUT, grad, shape)


def sum_block_per_output(grad: Tensor, shape: Shape) -> Tensor:
    return _sum(_BLOCK_PER_OUTPUT, grad, shape)


def sum_warp_shuffles(grad: Tensor, shape: Shape) -> Tensor:
    return _sum(_WARP_SHUFFLES, grad, shape)


def sum_split(grad: Tensor, shape: Shape) -> Tensor:
    order = memory_order(grad.shape, (grad,))
    (out,) = evaluate(COPY, grad.shape, order, (grad,), (Output(shape, grad.dtype),))
    assert out is not None
    return out


def block_size(terms: int) -> int:
    """A power of two that gives each thread about 16 of a sum's terms."""
    return min(1024, max(32, 1 << (terms // 16).bit_length()))


def _sum(kernel: Kernel, grad: Tensor, shape: Shape) -> Tensor:
    summed = summed_axes(grad.shape, shape)
    kept = [axis for axis in range(grad.dim()) if axis not in summed]
    out = grad.new_empty(shape)
    if kernel is _THREAD_PER_OUTPUT:
        grid, block = blocks(out.numel()), THREADS
    else:
        grid, block = out.numel(), block_size(math.prod(grad.shape[axis] for axis in summed))
    kernel(
        grad, out, strided(grad, grad.shape, kept), strided(grad, grad.shape, summed), grid=grid, block=block
    )
    return out
