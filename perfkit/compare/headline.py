"""A comparison's verdict in words."""

import statistics
from collections import Counter
from typing import TYPE_CHECKING

from perfkit.compare import costs
from perfkit.compare.accuracy import same_check
from perfkit.compare.conditions import mismatches
from perfkit.compare.matching import ran
from perfkit.compare.pairs import Pair
from perfkit.plumbing.words import first_few, plural
from perfkit.results.rows import NOT_COMPILED, compiler_line
from perfkit.results.verdict import caveats

if TYPE_CHECKING:
    from perfkit.compare.comparison import Comparison


def missing_evidence(comparison: "Comparison") -> list[tuple[str, str]]:
    """Return the reasons why these results cannot show that there is no regression.

    Each is the words that a headline opens with, and a sentence.
    """
    before, after = comparison.before, comparison.after
    sides = (
        {"this sweep": after} if before is after else {"the sweep before": before, "the sweep after": after}
    )
    if after.stale:
        name = list(sides)[-1]
        return [("Not run", f"{name} is a recording of code that has changed since. Measure it on a GPU.")]
    found = [
        ("Failed", f"{name} is damaged at {side.damage}.") for name, side in sides.items() if side.damage
    ]
    found += [
        ("Unfinished", f"{name} stopped after {plural(len(side.rows), 'row')}.")
        for name, side in sides.items()
        if side.unfinished
    ]
    if found:
        return found

    subject = comparison.variants[1] if comparison.variants else after.subject_name
    rows = [row for row in after.rows if row.variant == subject]
    if rows and not any(map(ran, rows)):
        statuses = " or ".join(dict.fromkeys(row.status for row in rows))
        return [("Not run", f"{subject} is {statuses} in every case, so nothing of it was tested.")]
    if not any(row.tested for row in rows) and any(row.status == "unchecked" for row in rows):
        return [("Not checked", f"{subject} was timed without a check, so it may be wrong.")]
    if not any(row.tested for row in rows):
        return [
            ("Nothing was tested", "no result has a value to compare." if rows else "there are no cases.")
        ]
    return []


def headline(comparison: "Comparison") -> str:
    gated = [pair for pair in comparison.pairs if pair.gated]
    counts = Counter(pair.shown(kind) for pair in gated for kind in pair.faults or [pair.verdict])
    noun = "case" if len({comparison.variant_of(pair) for pair in gated}) <= 1 else "comparison"
    kinds = ", ".join(
        f"{count:,} {'not compiled' if kind == NOT_COMPILED else kind}" for kind, count in counts.items()
    )
    tally = f"{plural(len(gated), noun)}, {kinds}."

    if found := missing_evidence(comparison):
        opening, sentence = found[0]
        parts = [f"{opening}: {sentence}"]
        if any(ran(pair.after) for pair in gated) and opening != "Nothing was tested":
            parts.append(f"Of {tally}")
        if comparison.after.unfinished and comparison.left_out:
            parts.append(f"Left out, as not reached: {plural(comparison.left_out, f'more {noun}')}.")
        return " ".join([*parts, *_other_failures(comparison)])

    faults = {kind for pair in gated for kind in pair.faults}
    opening = (
        "Passed" if not faults else "Not run in full" if faults <= {"not run", "unchecked"} else "Failed"
    )
    parts = [f"{opening}: of {tally}"]
    if uncompiled := [pair.after for pair in gated if pair.after and pair.after.compile_error]:
        parts.append(f"{uncompiled[0].variant} {NOT_COMPILED} ({compiler_line(uncompiled).rstrip('.')}).")
    parts += [*_history(comparison, gated, noun), *_other_failures(comparison)]
    if not any(pair.after and pair.after.timings for pair in gated):
        others_timed = comparison.after.timed
        parts.append("It was not timed." if others_timed else "Nothing was timed.")
    elif not faults:  # a mean is given only where there is no failure for it to hide
        parts += _gains(gated) + _lagging_wall_time(gated, noun)
    parts += _growth(comparison, gated, noun)
    if comparison.left_out:
        parts.append(f"Left out, as not recorded: {plural(comparison.left_out, f'more {noun}')}.")
    return " ".join([*parts, *_caveats(comparison, gated)])


def _history(comparison: "Comparison", gated: list[Pair], noun: str) -> list[str]:
    """Return sentences on the cases that were wrong or crashed before, and are right after."""
    counts = Counter[str](pair.before.shown_status for pair in gated if pair.before and pair.failed_before)
    first, second = comparison.variants or (None, None)
    return [
        f"{second} is right in {plural(count, noun)} where {first} {verb}."
        if first != second
        else f"It {verb} before in {plural(count, noun)}."
        for status, verb in (
            ("wrong", "was wrong"),
            ("crashed", "crashed"),
            (NOT_COMPILED, "did not compile"),
        )
        if (count := counts[status])
    ]


