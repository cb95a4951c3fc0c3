"""What a comparison shows, in a terminal and in a notebook."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd

from perfkit.compare.pairs import PHASES, Pair
from perfkit.plumbing.display import Table, View
from perfkit.plumbing.words import clipped, first_sentences

if TYPE_CHECKING:
    from perfkit.compare.comparison import Comparison

_MOST_LINES, _MOST_FAILURES = 60, 20


def comparison_view(comparison: Comparison) -> View:
    """Return the warnings, the failures, a line for each case, and where the numbers came from."""
    pairs, failures = comparison.pairs, further_failures(comparison)
    sentences = [clipped(comparison.subject, 500)]
    sentences += [clipped(f"Warning: {warning}", 500) for warning in comparison.warnings]
    sentences += [clipped(f"Note: {note}", 500) for note in notes(comparison)]
    sentences += [first_sentences(failure, "the export") for failure in failures[:_MOST_FAILURES]]
    if others := failures[_MOST_FAILURES:]:
        sentences.append(f"and {len(others):,} more.")

    table = pd.DataFrame([_line(pair, comparison.variant_of(pair)) for pair in pairs[:_MOST_LINES]])
    table = table.dropna(axis="columns", how="all")
    if len({comparison.variant_of(pair) for pair in pairs}) == 1 and comparison.variants:
        table = table.drop(columns="variant")

    closing = [clipped(line, 700) for line in provenance_lines(comparison)]
    if len(pairs) > _MOST_LINES:
        closing.insert(0, f"The worst {_MOST_LINES} of {len(pairs):,} lines. The export has all.")
    return View(clipped(comparison.headline, 600), sentences, [Table(table)], closing)


def _line(pair: Pair, variant: str) -> dict[str, str | float]:
    gains = {phase: change.speedup for phase, change in pair.changes.items()}
    return {
        "case": clipped(pair.name, 60),
        "variant": clipped(variant, 40),
        "before_us": pair.changes["total"].before_us,
        "after_us": pair.changes["total"].after_us,
        **{f"{phase}_gain": gains.get(phase, math.nan) for phase in PHASES},
        "verdict": verdict_text(pair),
    }


def provenance_lines(comparison: Comparison) -> list[str]:
    """Return each side's `provenance`, and how they differ. These may be cut short, so `notes` is shown apart."""
    sides = comparison.before, comparison.after
    before, after = (side.provenance_after(" ".join(side.remarks)) for side in sides)
    if comparison.before is comparison.after:
        return [after]
    changed = "; ".join(
        f"{what} from {old or 'none'} to {new or 'none'}"
        for what, old, new in comparison.differences.itertuples(index=False)
    )
    differs = (
        f"What differs: {changed}." if changed else "Nothing differs in the environment or the source hash."
    )
    return [f"Before: {before}", f"After: {after}", differs]


def notes(comparison: Comparison) -> list[str]:
    """Return the remarks of both sides, each once."""
    before, after = comparison.before.remarks, comparison.after.remarks
    return [*after, *(f"Before: {note}" for note in before if note not in after)]


def further_failures(comparison: Comparison) -> list[str]:
    """Return the failures that the headline does not already give."""
    headline = comparison.headline
    return [failure for failure in comparison.failures if not headline.startswith(failure)]


def verdict_text(pair: Pair) -> str:
    """Return a case's faults or its verdict, in capitals if it fails the regression check."""
    words = ", ".join(map(pair.shown, pair.faults or [pair.verdict]))
    if not pair.gated:
        return f"{words} (peer)"
    words = words.upper() if pair.faults else words
    return f"{words} ({pair.after.caveat})" if pair.after and pair.after.caveat else words
