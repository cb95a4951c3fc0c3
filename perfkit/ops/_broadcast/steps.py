"""Launch the plain kernels that expand a tensor and sum its gradient, in every version but the last."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from perfkit.kernel import Kernel, target
from perfkit.ops._broadcast.dims import broadcast_strides, cdiv, merge, summed_axes

Shape = tuple[int, ...]
Step = Callable[[Tensor, Shape], Tensor]  # expands a tensor to a shape, or sums it to one
PerSum = Literal["thread", "block", "blocks"]  # what works on each sum
THREADS = 256
_MAX_RANK = 8  # of the kernels' struct Strided


def blocks(threads: int) -> int:
    return cdiv(threads, THREADS)


def strided(x: Tensor, shape: Shape, axes: Sequence[int] | None = None, merged: bool = True) -> bytes:
    """Return the kernels' struct Strided for `x` read as `shape`, over all of its dimensions or only `axes`."""
    axes = range(len(shape)) if axes is None else axes
    strides = broadcast_strides(x.shape, x.stride(), len(shape))
    if merged:
        dims = [(dim.size, dim.strides[0]) for dim in merge(shape, axes, [strides])]
    else:
        dims = [(shape[axis], strides[axis]) for axis in reversed(axes)]
    if len(dims) > _MAX_RANK:
        raise ValueError(
            f"Early versions take up to {_MAX_RANK} dimensions, not {len(dims)}. The last has no limit."
        )
    sizes, steps = zip(*dims, *[(1, 0)] * (_MAX_RANK - len(dims)), strict=True)
    return struct.pack(f"{2 + 2 * _MAX_RANK}q", len(dims), math.prod(sizes), *sizes, *steps)


def expand(kernel: Kernel, x: Tensor, shape: Shape, merged: bool = False, vectorized: bool = False) -> Tensor:
    """Write `x` out as `shape`, with a thread for each element, or for each 16 bytes if `vectorized`."""
    out = x.new_empty(shape)
    threads = cdiv(out.nbytes, 16) if vectorized else out.numel()
    kernel(x, out, strided(x, shape, merged=merged), grid=blocks(threads), block=THREADS)
    return out


def block_size(terms: int) -> int:
    """Return a power of two that gives each thread about 16 of a sum's terms."""
    return min(1024, max(32, 1 << (terms // 16).bit_length()))


def summation(kernel: Kernel, per_sum: PerSum) -> Step:
    """Return a function that sums a tensor to a shape, by launching `kernel` with that much for each sum."""
    return partial(_sum_to, kernel, per_sum)


def _sum_to(kernel: Kernel, per_sum: PerSum, grad: Tensor, shape: Shape) -> Tensor:
    summed = summed_axes(grad.shape, shape)
    kept = [axis for axis in range(grad.dim()) if axis not in summed]
    layouts = strided(grad, grad.shape, kept), strided(grad, grad.shape, summed)
    out = grad.new_empty(shape)
    outputs, terms = out.numel(), math.prod(grad.shape[axis] for axis in summed)
    splits = _splits(outputs, terms, grad.device) if per_sum == "blocks" else 1
    if per_sum == "thread":
        kernel(grad, out, *layouts, grid=blocks(outputs), block=THREADS)
    elif splits == 1:
        kernel(grad, out, *layouts, grid=outputs, block=block_size(terms))
    else:
        parts = grad.new_empty((outputs, splits), dtype=torch.promote_types(grad.dtype, torch.float32))
        kernel(grad, parts, *layouts, grid=(outputs, splits), block=block_size(terms))
        layouts = strided(parts, parts.shape, [0]), strided(parts, parts.shape, [1])
        kernel(parts, out, *layouts, grid=outputs, block=block_size(splits))
    return out


def _splits(outputs: int, terms: int, device: torch.device) -> int:
    """Return how many blocks share a sum: up to two for each SM in all, while a thread still has 8 terms."""
    room = 2 * target(device).multiprocessors // max(outputs, 1)
    return max(1, min(room, terms // (8 * block_size(terms))))
