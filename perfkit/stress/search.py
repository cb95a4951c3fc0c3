"""Choose which hard input to try next, and shrink those that fail."""

import functools
import itertools
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from perfkit.cases import Case, arguments, describe
from perfkit.checking.override import describe_override
from perfkit.op import Op
from perfkit.plumbing.progress import progress_bar
from perfkit.plumbing.words import plural
from perfkit.stress import huge
from perfkit.stress.changes import AWKWARD_SIZES, Change, changes, derived
from perfkit.stress.result import COLUMNS, FAILURES, Finding, Stress
from perfkit.stress.sizes import Size, Sizes
from perfkit.stress.trial import Trial, whereabouts
from perfkit.sweep import Sweep, plan
from perfkit.sweep.axes import moved, numbers

BUDGET_S, _TIMEOUT_S = 30.0, 10.0
_MOST_STARTS = 8
_PLAIN = Change("plain", "its ordinary inputs")
_SMALL_SIZES = sorted({2**power + extra for power in range(12) for extra in (0, 1)})


def stress(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    variants: Sequence[str] | None = None,
    budget_s: float = BUDGET_S,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
    isolate: bool = True,
    timeout_s: float | None = None,
) -> Stress:
    """Look for sizes and values that break the variants of `op`, starting from its cases. Nothing is timed.

    Each finding is shrunk to a small case, and comes with a test to paste. An input counts only if the reference
    copes with it, and a variant may refuse one with a clear error. docs/stress.md lists the inputs.

    Args:
        budget_s: about how long to search. The result says what there was no time for.
        seed: decides the random values, and which cases are used if there are over 8.
        isolate: run the variants in a worker process, so that the search survives a crash or a hang.
        timeout_s: with `isolate`, how long one call may take, compiling aside. By default 10.
    """
    search = Search(op, cases, dtypes, variants, budget_s, seed, device, isolate, timeout_s)
    caller = sys._getframe(1)
    return search.run(progress, {**caller.f_globals, **caller.f_locals})


@dataclass
class _Start:
    """A case of the Op, made small enough to check quickly."""

    own: Case
    sizes: Sizes
    plain: Trial
    names: list[str] | None = None  # the variants that are right on it, once that is known


