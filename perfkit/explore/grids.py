"""Find the lines and grids that a set of recorded cases was swept over."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perfkit.cases import Case, describe
from perfkit.sweep.axes import MOST_VALUES, Axis, moved, numbers

_MOST_TIED = 4  # slots that move together on one axis
_FEWEST_ON_A_LINE, _FEWEST_ON_A_SIDE = 4, 3


class Grid(NamedTuple):
    case: Case
    axes: tuple[Axis, ...]
    texts: frozenset[str]  # of the cases that lie on it


class _Line(NamedTuple):
    """Cases that differ in one number, which they have in all of `slots`."""

    slots: tuple[str, ...]
    shared: Case  # with those slots blanked
    names: dict[float, str]  # of the cases, by that number


def find_grids(cases: dict[str, Case], defaults: Case) -> list[Grid]:
    """Return the lines and grids among `cases`, except those that are part of a larger one."""
    whole = {
        text: dict(case) | {key: value for key, value in defaults.items() if key not in case}
        for text, case in cases.items()
    }
    lines = {f"{line.slots} {describe(line.shared)}": line for line in _lines(whole)}
    found = [
        Grid(whole[names[max(names)]], (Axis(slots, tuple(sorted(names))),), frozenset(names.values()))
        for slots, _, names in lines.values()
        if len(names) >= _FEWEST_ON_A_LINE
    ]
    # A grid is a line of lines.
    for stack in _lines({name: line.shared for name, line in lines.items()}):
        rows = [lines[name] for name in stack.names.values()]
        counts = Counter(value for row in rows for value in row.names)
        values = tuple(sorted(value for value, count in counts.items() if count > 1))
        if len(values) >= _FEWEST_ON_A_SIDE:
            texts = [row.names[value] for row in rows for value in values if value in row.names]
            axes = Axis(rows[0].slots, values), Axis(stack.slots, tuple(sorted(stack.names)))
            found.append(Grid(whole[texts[-1]], axes, frozenset(texts)))

    kept: list[Grid] = []
    for grid in sorted(found, key=lambda grid: -len(grid.texts)):
        if not any(grid.texts <= larger.texts for larger in kept):
            kept.append(grid)
    return sorted(kept, key=lambda grid: len(grid.axes))


def _lines(cases: Mapping[str, Case]) -> Iterator[_Line]:
    numbers_of = {name: numbers(case) for name, case in cases.items()}
    ties: dict[tuple[str, ...], None] = {}
    for by_slot in numbers_of.values():
        # Any line has a case without a 1 in its slots.
        for value in dict.fromkeys(by_slot.values()).keys() - {1}:
            equal = [slot for slot in by_slot if by_slot[slot] == value]
            for count in range(1, _MOST_TIED + 1):
                ties |= dict.fromkeys(itertools.combinations(equal, count))
    for slots in ties:
        lines: dict[str, _Line] = {}
        for name, by_slot in numbers_of.items():
            if slots[0] in by_slot and all(by_slot.get(slot) == by_slot[slots[0]] for slot in slots):
                shared = moved(cases[name], slots, "blank")
                line = lines.setdefault(describe(dict(sorted(shared.items()))), _Line(slots, shared, {}))
                line.names[by_slot[slots[0]]] = name
        yield from (line for line in lines.values() if _FEWEST_ON_A_SIDE <= len(line.names) <= MOST_VALUES)
