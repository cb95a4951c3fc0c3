"""Make a case smaller, for the emulator or for a check that does not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perfkit.cases import Case
from perfkit.sweep.axes import followers, moved, numbers
from perfkit.sweep.passes import tensors_in

Make = Callable[[Case], Sequence[Any]]
_TILE = 64  # many kernels need a size to be a multiple of their tile, so sizes stay this large if they can


def smaller_cases(case: Case, make: Make) -> Iterator[Case]:
    """Yield ever smaller cases, each with one size halved. `make` returns a case's arguments.

    The leading sizes go first, since a bug more often hides in a long row than in many rows. A number that
    makes no argument smaller, such as a window or a seed, is left alone.
    """
    elements = sum(element_counts(case, make))
    for least in (_TILE, 1):
        for slot in numbers(case):
            while type(size := numbers(case)[slot]) is int and size >= 2 * least:
                smaller = moved(case, [slot, *followers(case, slot)], _about_half(size))
                if not 0 < (fewer := sum(element_counts(smaller, make))) < elements:
                    break
                case, elements = smaller, fewer
                yield case


def element_counts(case: Case, make: Make) -> list[int]:
    """Count the elements of each tensor among a case's arguments. There are none if they cannot be made."""
    try:
        args = make(case)
    except Exception:
        return []
    return [x.numel() for x in tensors_in(args)]


def _about_half(size: int) -> int:
    """Keep the largest power of two that divides `size`, so that a ragged size stays ragged and finds tail bugs."""
    alignment = size & -size
    return size // 2 if size == alignment else (size // 2 // alignment | 1) * alignment