class Search:
    """Validates a request for `stress`. A worker process is sent `op`, or else calls `rebuild` for it."""

    def __init__(
        self,
        op: Op,
        cases: Sequence[Case] | None = None,
        dtypes: Sequence[torch.dtype | str] | None = None,
        variants: Sequence[str] | None = None,
        budget_s: float = BUDGET_S,
        seed: int = 0,
        device: torch.device | str | None = None,
        isolate: bool = True,
        timeout_s: float | None = None,
        rebuild: Callable[[], Op] | None = None,
    ) -> None:
        if not isinstance(op, Op):
            raise TypeError(f"stress takes a pk.Op, not a {type(op).__name__}.")
        if not isinstance(budget_s, int | float) or not budget_s > 0:
            raise ValueError(f"budget_s is a positive number of seconds, not {budget_s!r}.")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"seed is a whole number from 0 up, not {seed!r}.")
        chosen = [variants] if isinstance(variants, str) else op.variants if variants is None else variants
        self._names = list(dict.fromkeys(chosen))
        if not self._names or not set(self._names) <= set(op.variants):
            raise ValueError(f"variants={self._names} must be some of {op.name}'s: {', '.join(op.variants)}.")
        self._op, self._rebuild, self._budget_s, self._seed = op, rebuild, budget_s, seed
        timeout_s = _TIMEOUT_S if isolate and timeout_s is None else timeout_s
        self._options: dict[str, Any] = {"device": device, "isolate": isolate, "timeout_s": timeout_s}
        self._sweep = self._plan(derived)
        emulated = self._sweep.emulated
        # Elements in a case's largest tensor, for a check to take a fraction of a second.
        self._most = 2**12 if emulated else 2**22 if self._sweep.device.type == "cuda" else 2**15
        if cases is None:
            cases = op.small_cases if emulated and op.small_cases else op.cases
        self._points = op.points(cases, dtypes)
        if not self._points:
            raise ValueError(f"{op.name} has no cases to start from. Give the Op some.")
        self._rows: list[tuple[str, ...]] = []
        self._caveats: set[str] = set()
        self._failures: dict[tuple[str, str], tuple[_Start, Trial, str, str]] = {}  # by variant and kind

    def _plan(self, derive: Callable[..., Op], *args: Any) -> Sweep:
        rebuild = functools.partial(derive, self._rebuild, *args) if self._rebuild else None
        op = derive(self._op, *args)
        return plan(op, [], variants=self._names, rebuild=rebuild, timed=False, **self._options)

    def run(self, progress: bool, caller: Mapping[str, Any]) -> Stress:
        """Search, and shrink what is found. `caller` holds the variables in which to look for the Op's name."""
        self._end = time.monotonic() + self._budget_s
        starts = self._starts()
        self._check_plain(starts[0])
        # Starting a worker and compiling may have taken all the time.
        self._end = max(self._end, time.monotonic() + self._budget_s * 2 / 3)
        queues = self._trials(starts)
        spent_s = dict.fromkeys(queues, 0.0)
        total = sum(map(len, queues.values()))
        for _ in progress_bar(range(total), self._op.name, delay=0.3, disable=not progress):
            # The kinds share the time, so that a slow one cannot crowd out the others.
            kind, began = min(filter(queues.get, queues), key=spent_s.__getitem__), time.monotonic()
            self._try(*queues[kind].pop(0))
            spent_s[kind] += (time.monotonic() - began) / (4 if kind == "size" else 1)
        notes = [self._try_huge(starts), *self._notes(starts)]
        self._end = max(self._end, time.monotonic() + self._budget_s / 3)
        known_as = whereabouts(self._op, caller)
        kinds = ["plain", *queues, "huge"]  # the order in which they ran depends on the clock
        findings = [
            self._finding(*key, known_as)
            for key in sorted(self._failures, key=lambda key: kinds.index(key[1]))
        ]
        rows = sorted(self._rows, key=lambda row: kinds.index(row[1]))
        return Stress(findings, pd.DataFrame(rows, columns=COLUMNS), notes, self._names)

    def _starts(self) -> list[_Start]:
        points = self._points
        starts: dict[tuple[str, str], _Start] = {}
        if len(points) > _MOST_STARTS:
            points = [points[0], *random.Random(self._seed).sample(points[1:], _MOST_STARTS - 1)]
        for case, dtype in points:
            sizes = Sizes(self._op, own := arguments(case), dtype)
            plain = Trial(sizes.fitted(own, self._most), dtype, self._seed, _PLAIN)
            starts.setdefault((describe(plain.case), dtype), _Start(own, sizes, plain))
        return list(starts.values())

    def _check_plain(self, start: _Start) -> None:
        """Find the variants that are right on ordinary inputs. If one refuses a small case, try a larger one."""
        tiled = start.sizes.fitted(start.own, self._most, least=128)
        cases = {describe(case): case for case in (start.plain.case, tiled, start.own)}
        for position, case in enumerate(cases.values()):
            if position and start.sizes.trace(case).elements > 64 * self._most:
                break
            start.plain = replace(start.plain, case=case)
            outcomes = self._run(start, start.plain, self._names)
            start.names = [name for name, outcome in outcomes.items() if outcome == "right"]
            if start.names and "refused" not in outcomes.values():
                break

    def _trials(self, starts: Sequence[_Start]) -> dict[str, list[tuple[_Start, Trial, Size]]]:
        """Return the trials of each kind in order. The first case gets the most early turns, and each gets some."""
        turns = defaultdict(list)
        for position, start in enumerate(starts, 1):
            plain, sizes, attention = start.plain, start.sizes, start.sizes.own.is_attention
            trials: list[tuple[Trial, Size]] = []
            for change, targets in changes(sizes.trace(plain.case)):
                # With both q and k that large, the scores would have no digits left in float32.
                if not (attention and change.kind in ("large", "shifted") and len(targets) > 1):
                    trials.append(
                        (replace(plain, change=change, targets=targets, is_attention=attention), ())
                    )
            for n, size in itertools.product((0, *AWKWARD_SIZES), sizes.all):
                change = Change("size" if n else "empty", f"{' = '.join(size)} = {n}")
                trials.append((replace(plain, case=moved(plain.case, size, n), change=change), size))
            taken: Counter[str] = Counter()
            for trial, size in trials:
                taken[kind := trial.change.kind] += 1
                turns[kind].append((taken[kind] * position, (start, trial, size)))
        return {kind: [item for _, item in sorted(turns[kind], key=lambda turn: turn[0])] for kind in turns}

    def _try(self, start: _Start, trial: Trial, size: Size) -> None:
        is_late = time.monotonic() > self._end - (self._budget_s / 4 if self._failures else 0)
        if start.names is None and not is_late:
            self._check_plain(start)
        names = self._names if start.names is None else start.names
        names = [name for name in names if (name, trial.change.kind) not in self._failures]
        if is_late:
            self._record(trial, names, "no time")
        elif names and not size:
            self._run(start, replace(trial, case=start.plain.case), names)
        elif names:
            most = 4 * max(self._most, start.sizes.trace(start.plain.case).elements)
            case = moved(start.plain.case, size, numbers(trial.case)[size[0]])
            trial = replace(trial, case=start.sizes.fitted(case, most // 2, keep=size))
            if start.sizes.trace(trial.case).elements > most:
                self._record(trial, names, "not tried", "It is too large to check quickly.")
            else:
                self._run(start, trial, names)

    def _try_huge(self, starts: Sequence[_Start]) -> str:
        """Try over 2³¹ elements in the narrowest dtype, and return a sentence that says how far that went."""
        lead = "Over 2³¹ elements were not tried"
        if self._sweep.device.type not in huge.DEVICES or self._sweep.emulated:
            return f"{lead}, since that needs a GPU."
        usable = [start for start in starts if start.names]
        for start in sorted(usable, key=lambda start: getattr(torch, start.plain.dtype).itemsize)[:1]:
            for scale in huge.repetitions(start.sizes, start.plain.case):
                change = Change("huge", f"over 2³¹ elements, as {scale[1]:,} copies of the case")
                trial = replace(start.plain, change=change, scale=scale)
                outcomes = set(self._run(start, trial, start.names or ()).values())
                if outcomes == {"not tried"}:
                    return f"{lead}, for lack of memory."
                if outcomes != {"reference fails"}:
                    compared = "the last rows were compared" if scale[2] else "only a crash would have shown"
                    return f"Over 2³¹ elements were tried in {trial.dtype}, and {compared}."
        return f"{lead}, since no case could be repeated along one of its sizes."

    def _run(self, start: _Start, trial: Trial, names: Sequence[str]) -> dict[str, str]:
        sweep = self._plan(huge.derived_at_scale, *trial.scale) if trial.scale else self._sweep
        if trial.scale and sweep.job.timeout_s:
            sweep.job.timeout_s *= 6
        outcomes = {}
        for name, (outcome, message, weaker) in zip(names, trial.run(sweep, names), strict=True):
            if weaker and trial.change == _PLAIN:
                self._caveats.add(weaker)
            if outcome == "refused" and trial.change == _PLAIN and trial.case == start.own:
                outcome = "crashed"  # it may not refuse a case of its own Op
            if outcome in FAILURES:
                self._failures.setdefault((name, trial.change.kind), (start, trial, outcome, message))
            self._record(trial, [name], outcome, message)
            outcomes[name] = outcome
        return outcomes

    def _record(self, trial: Trial, names: Sequence[str], outcome: str, message: str = "") -> None:
        what = trial.change.kind, self._words(trial), describe(trial.case), trial.dtype
        self._rows += [(name, *what, outcome, message) for name in names]

    def _words(self, trial: Trial) -> str:
        names = self._op.argument_names(32)
        parts = (path.removeprefix("args[").partition("]") for path in trial.targets)
        targets = " and ".join(
            names[int(place)] + rest if int(place) < 32 else place for place, _, rest in parts
        )
        return f"{targets} {trial.change.words}".strip()

    def _finding(self, name: str, kind: str, known_as: tuple[str, str]) -> Finding:
        """Shrink a failure, one size at a time. A smaller case must fail alike, and only with the same change."""
        start, trial, outcome, message = self._failures[name, kind]
        for size in () if trial.scale else start.sizes.all:
            for n in _SMALL_SIZES:
                if n >= numbers(trial.case)[size[0]] or time.monotonic() > self._end:
                    break
                smaller = replace(trial, case=moved(trial.case, size, n))
                [(found, text, _)] = smaller.run(self._sweep, [name])
                if found == outcome and self._is_right_unchanged(smaller, name):
                    trial, message = smaller, text
                    break
        emulated = self._sweep.emulated or "in the emulator" in message
        test = trial.as_test(self._op, known_as, name, self._sweep.device.type, emulated)
        words = {"size": "an awkward size", "empty": "a size of 0"}.get(kind) or self._words(trial)
        return Finding(name, kind, words, dict(trial.case), trial.dtype, outcome, message, test)

    def _is_right_unchanged(self, trial: Trial, name: str) -> bool:
        plain = replace(trial, change=_PLAIN, targets=())
        return not trial.targets or plain.run(self._sweep, [name])[0].outcome == "right"

    def _notes(self, starts: Sequence[_Start]) -> Iterator[str]:
        if late := Counter(row[1] for row in self._rows if row[5] == "no time"):
            kinds = ", ".join(f"{kind} ({count:,})" for kind, count in late.items())
            yield f"There was no time for these checks: {kinds}. Give it longer to try them."
        if not any(start.sizes.all for start in starts):
            yield "No other sizes were tried, since no whole number in a case sets a shape."
        if len(self._points) > _MOST_STARTS:
            yield f"It started from {len(starts)} of {plural(len(self._points), 'case')}. Another seed takes others."
        if self._op.budget is not None:
            yield f"The budget is overridden: {describe_override(self._op.budget)}."
        yield from self._caveats
        if declared := self._op.contract.describe():
            yield f"The Op declares that {', and that '.join(declared)}."
        where = "in the emulator" if self._sweep.emulated else f"on {self._sweep.results().environment}"
        yield f"{self._op.name}, checked {where}, with seed {self._seed}."
