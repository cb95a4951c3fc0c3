"""Shapes and strides: broadcast them, order them as memory does, and merge contiguous dimensions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand
    summed: bool


def broadcast_shape(**shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that the named shapes broadcast to. The error names the dimension where two disagree."""
    rank = max(map(len, shapes.values()))
    result = [1] * rank
    owners = [""] * rank
    for name, shape in shapes.items():
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis], owners[axis] = size, name
            elif size != 1 and size != result[axis]:
                raise RuntimeError(
                    f"{owners[axis]} {list(shapes[owners[axis]])} and {name} {list(shape)} do not broadcast: "
                    f"dimension {axis} is {result[axis]} in one and {size} in the other. They must match, or one be 1."
                )
    return tuple(result)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return a tensor's strides when it is read as `rank` dimensions. They are 0 wherever it is broadcast."""
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(own)) + own


def summed_axes(shape: Sequence[int], smaller: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions of `shape` along which `smaller` is broadcast."""
    padded = (1,) * (len(shape) - len(smaller)) + tuple(smaller)
    return tuple(axis for axis, size in enumerate(shape) if padded[axis] != size)


def memory_order(shape: Sequence[int], tensors: Sequence[torch.Tensor | None]) -> tuple[int, ...]:
    """Return the dimensions, outermost first, as the first full-size tensor has them in memory.

    Looping in that order reads it in sequence, and gives a channels-last input a channels-last result.
    """
    axes = range(len(shape))
    for tensor in tensors:
        if tensor is None or tensor.shape != shape:
            continue
        if tensor.is_contiguous():
            break
        strides = tensor.stride()
        if all(strides[axis] != 0 or shape[axis] == 1 for axis in axes):
            return tuple(sorted(axes, key=lambda axis: -strides[axis]))
    return tuple(axes)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return contiguous strides for `shape`, which may lack leading dimensions of the `order`."""
    missing = len(order) - len(shape)
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        if axis >= missing:
            strides[axis - missing] = step
            step *= shape[axis - missing]
    return tuple(strides)


def merge(
    shape: Sequence[int], order: Sequence[int], strides: Sequence[Sequence[int]], summed: Sequence[int] = ()
) -> list[Dim]:
    """Return the fewest dimensions, innermost first, that visit the same elements of every operand."""
    dims: list[Dim] = []
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        dim = Dim(shape[axis], tuple(operand[axis] for operand in strides), axis in summed)
        if (
            dims
            and dims[-1].summed == dim.summed
            and dim.strides == tuple(dims[-1].size * s for s in dims[-1].strides)
        ):
            dims[-1] = dims[-1]._replace(size=dims[-1].size * dim.size)
        else:
            dims.append(dim)
    return dims or [Dim(1, (1,) * len(strides), False)]


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, and round up."""
    return -(-dividend // divisor)


def ceil_pow2(value: float) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def magic(divisor: int) -> tuple[int, int]:
    """Return the multiplier and shift for Size::divide (Granlund and Montgomery, 1994)."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift
