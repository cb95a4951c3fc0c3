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


def find_grids(cases: dict[str, Case], defaults: Case) -> list[Grid]:
    """The lines and grids among `cases`, but for those that are part of a larger one."""
    whole = {
        text: dict(case) | {key: value for key, value in defaults.items() if key not in case}
        for text, case in cases.items()
    }
    lines = {f"{slots} {describe(rest)}": (slots, rest, members) for slots, rest, members in _lines(whole)}
    found = [
        Grid(
            whole[members[max(members)]], (Axis(slots, tuple(sorted(members))),), frozenset(members.values())
        )
        for slots, _, members in lines.values()
        if len(members) >= _FEWEST_ON_A_LINE
    ]
    # A grid is a line of lines.
    for up, _, stacked in _lines({name: rest for name, (_, rest, _) in lines.items()}):
        rows = [lines[name] for name in stacked.values()]
        counts = Counter(value for _, _, members in rows for value in members)
        across = Axis(
            rows[0][0], tuple(sorted(value for value, count in counts.items() if count > 1)) or (0,)
        )
        texts = [members[value] for _, _, members in rows for value in across.values if value in members]
        if len(across.values) >= _FEWEST_ON_A_SIDE:
            found.append(Grid(whole[texts[-1]], (across, Axis(up, tuple(sorted(stacked)))), frozenset(texts)))

    kept: list[Grid] = []
    for each in sorted(found, key=lambda each: -len(each.texts)):
        if not any(each.texts <= other.texts for other in kept):
            kept.append(each)
    return sorted(kept, key=lambda each: len(each.axes))


def _lines(cases: Mapping[str, Case]) -> Iterator[tuple[tuple[str, ...], Case, dict[float, str]]]:
    """Sets of cases that differ in one number: its slots, a case with those blanked, and the names by value."""
    values = {name: numbers(case) for name, case in cases.items()}
    ties: dict[tuple[str, ...], None] = {}
    for each in values.values():
        # Any line has a case without a 1 in its slots.
        for value in dict.fromkeys(each.values()).keys() - {1}:
            equal = [slot for slot in each if each[slot] == value]
            for count in range(1, _MOST_TIED + 1):
                ties |= dict.fromkeys(itertools.combinations(equal, count))
    for slots in ties:
        lines: dict[str, tuple[Case, dict[float, str]]] = {}
        for name, each in values.items():
            if slots[0] in each and all(each.get(slot) == each[slots[0]] for slot in slots):
                rest = moved(cases[name], slots, "blank")
                lines.setdefault(describe(dict(sorted(rest.items()))), (rest, {}))[1][each[slots[0]]] = name
        for blanked, members in lines.values():
            if _FEWEST_ON_A_SIDE <= len(members) <= MOST_VALUES:
                yield slots, blanked, members
