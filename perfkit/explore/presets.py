"""What the preset list offers: the given cases, and the sweeps and cases that recorded results hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from perfkit.cases import Case, describe
from perfkit.explore.grids import find_grids
from perfkit.op import Op
from perfkit.results import Results, load
from perfkit.sweep import Sweep
from perfkit.sweep.axes import LETTERS, Axis, grid, moved, numbers, pattern
from perfkit.timing.result import Cache


@dataclass(frozen=True)
class Request:
    """What to measure. In a preset, None leaves that control as it is."""

    case: Case
    axes: tuple[Axis, ...]
    dtypes: tuple[str, ...]
    variants: tuple[str, ...] | None = None
    cache: Cache | None = None

    @property
    def cases(self) -> list[Case]:
        return grid(self.case, *self.axes)

    def __str__(self) -> str:
        label = "sweep" if self.axes else self.case.get("label")
        parts = [pattern(self.case, self.axes)]
        parts += [
            f"{letter} = {axis.values[0]:.10g}…{axis.values[-1]:.10g}"
            for axis, letter in zip(self.axes, LETTERS, strict=False)
        ]
        parts.append(" + ".join(self.dtypes))
        if self.cache == "warm":
            parts.append("warm")
        return f"{label}: {', '.join(parts)}" if label else ", ".join(parts)


def presets(start: Sweep) -> dict[str, Request]:
    """By their text. With a GPU the recorded sweeps are offered too, to be measured anew."""
    offered = [Request(case, (), (dtype,)) for case, dtype in start.points]
    # The recorded sweeps are of sizes for a GPU, which the emulator would skip.
    paths = [] if start.emulated else [start.op.recording(cache) for cache in ("cold", "warm")]
    found = [each for path in paths if path and path.exists() for each in _recorded(load(path), start)]
    if start.recorded is not None:
        # So that going back to a given case also goes back to what it was recorded with.
        offered = [replace(each, variants=tuple(start.names), cache=start.recorded.cache) for each in offered]
    offered += [each for each in found if each.axes]
    offered += [each for each in found if start.recorded is not None and not each.axes]
    distinct: dict[tuple[object, ...], Request] = {}
    for each in offered:
        distinct.setdefault((describe(each.case), each.axes, each.dtypes, each.cache), each)
    return {str(each): each for each in distinct.values()}


def recorded_values(start: Sweep, case: Case, slots: Sequence[str]) -> list[float]:
    """The values at which `case` was recorded, as `slots` move."""
    op, rows = start.op, start.recorded.rows if start.recorded is not None else []
    known = {op.identity(row.case): numbers(op.defaults | row.case) for row in rows}
    values = {each[slots[0]] for each in known.values() if slots[0] in each}
    return sorted(value for value in values if op.identity(moved(case, slots, value)) in known)


def _fits(op: Op, case: Case) -> bool:
    """An Op that was copied from another may still name that one's recording."""
    try:
        op.fitted(case)
    except ValueError:
        return False
    return True


def _recorded(results: Results, start: Sweep) -> Iterator[Request]:
    """The sweeps in `results`, and then each case that is labelled or in none of them."""
    by_dtype: dict[str, dict[str, Case]] = defaultdict(dict)
    variants: dict[tuple[str, str], set[str]] = defaultdict(set)
    labels: dict[str, str] = {}
    for row in results.rows:
        if row.variant in start.op.functions and _fits(start.op, row.case):
            text = describe(row.case)
            by_dtype[row.dtype][text], labels[text] = row.case, labels.get(text) or row.label
            variants[text, row.dtype].add(row.variant)

    def to_show(texts: frozenset[str], dtype: str) -> tuple[str, ...]:
        everywhere = set.intersection(*(variants[text, dtype] for text in texts))
        wanted = everywhere.intersection(start.names)
        if wanted.isdisjoint(start.op.variants):  # a peer alone shows nothing about the Op's own code
            wanted |= everywhere.intersection(start.op.variants)
        return tuple(name for name in start.op.functions if name in (wanted or everywhere))

    sweeps: dict[tuple[object, ...], Request] = {}
    singles = []
    for dtype, cases in by_dtype.items():
        swept: set[str] = set()
        for case, axes, texts in find_grids(cases, start.op.defaults):
            if names := to_show(texts, dtype):
                key = (pattern(case, axes), axes, names)
                before = sweeps[key].dtypes if key in sweeps else ()
                sweeps[key] = Request(case, axes, (*before, dtype), names, results.cache)
                swept |= texts
        singles += [
            Request(
                {**case, "label": labels[text]},
                (),
                (dtype,),
                to_show(frozenset([text]), dtype),
                results.cache,
            )
            for text, case in cases.items()
            if labels[text] or text not in swept
        ]
    yield from (*sweeps.values(), *singles)
