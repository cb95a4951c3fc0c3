"""One case before and after: its verdict, and what the gate holds against it."""

import math
from dataclasses import dataclass, replace

from perfkit.cases import describe
from perfkit.compare.accuracy import accuracy_loss
from perfkit.compare.matching import ran
from perfkit.compare.noise import Change, change
from perfkit.results import Row

# From the worst to the best, which is the order that they are shown in.
VERDICTS: tuple[str, ...] = ("wrong", "crashed", "missing", "not run", "slower", "inconclusive")
VERDICTS += ("fixed", "faster", "same", "right", "new")


@dataclass(frozen=True)
class Pair:
    before: Row | None
    after: Row | None
    gated: bool  # a peer is shown, but cannot fail the gate
    verdict: str
    changes: dict[str, Change]  # "forward", "backward" and "total"
    faults: dict[str, str]  # a word or two for each, and its details

    @property
    def row(self) -> Row:
        found = self.after or self.before
        assert found is not None
        return found

    @property
    def fails(self) -> bool:
        return self.gated and bool(self.faults)

    @property
    def failed_before(self) -> bool:
        """Whether a result that is right takes the place of one that was wrong or crashed."""
        return bool(self.before and self.after and self.after.status == "ok" and _is_faulty(self.before))

    @property
    def name(self) -> str:
        return f"{self.row.label or describe(self.row.case)}, {self.row.dtype}"

    @property
    def slowdown(self) -> float:
        """The largest ratio of after to before among the passes that are slower, or 0."""
        slower = [each for each in self.changes.values() if each.verdict == "slower"]
        return max(
            (each.after_us / each.before_us if each.before_us else math.inf for each in slower), default=0
        )


def judge(before: Row | None, after: Row | None, gated: bool, overridden: bool, one_sweep: bool) -> Pair:
    """In `one_sweep` the rows are of two variants, so neither is new, and neither has gone missing."""

    def unjudged(verdict: str, fault: str = "") -> Pair:
        old, new = _times_us(before), _times_us(after)
        changes: dict[str, Change] = {
            phase: Change(old.get(phase, math.nan), new.get(phase, math.nan), math.nan, verdict)
            for phase in ("forward", "backward", "total")
            if phase in (*old, *new, "total")
        }
        return Pair(before, after, gated, verdict, changes, {verdict: fault} if fault else {})

    if after is None:
        if one_sweep:
            return unjudged("not run", "these results have no row for it")
        return unjudged("missing", "it was there before, and is not after")
    if _is_faulty(after):
        history = ""
        if before and before.status == after.status:
            history = f"so is {before.variant}. " if one_sweep else "it was so before, too. "
        return unjudged(after.status, history + after.message or "it gave no message")
    if not ran(after):
        if ran(before) and not one_sweep:
            return unjudged("missing", f"it ran before, and is now {after.status}")
        return unjudged("not run", f"it is {after.status}. {after.message}")
    if before is None or not ran(before):
        return unjudged("right" if one_sweep or not after.timings else "new")

    lost = [phase for phase in before.timings if phase not in after.timings]
    if _is_faulty(before):
        return _fixed(_timed(before, after, gated) if before.timings and not lost else unjudged("fixed"))
    if lost and (after.timings or not one_sweep):
        return unjudged("missing", f"{' and '.join(lost)} had a time before, and none after")
    if before.timings and after.timings:
        pair = _timed(before, after, gated)
    else:
        pair = unjudged("inconclusive" if after.timings and not one_sweep else "right")
    loss = accuracy_loss(before, after, overridden)
    return replace(pair, faults=pair.faults | {"less accurate": loss}) if loss else pair


def _is_faulty(row: Row) -> bool:
    return row.status in ("wrong", "crashed")


def _fixed(pair: Pair) -> Pair:
    """Code that is wrong may skip work, so it is a gain to be faster than it, and no loss to be slower."""
    changes = {
        phase: each if each.verdict == "faster" else replace(each, verdict="fixed")
        for phase, each in pair.changes.items()
    }
    verdict = min((each.verdict for each in changes.values()), key=VERDICTS.index)
    return replace(pair, verdict=verdict, changes=changes, faults={})


def _timed(before: Row, after: Row, gated: bool) -> Pair:
    """Each pass is judged alone as well, so that a gain in one cannot hide a loss in the other."""
    phases = sorted(before.timings, key=lambda phase: phase != "forward")
    changes = {phase: change([before.timings[phase]], [after.timings[phase]]) for phase in phases}
    slower = [
        f"{phase} went from {each.before_us:,.2f} to {each.after_us:,.2f} µs"
        + (f" ({each.after_us / each.before_us - 1:+,.1%})" if each.before_us else "")
        for phase, each in changes.items()
        if each.verdict == "slower"
    ]
    changes["total"] = change(list(before.timings.values()), [after.timings[phase] for phase in phases])
    verdict = min((each.verdict for each in changes.values()), key=VERDICTS.index)
    faults = {"slower": ", and ".join(slower) or "the total rose by over 5%"} if verdict == "slower" else {}
    return Pair(before, after, gated, verdict, changes, faults)


def _times_us(row: Row | None) -> dict[str, float]:
    times = {phase: timing.device_us for phase, timing in row.timings.items()} if row else {}
    return times | {"total": sum(times.values())} if times else {}


def half_against_single(single: Row | None, half: Row | None) -> Change | None:
    """The total time from float32 to float16, where both are right and timed."""
    if single and half and single.timings and half.timings and single.status == half.status == "ok":
        return change(list(single.timings.values()), list(half.timings.values()))
    return None


def require_float16_gain(pair: Pair, single: Row | None, half: Row | None) -> Pair:
    """`pair`, with a fault unless its case is faster in float16 than in float32 by more than the noise."""
    if pair.after is None or pair.after is not (half or single):
        return pair
    found = half_against_single(single, half)
    if found is None:
        fault = "the case needs a right, timed result in both float32 and float16"
    elif found.before_us - found.after_us <= found.noise_us:
        fault = (
            f"float16 takes {found.after_us:,.2f} µs and float32 {found.before_us:,.2f}, "
            f"with {found.noise_us:,.2f} of noise"
        )
    else:
        return pair
    return replace(pair, faults=pair.faults | {"without a float16 gain": fault})
