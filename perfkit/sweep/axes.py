"""Many cases from one, by moving one or two of its numbers over a range.

A slot names a number in a case: a numeric key, as in `rows`, or one dimension of a shape, as in `x[0]`.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from perfkit.cases import Case, describe, stored

MOST_VALUES, MOST_CASES, LARGEST = 200, 2000, 2**40
LETTERS = "nm"  # stand for the first and the second axis in a pattern


@dataclass(frozen=True)
class Axis:
    """All of `slots` take each of `values` together."""

    slots: tuple[str, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        _require_few(len(self.values))
        _require_sane(*self.values)

    @property
    def name(self) -> str:
        return " = ".join(self.slots)

    @property
    def geometric(self) -> bool:
        """Say whether the values are spaced more evenly on a log scale."""
        low, high = min(self.values), max(self.values)
        return low > 0 and statistics.median(self.values) < 0.45 * (low + high)


def numbers(case: Case) -> dict[str, Any]:
    """Return the value in each slot of `case`."""
    found: dict[str, Any] = {}
    for key, value in stored(case).items():
        if isinstance(value, list):
            found |= {f"{key}[{dim}]": size for dim, size in enumerate(value)}
        else:
            found[key] = value
    return {slot: value for slot, value in found.items() if type(value) in (int, float)}


def moved(case: Case, slots: Collection[str], value: Any) -> dict[str, Any]:
    """Return `case` with `value` in each of `slots`, and without its label."""
    result = {key: item for key, item in case.items() if key != "label"}
    for slot in slots:
        key, _, dim = slot.removesuffix("]").partition("[")
        if dim:
            sizes = [value if place == int(dim) else size for place, size in enumerate(result[key])]
            result[key] = tuple(sizes) if isinstance(result[key], tuple) else sizes
        else:
            result[key] = value
    return result


def followers(case: Case, slot: str) -> list[str]:
    """The dimensions of the other shapes that most likely have to move with `slot`.

    In a shape that broadcasts with the slot's, it is the dimension that lines up, unless that is 1.
    In any other, it is the dimension of the same size: the one that lines up, or else the only one.
    """
    key, _, dim = slot.removesuffix("]").partition("[")
    if not dim:
        return []
    shapes = {
        name: value
        for name, value in stored(case).items()
        if isinstance(value, list) and all(type(size) is int for size in value)
    }
    if (own := shapes.pop(key, None)) is None:
        return []
    size, found = own[int(dim)], []
    for name, shape in shapes.items():
        lined_up = int(dim) + len(shape) - len(own)
        if all(a == b or 1 in (a, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
            places = [lined_up] if lined_up >= 0 and shape[lined_up] != 1 else []
        else:
            places = [place for place, other in enumerate(shape) if other == size != 1]
            places = [lined_up] if lined_up in places else places
        found += [f"{name}[{places[0]}]"] if len(places) == 1 else []
    return found


def doubling(start: float, stop: float) -> tuple[float, ...]:
    _require_range(start, stop)
    if start <= 0:
        raise ValueError(f"Doubling cannot start from {start}. Start above 0, or choose a linear range.")
    count = math.floor(math.log2(stop) - math.log2(start) + 1e-14) + 1
    _require_few(count)
    return tuple(start * 2**power for power in range(count))


def linear(start: float, stop: float, step: float) -> tuple[float, ...]:
    _require_range(start, stop)
    _require_sane(step)
    if step <= 0:
        raise ValueError(f"The step must be above 0, not {step}.")
    _require_few((stop - start) / step + 1)
    kind = int if all(isinstance(bound, int) for bound in (start, stop, step)) else float
    # In decimal, so that three steps of 0.1 reach the 0.3 that a person would type.
    first, last, by = (Decimal(str(bound)) for bound in (start, stop, step))
    return tuple(kind(first + place * by) for place in range(int((last - first) // by) + 1))


def with_odd(sizes: Sequence[float]) -> tuple[float, ...]:
    """Add an odd size midway between each two. Vectorized loads and tiles do not fit those."""
    between = (int(low + high) // 2 | 1 for low, high in itertools.pairwise(sizes))
    return tuple(sorted({*sizes, *between}))


def grid(case: Case, *axes: Axis) -> list[Case]:
    """Return `case` at each combination of the axes' values. The first axis moves fastest."""
    slots, known = [slot for axis in axes for slot in axis.slots], numbers(case)
    for slot in slots:
        if slot not in known:
            raise ValueError(f"{slot!r} is not a number of this case. It has: {', '.join(known)}.")
        if slots.count(slot) > 1:
            raise ValueError(f"{slot} is on both axes. Take it off one.")
    if (count := math.prod(len(axis.values) for axis in axes)) > MOST_CASES:
        raise ValueError(f"That is {count:,} cases, and the most is {MOST_CASES:,}. Narrow an axis.")
    cases = [case]
    for axis in axes:
        cases = [moved(earlier, axis.slots, value) for value in axis.values for earlier in cases]
    return cases


def pattern(case: Case, axes: Sequence[Axis]) -> str:
    """Return what the cases of a grid share, as in `x=[n,1] other=[n,m]`."""
    for axis, letter in zip(axes, LETTERS, strict=False):
        case = moved(case, axis.slots, letter)
    text = describe(case)
    for letter in LETTERS[: len(axes)]:
        text = text.replace(f'"{letter}"', letter)
    return text


def _require_range(start: float, stop: float) -> None:
    _require_sane(start, stop)
    if start > stop:
        raise ValueError(f"The range from {start} to {stop} is empty. Put the smaller number first.")


def _require_sane(*values: float) -> None:
    if not all(abs(value) <= LARGEST for value in values):  # also false of NaN
        raise ValueError(f"An axis takes numbers up to {LARGEST:,}.")


def _require_few(count: float) -> None:
    if count < 1:
        raise ValueError("An axis needs at least one value.")
    if count >= MOST_VALUES + 1:
        raise ValueError(
            f"That is {count:,.0f} values, and an axis takes {MOST_VALUES} at most. Narrow it, or take larger steps."
        )
