"""The ways to expand a tensor and to sum its gradient, from which lerp and expand_as build their versions."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast.dims import broadcast_strides, cdiv, memory_order, merge, summed_axes
from perfkit.ops._broadcast.run import COPY, Output, Task, compute

Shape = tuple[int, ...]
THREADS = 256
_MAX_RANK = 8  # of strided.cuh
_FOLDER = Path(__file__).parents[1] / "expand_as"  # these kernels are also that op's first two versions
_EXPAND = Kernel(_FOLDER / "v0_original.cu", "expand_by_division")
_THREAD_PER_OUTPUT = Kernel(_FOLDER / "v0_original.cu", "sum_thread_per_output")
_BLOCK_PER_OUTPUT = Kernel(_FOLDER / "v1_block_per_output.cu", "sum_block_per_output")


def blocks(threads: int) -> int:
    return cdiv(threads, THREADS)


def strided(x: Tensor, shape: Shape, axes: Sequence[int] | None = None, merged: bool = True) -> bytes:
    """Return strided.cuh's struct for `x` read as `shape`, over all of its dimensions or only `axes`."""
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


def expand_by_division(x: Tensor, shape: Shape, merged: bool = False) -> Tensor:
    out = x.new_empty(shape)
    _EXPAND(x, out, strided(x, shape, merged=merged), grid=blocks(out.numel()), block=THREADS)
    return out


def expand_vectorized(x: Tensor, shape: Shape) -> Tensor:
    (out,) = compute(_expansion, (x,), shape)
    assert out is not None
    return out


def _expansion(inputs: Sequence[Tensor], shape: Shape) -> Task:
    return Task(COPY, shape, tuple(range(len(shape))), (Output(shape, inputs[0].dtype),))


def sum_thread_per_output(grad: Tensor, shape: Shape) -> Tensor:
    return launch_sum(_THREAD_PER_OUTPUT, grad, shape)


def sum_block_per_output(grad: Tensor, shape: Shape) -> Tensor:
    return launch_sum(_BLOCK_PER_OUTPUT, grad, shape)


def sum_split(grad: Tensor, shape: Shape) -> Tensor:
    (out,) = compute(_summation, (grad,), shape)
    assert out is not None
    return out


def _summation(inputs: Sequence[Tensor], shape: Shape) -> Task:
    (grad,) = inputs
    return Task(COPY, grad.shape, memory_order(grad.shape, inputs), (Output(shape, grad.dtype),))


def block_size(terms: int) -> int:
    """Return a power of two that gives each thread about 16 of a sum's terms."""
    return min(1024, max(32, 1 << (terms // 16).bit_length()))


def launch_sum(kernel: Kernel, grad: Tensor, shape: Shape) -> Tensor:
    """Sum `grad` to `shape`, with a kernel that gives each output one thread or one block."""
    summed = summed_axes(grad.shape, shape)
    kept = [axis for axis in range(grad.dim()) if axis not in summed]
    out = grad.new_empty(shape)
    if kernel is _THREAD_PER_OUTPUT:
        grid, block = blocks(out.numel()), THREADS
    else:
        grid, block = out.numel(), block_size(math.prod(grad.shape[axis] for axis in summed))
    layouts = strided(grad, grad.shape, kept), strided(grad, grad.shape, summed)
    kernel(grad, out, *layouts, grid=grid, block=block)
    return out
