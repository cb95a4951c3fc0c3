"""One case before and after: its verdict, and the faults that fail the regression check."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from perfkit.cases import describe
from perfkit.compare import costs, noise
from perfkit.compare.accuracy import accuracy_loss
from perfkit.compare.matching import ran
from perfkit.compare.noise import Change
from perfkit.results import Row
from perfkit.results.missing import why_untimed

# From the worst to the best, which is the order that they are shown in.
VERDICTS: tuple[str, ...] = ("wrong", "crashed", "missing", "not run", "slower", "unchecked", "inconclusive")
VERDICTS += ("fixed", "faster", "same", "right", "new")
PHASES = ("forward", "backward", "total")


@dataclass(frozen=True)
class Pair:
    """One variant on one case in one dtype, before and after. At least one of the two rows is there."""

    before: Row | None
    after: Row | None
    gated: bool  # whether it can fail the regression check; a peer is only shown
    verdict: str
    changes: dict[str, Change]  # by phase
    faults: dict[str, str]  # the details of each fault, by its kind, such as "slower"
    growth: dict[str, costs.Growth] = field(default_factory=dict)  # of "wall" and "memory", where they grew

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
        slower = [change for change in self.changes.values() if change.verdict == "slower"]
        ratios = [change.after_us / change.before_us if change.before_us else math.inf for change in slower]
        return max(ratios, default=0)

    def shown(self, verdict: str) -> str:
        """Return a verdict or a kind of fault as a reader is told it, which sets a compile error apart."""
        return self.row.shown_status if verdict == "crashed" else verdict


def judge(before: Row | None, after: Row | None, gated: bool, overridden: bool, one_sweep: bool) -> Pair:
    """Return the verdict on two rows. In `one_sweep` they are of two variants, so neither is new or missing."""

    def unjudged(verdict: str, fault: str = "") -> Pair:
        """Return a pair whose times are shown, but not compared."""
        old, new = _times_us(before), _times_us(after)
        changes: dict[str, Change] = {
            phase: Change(old.get(phase, math.nan), new.get(phase, math.nan), math.nan, verdict)
            for phase in PHASES
            if phase in (*old, *new, "total")
        }
        return Pair(before, after, gated, verdict, changes, {verdict: fault} if fault else {})

    if after is None:
        if one_sweep:
            return unjudged("not run", "these results have no row for it")
        return unjudged("missing", "it was there before, and is not after")
    if _is_faulty(after):
        history = ""
        if before and before.status == after.status and not (before.compile_error or after.compile_error):
            history = f"so is {before.variant}. " if one_sweep else "it was so before, too. "
        return unjudged(after.status, history + after.message or "it gave no message")
    if not ran(after):
        if ran(before) and not one_sweep:
            return unjudged("missing", f"it ran before, and is now {after.status}")
        return unjudged("not run", f"it is {after.status}. {after.message}")
    lost = [phase for phase in before.timings if phase not in after.timings] if before else []
    if after.status == "unchecked":  # it is credited with no speed-up, but a slowdown is still a fault
        pair = unjudged("unchecked", "it was timed without a check, so it may be wrong")
        if before and before.timings and not lost and not _is_faulty(before):
            timed = _timed(before, after, gated)
            return replace(pair, faults=pair.faults | timed.faults, growth=timed.growth)
        return pair
    if before is None or not ran(before):
        return unjudged("right" if one_sweep or not after.timings else "new")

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
    """Return `pair` with no regression. Wrong code may skip work, so it is no fault to be slower than it."""
    changes = {
        phase: change if change.verdict == "faster" else replace(change, verdict="fixed")
        for phase, change in pair.changes.items()
    }
    return replace(pair, verdict=_worst(changes), changes=changes, faults={}, growth={})


def _timed(before: Row, after: Row, gated: bool) -> Pair:
    """Judge the total, and each pass alone, so that a gain in one pass cannot hide a regression in the other."""
    phases = sorted(before.timings, key=lambda phase: phase != "forward")
    changes = {phase: noise.change([before.timings[phase]], [after.timings[phase]]) for phase in phases}
    slower = [
        f"{phase} went from {change.before_us:,.2f} to {change.after_us:,.2f} µs"
        + (f" ({change.after_us / change.before_us - 1:+,.1%})" if change.before_us else "")
        for phase, change in changes.items()
        if change.verdict == "slower"
    ]
    changes["total"] = noise.change(list(before.timings.values()), [after.timings[phase] for phase in phases])
    verdict = _worst(changes)
    faults = {"slower": ", and ".join(slower) or "the total rose by over 5%"} if verdict == "slower" else {}
    return Pair(before, after, gated, verdict, changes, faults, costs.growth(before, after))


def _worst(changes: dict[str, Change]) -> str:
    return min((change.verdict for change in changes.values()), key=VERDICTS.index)


def _times_us(row: Row | None) -> dict[str, float]:
    times = {phase: timing.device_us for phase, timing in row.timings.items()} if row else {}
    return times | {"total": sum(times.values())} if times else {}


def forbid_growth(pair: Pair, fail_on: Collection[str]) -> Pair:
    """Return `pair`, with a fault for each cost in `fail_on` that grew."""
    faults = {costs.FAULTS[cost]: grown.words for cost, grown in pair.growth.items() if cost in fail_on}
    return replace(pair, faults=pair.faults | faults)


def float16_change(single: Row | None, half: Row | None) -> Change | None:
    """Return the change in total time from float32 to float16, or None unless both are right and timed."""
    if single and half and single.timings and half.timings and single.status == half.status == "ok":
        return noise.change(list(single.timings.values()), list(half.timings.values()))
    return None


def require_float16_gain(pair: Pair, single: Row | None, half: Row | None) -> Pair:
    """Return `pair`, with a fault unless its case is faster in float16 than in float32 by more than the noise."""
    if pair.after is None or pair.after is not (half or single):
        return pair
    found = float16_change(single, half)
    if unmeasured := [
        row for row in (single, half) if row and (not ran(row) or row.cause == "out of memory")
    ]:
        if pair.faults and pair.after in unmeasured:
            return pair
        fault = f"its row in {unmeasured[0].dtype} is {why_untimed(unmeasured[0])}"
        return replace(pair, faults=pair.faults | {"not timed in both dtypes": fault})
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
