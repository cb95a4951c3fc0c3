"""One verdict for several Ops."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from perfkit.compare.display import further_failures, provenance_lines
from perfkit.plumbing.display import Verdict, View, call_report
from perfkit.plumbing.words import clipped, first_few, first_sentences, plural
from perfkit.results import Results
from perfkit.results.folder import load_error

if TYPE_CHECKING:
    from perfkit.compare.comparison import Comparison

Compare = Callable[[Results, Results | None], "Comparison"]
_STATUSES = ("not loaded", "missing", "failed", "new", "passed")  # in the order that they are shown in
_MOST_SENTENCES = 20


@dataclass(frozen=True)
class OpVerdict:
    """What became of one Op."""

    name: str
    status: str
    headline: str
    results: Results | None  # the later ones
    comparison: "Comparison | None" = None  # None unless there was something to compare

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "new")

    @property
    def details(self) -> list[str]:
        """The failures that its headline does not give."""
        if self.comparison is not None:
            return further_failures(self.comparison)
        rows = self.results.rows if self.results is not None and self.status == "failed" else []
        return list(dict.fromkeys(f"{row.variant} {row.failure}: {row.message}" for row in rows if row.fails))


def compare_each(
    before: Sequence[Results], after: Sequence[Results] | None, compare: Compare
) -> "Comparisons":
    """Match the Ops by name. With no `after`, two variants of each are compared."""
    old = {results.op: results for results in before}
    new = old if after is None else {results.op: results for results in after}

    def judge(name: str) -> OpVerdict:
        was, now = old.get(name), new.get(name)
        if now is not None and load_error(now) is not None:
            return alone(now)
        if was is not None and (error := load_error(was)) is not None:
            return OpVerdict(name, "not loaded", f"Not compared: it could not be loaded before. {error}", now)
        if now is None:
            return OpVerdict(name, "missing", "Missing: it was there before, and has no results after.", None)
        if was is None:
            headline = f"New, so it is compared with nothing. {now.headline}"
            return OpVerdict(name, "new" if now.passed else "failed", headline, now)
        comparison = compare(was, None if after is None else now)
        return OpVerdict(name, "passed" if comparison else "failed", comparison.headline, now, comparison)

    return Comparisons.of([judge(name) for name in new | old], compared=True)


def alone(results: Results) -> OpVerdict:
    """Judge only whether an Op is right, as `perfkit run` does."""
    if (error := load_error(results)) is not None:
        return OpVerdict(results.op, "not loaded", f"Not loaded: {error}", results)
    return OpVerdict(results.op, "passed" if results.passed else "failed", results.headline, results)


@dataclass(frozen=True, eq=False, repr=False)
class Comparisons(Verdict):
    """The verdicts on several Ops. It is true if every one passed."""

    ops: list[OpVerdict]  # the worst first
    compared: bool  # false if each was only checked

    @classmethod
    def of(cls, ops: Sequence[OpVerdict], *, compared: bool) -> "Comparisons":
        return cls(sorted(ops, key=lambda op: _STATUSES.index(op.status)), compared)

    @property
    def passed(self) -> bool:
        return bool(self.ops) and all(op.passed for op in self.ops)

    @property
    def comparisons(self) -> dict[str, "Comparison"]:
        """The comparison of each Op that has one, by name."""
        return {op.name: op.comparison for op in self.ops if op.comparison is not None}

    @property
    def headline(self) -> str:
        """The verdict in a line, which names the Ops that did not simply pass."""
        counts = []
        for status in _STATUSES:
            if names := [clipped(op.name, 60) for op in self.ops if op.status == status]:
                counts.append(
                    f"{len(names):,} {status}" + ("" if status == "passed" else f" ({first_few(names)})")
                )
        parts = [f"{'Passed' if self else 'Failed'}: of {plural(len(self.ops), 'Op')}, {', '.join(counts)}."]
        if warned := [
            clipped(name, 60) for name, comparison in self.comparisons.items() if comparison.warnings
        ]:
            parts.append(f"There are warnings for {first_few(warned)}.")
        if not any(op.results is not None and op.results.timed for op in self.ops):
            parts.append("Nothing was timed.")
        elif not self.compared:
            parts.append("Speed is not judged here.")
        return " ".join(parts)

    @property
    def failures(self) -> list[str]:
        """A sentence for each reason that an Op failed, after the Op's name."""
        failed = [op for op in self.ops if not op.passed]
        return [f"{op.name}: {words}" for op in failed for words in op.details or [op.headline]]

    @property
    def warnings(self) -> list[str]:
        """Each Op's warnings, after its name."""
        return [f"{name}: {words}" for name, found in self.comparisons.items() for words in found.warnings]

    @property
    def provenance(self) -> list[str]:
        """Where the numbers came from, with each line once."""
        lines = [line for found in self.comparisons.values() for line in provenance_lines(found)[:2]]
        others = [op.results for op in self.ops if op.comparison is None and op.status != "not loaded"]
        lines += [results.provenance for results in others if results is not None and not self.comparisons]
        return list(dict.fromkeys(lines))

    @property
    def df(self) -> pd.DataFrame:
        """Each comparison's `df`, with the column `op`. An Op that has no such lines gets one, with its status."""
        tables = [
            op.comparison.df.assign(op=op.name)
            if op.comparison is not None and op.comparison.pairs
            else pd.DataFrame([{"op": op.name, "verdict": op.status, "passed": op.passed}])
            for op in self.ops
        ]
        table = pd.concat(tables, ignore_index=True)
        return table[["op", *table.columns.drop("op")]]

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write one report.md in `folder`, and each Op's own export in a folder below it. Return `folder`."""
        return call_report("export_comparisons", self, folder)

    def _view(self) -> View:
        sentences = [clipped(f"{op.name}: {op.headline}", 600) for op in self.ops]
        details = [f"{op.name}: {words}" for op in self.ops for words in op.details]
        for found in ([f"Warning: {words}" for words in self.warnings], details):
            sentences += [first_sentences(words, "the export") for words in found[:_MOST_SENTENCES]]
            sentences += [f"and {len(found) - _MOST_SENTENCES:,} more."] if found[_MOST_SENTENCES:] else []
        return View(self.headline, sentences, provenance=self.provenance[:_MOST_SENTENCES])
