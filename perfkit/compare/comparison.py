"""`compare`, and the `Comparison` that it returns."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack, overload

import pandas as pd

from perfkit.cases import describe
from perfkit.compare import costs
from perfkit.compare.conditions import conditions, doubts, mismatches
from perfkit.compare.display import comparison_view
from perfkit.compare.headline import growth_warnings, headline, missing_evidence
from perfkit.compare.matching import (
    Match,
    by_key,
    default_variants,
    float32_and_float16,
    match_each_variant,
    match_two_variants,
    named_variants,
    ran,
)
from perfkit.compare.pairs import VERDICTS, Pair, forbid_growth, judge, require_float16_gain
from perfkit.compare.several import Comparisons, compare_each
from perfkit.plumbing.display import Figure, Verdict, View, call_report
from perfkit.results import Results, load
from perfkit.results.folder import holds_several, load_each
from perfkit.results.rows import NOT_COMPILED

Source = Results | str | os.PathLike[str]


class _Options(TypedDict, total=False):
    variants: Sequence[str] | None
    float16: bool
    fail_on: Sequence[str]


@overload
def compare(before: Results, after: Results | None = None, **options: Unpack[_Options]) -> "Comparison": ...
@overload
def compare(
    before: Source, after: Source | None = None, **options: Unpack[_Options]
) -> "Comparison | Comparisons": ...
def compare(
    before: Source,
    after: Source | None = None,
    *,
    variants: Sequence[str] | None = None,
    float16: bool = False,
    fail_on: Sequence[str] = (),
) -> "Comparison | Comparisons":
    """Check for regressions. It passes if no case is over 5% slower, less accurate, wrong, missing or unchecked.

    Args:
        before, after: results, their files, or the folders that they were exported to. Each variant is compared
            with itself. With `before` alone, its subject is compared with its baseline. A folder that has a folder
            for each of several Ops, as `perfkit run` writes it, gives one verdict for them all.
        variants: two variants or peers to compare with each other instead: before, then after.
        float16: also require that each case is faster in float16 than in float32.
        fail_on: "wall", "memory" or both, to fail where wall time or peak memory grew. Otherwise that is a warning.
    """
    fail_on = [fail_on] if isinstance(fail_on, str) else list(fail_on)
    if unknown := [cost for cost in fail_on if cost not in costs.NOUNS]:
        raise ValueError(f'A comparison can fail on "wall" and on "memory", but not on {unknown[0]!r}.')
    one = functools.partial(compare_one, variants=variants, float16=float16, fail_on=fail_on)
    if holds_several(before) or holds_several(after):
        return compare_each(_each(before), None if after is None else _each(after), one)
    return one(_results(before), None if after is None else _results(after))


def compare_one(
    old: Results,
    after: Results | None = None,
    *,
    variants: Sequence[str] | None = None,
    float16: bool = False,
    fail_on: Sequence[str] = (),
) -> "Comparison":
    """Do as `compare` does, for the results of one Op."""
    new = old if after is None else after
    if after is old:
        new = old.model_copy()
    old_rows, new_rows = by_key(old), by_key(new)
    if old.op != new.op and not old_rows.keys() & new_rows.keys() and not variants:
        raise ValueError(
            f"Before is a sweep of {old.op} and after is one of {new.op}, with no case in common."
        )

    names: tuple[str | None, str] | None = None
    if variants is not None:
        names = named_variants(variants, old, new)
    elif old is new:
        names = default_variants(new)
    matches = (
        match_two_variants(old_rows, new_rows, *names) if names else match_each_variant(old_rows, new_rows)
    )
    if names and variants is None and new.subject is None:
        # Unless its author chose what it is about, a sweep's report must not pass over another wrong variant.
        matches += [Match(None, row, True) for row in new.rows if row.fails and row.variant not in names]
    if new.stale or old.damage or new.damage:
        matches = []
    left_out = sum(match.gated for match in matches if _is_left_out(match, new))
    overridden = bool(old.budget_override or new.budget_override)
    pairs = [judge(*match, overridden, old is new) for match in matches if not _is_left_out(match, new)]
    if float16:
        pairs = [require_float16_gain(pair, *float32_and_float16(new_rows, pair.row)) for pair in pairs]
    pairs = [forbid_growth(pair, fail_on) for pair in pairs]
    pairs.sort(key=_worst_first)
    return Comparison(old, new, names, variants is not None, float16, pairs, left_out, tuple(fail_on))


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Verdict):
    """The verdict on each case. It is true if the regression check passed, so `assert pk.compare(...)` works."""

    before: Results
    after: Results  # the same object as `before`, for two variants of one sweep
    variants: tuple[str | None, str] | None  # None where each variant is compared with itself
    named: bool  # whether the caller chose `variants`
    float16: bool
    pairs: list[Pair]  # the worst first
    left_out: int = 0  # how many more are not recorded, or were not reached by an unfinished sweep
    fail_on: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """A sentence for each reason that the regression check failed, the worst first."""
        verbs = {"crashed": "has crashed", "not run": "was not run", NOT_COMPILED: NOT_COMPILED}
        return [f"{opening}: {why}" for opening, why in missing_evidence(self)] + [
            f"{pair.name}: {self.variant_of(pair)} {verbs.get(pair.shown(kind), f'is {kind}')}: "
            f"{details.rstrip('. ')}."
            for pair in self.pairs
            if pair.fails
            for kind, details in pair.faults.items()
        ]

    def variant_of(self, pair: Pair) -> str:
        """Return the name of the variant that `pair` judges, even if its row is missing."""
        return self.variants[1] if self.variants and pair.after is None else pair.row.variant

    @property
    def warnings(self) -> list[str]:
        """Sentences on wall time or peak memory that grew, and on why the two sides may not be comparable."""
        unlike = mismatches(self.before, self.after).values()
        return [*unlike, *growth_warnings(self), *doubts(self.before, self.after)]

    @property
    def differences(self) -> pd.DataFrame:
        """A line for each thing in the environment that differs."""
        sides = {"before": conditions(self.before), "after": conditions(self.after)}
        table = pd.DataFrame(sides).fillna("").rename_axis("what").reset_index()
        return table[table.before != table.after].reset_index(drop=True)

    @property
    def subject(self) -> str:
        first, second = self.variants or ("before", "after")
        return f"{self.after.op}: {second}" + (f" against {first}" if first else "")

    @property
    def headline(self) -> str:
        """The verdict in a line."""
        return headline(self)

    @property
    def df(self) -> pd.DataFrame:
        """Long form, the worst first: a line for each case, dtype, variant and phase."""
        columns = ["case", "dtype", "label", "variant", "role", "phase", "before_us", "after_us", "noise_us"]
        columns += ["speedup", "verdict", "case_verdict", "passed", "faults"]
        columns += ["before_wall_us", "after_wall_us", "before_peak_bytes", "after_peak_bytes"]
        lines = [
            (
                *(describe(pair.row.case), pair.row.dtype, pair.row.label),
                *(self.variant_of(pair), pair.row.role),
                *(phase, change.before_us, change.after_us, change.noise_us, change.speedup, change.verdict),
                *(pair.verdict, not pair.fails, ", ".join(pair.faults)),
                *(costs.wall_us(row, phase) for row in (pair.before, pair.after)),
                *(costs.peak_bytes(row, phase) for row in (pair.before, pair.after)),
            )
            for pair in self.pairs
            for phase, change in pair.changes.items()
        ]
        return pd.DataFrame(lines, columns=columns).astype(dict.fromkeys(columns[-4:], float))

    def plot(self) -> Figure:
        """Draw each case's speed-up with its noise, the worst first. With no speed-ups, draw each case's error."""
        return call_report("plot_comparison", self)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.md, figures, CSV and the results of both sides in `folder`, and return it."""
        return call_report("export_comparison", self, folder)

    def _view(self) -> View:
        return comparison_view(self)


def _is_left_out(match: Match, after: Results) -> bool:
    """Say whether the case proves nothing: it is recorded on neither side, or the sweep stopped before it."""
    old, new, gated = match
    if new is None:
        return after.unfinished or not ran(old)
    return not ran(old) and not ran(new) and (new.status == "not recorded" or not gated)


def _results(source: Source) -> Results:
    if not isinstance(source, Results | str | os.PathLike):
        raise TypeError(f"compare takes results, or the path of saved ones, not a {type(source).__name__}.")
    return source if isinstance(source, Results) else load(source)


def _each(source: Source) -> list[Results]:
    return (
        load_each(source) if not isinstance(source, Results) and holds_several(source) else [_results(source)]
    )


def _worst_first(pair: Pair) -> tuple[bool, bool, bool, int, float]:
    return not pair.gated, not pair.faults, not pair.growth, VERDICTS.index(pair.verdict), -pair.slowdown