def _other_failures(comparison: "Comparison") -> list[str]:
    """Return a sentence that names the other variants that failed, so that the subject is not blamed for them."""
    if comparison.variants is None:
        return []
    subject = comparison.variants[1]
    failing = {comparison.variant_of(pair) for pair in comparison.pairs if pair.fails}
    if failing and subject not in failing:
        return [f"The failures are in {first_few(sorted(failing))}, not in {subject}."]
    rows = [] if comparison.after.stale else comparison.after.rows
    others = [row for row in rows if row.fails and row.variant not in {*failing, *comparison.variants}]
    how = "wrong, crashed or not compiled" if compiler_line(others) else "wrong or crashed"
    names = first_few(sorted({row.variant for row in others}))
    return [f"Not judged here, but {how}: {names}."] if others else []


def _gains(gated: list[Pair]) -> list[str]:
    gains = [gain for pair in gated if (gain := pair.changes["total"].speedup) > 0]
    if not gains:
        return []
    summary = min(gains), max(gains), statistics.geometric_mean(gains)
    if _is_slower(min(gains)):
        low, high, mean = map(_slower_or_faster, summary)
        return [f"It is from {low} to {high} (geometric mean {mean})." if gains[1:] else f"It is {low}."]
    low, high, mean = map(_rough_ratio, summary)
    return [
        f"Speed-ups are {low} to {high} (geometric mean {mean})." if gains[1:] else f"The speed-up is {low}."
    ]


def _lagging_wall_time(gated: list[Pair], noun: str) -> list[str]:
    """Return a sentence on the speed-ups that a caller in eager mode would not feel in full."""
    lagging = [
        gain
        for pair in gated
        if (total := pair.changes["total"]).verdict == "faster" and total.speedup > 1
        if (gain := costs.lagging_wall_gain(pair.before, pair.after, total.speedup))
    ]
    groups = {
        "it is {} slower": [1 / gain for gain in lagging if _is_slower(gain)],
        "the speed-up is only {}": [gain for gain in lagging if not _is_slower(gain)],
    }
    clauses = [
        f"{words.format(_span(ratios))} in {plural(len(ratios), noun)}"
        for words, ratios in groups.items()
        if ratios
    ]
    return [f"In wall time, {', and '.join(clauses)}."] if clauses else []


def _growth(comparison: "Comparison", gated: list[Pair], noun: str) -> list[str]:
    """Return sentences on wall time and peak memory that grew, where the tally does not count that as a fault."""
    found = []
    for cost, name in costs.NOUNS.items():
        if cost not in comparison.fail_on and (count := sum(cost in pair.growth for pair in gated)):
            found.append(f"{name.capitalize()} grew in {plural(count, noun)}.")
    measured = (costs.peak_bytes(pair.after, "total") is not None for pair in gated)
    if "memory" in comparison.fail_on and not any(measured):
        found.append("Peak memory was not measured.")
    return found


def growth_warnings(comparison: "Comparison") -> list[str]:
    """Return a warning for wall time and for peak memory, with the worst case, if it grew and that is no failure."""
    found = []
    for cost, name in costs.NOUNS.items():
        grown = [pair for pair in comparison.pairs if pair.gated and cost in pair.growth]
        if grown and cost not in comparison.fail_on:
            worst = max(grown, key=lambda pair: pair.growth[cost].ratio)
            others = f" It grew less in {len(grown) - 1:,} more." if grown[1:] else ""
            where = f"{worst.row.variant} on {worst.name}"
            found.append(f"{name.capitalize()} grew for {where}: {worst.growth[cost].words}.{others}")
    return found


def _caveats(comparison: "Comparison", gated: list[Pair]) -> list[str]:
    found = caveats([pair.after for pair in gated if pair.after])
    if unlike_checks := sum(
        pair.after.status == "ok"
        and pair.before.status in ("ok", "unchecked")
        and not same_check(pair.before, pair.after)
        for pair in gated
        if pair.before and pair.after
    ):
        found.append(
            f"Accuracy is not compared in {unlike_checks:,}, where the two sides had different checks."
        )
    rows = [row for pair in gated for row in (pair.before, pair.after) if row]
    if any(timing.disturbances for row in rows for timing in row.timings.values()):
        found.append("The GPU was throttled or busy.")
    if peers := sum(not pair.gated and bool(pair.faults.keys() - {"unchecked"}) for pair in comparison.pairs):
        found.append(f"Peers, which do not count, fail in {peers:,}.")
    if unlike := mismatches(comparison.before, comparison.after):
        found.append(f"The two sides have different {' and '.join(unlike)}.")
    return found


def _is_slower(gain: float) -> bool:
    """Say whether `gain` would be printed as under 1×, and so must not be called a speed-up."""
    return round(gain, 2) < 1


def _slower_or_faster(gain: float) -> str:
    return f"{_rough_ratio(1 / gain)} slower" if _is_slower(gain) else f"{_rough_ratio(gain)} as fast"


def _span(ratios: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(_rough_ratio, (min(ratios), max(ratios)))))


def _rough_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2f}×"
