"""Check a launch's execution configuration: its grid, its block and its dynamic shared memory."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

# The grid's x, y and z, the block's x, y and z, and the bytes of shared memory, as the driver takes them.
Configuration = tuple[int, ...]
_MAX_SHARED_BYTES = 227 * 1024  # on any GPU; the driver refuses less on most


def configure(
    grid: int | Sequence[int], block: int | Sequence[int], shared_bytes: int
) -> Configuration | None:
    """Return the configuration, or None if the grid is empty. Raise an error if no GPU could launch it."""
    # The cache tells 1 from 1.0 only among its own arguments, so the sizes are passed one by one.
    if type(grid) is int and type(block) is int:
        return _checked(shared_bytes, 1, grid, block)
    if type(grid) is not tuple:
        grid = _as_tuple(grid)
    if type(block) is not tuple:
        block = _as_tuple(block)
    return _checked(shared_bytes, len(grid), *grid, *block)


def _as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    # Asking an abstract class is slow, and an int is the usual case.
    return (sizes,) if isinstance(sizes, int) or not isinstance(sizes, Iterable) else tuple(sizes)


@functools.lru_cache(maxsize=4096, typed=True)
def _checked(shared_bytes: int, grid_rank: int, *sizes: int) -> Configuration | None:
    grid, block = _dim3("grid", sizes[:grid_rank]), _dim3("block", sizes[grid_rank:])
    if not isinstance(shared_bytes, int) or not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
        raise ValueError(f"shared_bytes is an integer from 0 to {_MAX_SHARED_BYTES:,}, not {shared_bytes!r}.")
    return None if 0 in grid else (*grid, *block, shared_bytes)


def _dim3(what: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"{what} must be one to three integers, not {sizes}. Round a division with //.")
    dim3 = (*map(operator.index, sizes), 1, 1)[:3]
    if what == "block" and not (min(dim3) >= 1 and math.prod(dim3) <= 1024 and dim3[2] <= 64):
        raise ValueError(f"A block holds 1 to 1024 threads, at most 64 along z, not {dim3}.")
    if what == "grid" and not (min(dim3) >= 0 and dim3[0] < 2**31 and max(dim3[1:]) < 2**16):
        raise ValueError(f"A grid has up to 2³¹ − 1 blocks along x, and 65,535 along y and z, not {dim3}.")
    return dim3
