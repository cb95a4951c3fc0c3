"""A comparison in words and as a table, for a terminal and for a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from perfkit.compare.pairs import Pair
from perfkit.plumbing.display import Table, View
from perfkit.plumbing.words import clipped, first_sentences
from perfkit.results import Results

if TYPE_CHECKING:
    from perfkit.compare.comparison import Comparison

_MOST_LINES, _MOST_FAILURES = 60, 20


def origins(comparison: Comparison) -> list[str]:
    """Where each side came from, and how they differ."""
    if comparison.before is comparison.after:
        return [_provenance(comparison.after)]
    changed = "; ".join(
        f"{what} from {before or 'none'} to {after or 'none'}"
        for what, before, after in comparison.differences.itertuples(index=False)
    )
    return [
        f"Before: {_provenance(comparison.before)}",
        f"After: {_provenance(comparison.after)}",
        f"What differs: {changed}." if changed else "Nothing differs in the environment or the source hash.",
    ]


def notes(comparison: Comparison) -> list[str]:
    """The notes of both sides. They stand apart from `origins`, which may be cut short."""
    before, after = comparison.before.notes, comparison.after.notes
    return [*after, *(f"Before: {note}" for note in before if note not in after)]


def _provenance(results: Results) -> str:
    return results.model_copy(update={"notes": []}).provenance


def comparison_view(comparison: Comparison) -> View:
    """The warnings, the failures, a line for each case, and where the numbers came from."""
    pairs = comparison.pairs
    warnings = [clipped(f"Warning: {each}", 500) for each in comparison.warnings]
    warnings += [clipped(f"Note: {each}", 500) for each in notes(comparison)]
    reasons = further_failures(comparison)
    failures = [first_sentences(each, "the export") for each in reasons[:_MOST_FAILURES]]
    if more := reasons[_MOST_FAILURES:]:
        failures.append(f"and {len(more):,} more.")
    lines = [
        {"case": clipped(pair.name, 60), "variant": clipped(comparison.variant_of(pair), 40)}
        | {"before_us": pair.changes["total"].before_us, "after_us": pair.changes["total"].after_us}
        | {
            f"{phase}_gain": pair.changes[phase].speedup
            for phase in ("forward", "backward")
            if phase in pair.changes
        }
        | {"total_gain": pair.changes["total"].speedup, "verdict": verdict_text(pair)}
        for pair in pairs[:_MOST_LINES]
    ]
    columns = [
        "case",
        "variant",
        "before_us",
        "after_us",
        "forward_gain",
        "backward_gain",
        "total_gain",
        "verdict",
    ]
    table = pd.DataFrame(lines, columns=columns).dropna(axis="columns", how="all")
    if len({comparison.variant_of(pair) for pair in pairs}) == 1 and comparison.variants:
        table = table.drop(columns="variant")

    closing = origins(comparison)
    if len(pairs) > _MOST_LINES:
        closing.insert(0, f"The worst {_MOST_LINES} of {len(pairs):,} lines. The export has all.")
    sentences = [clipped(comparison.subject, 500), *warnings, *failures]
    return View(
        clipped(comparison.headline, 600), sentences, [Table(table)], [clipped(line, 700) for line in closing]
    )


def further_failures(comparison: Comparison) -> list[str]:
    """Those that the headline does not already give."""
    headline = comparison.headline
    return [failure for failure in comparison.failures if not headline.startswith(failure)]


def verdict_text(pair: Pair) -> str:
    words = ", ".join(pair.faults) or pair.verdict
    return words.upper() if pair.fails else words if pair.gated else f"{words} (peer)"
