"""`Tuning`, the result of `tune`. All of it is derived from the sweep's rows."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from perfkit.cases import describe
from perfkit.plumbing.display import Figure, Table, Verdict, View, call_report
from perfkit.plumbing.words import clipped, first_few, first_sentences, plural, ratio
from perfkit.results import Results, Row
from perfkit.results.verdict import caveats
from perfkit.tune.ranking import CaseRows, by_case, contests, drift_us, is_right, ranked
from perfkit.tune.space import Setting, Space

_MOST_FAILURES = 8  # that are printed


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Verdict):
    """The result of `tune`. It is true if the search was finished, and each case has a setting that is right."""

    sweep: Results  # with a variant for each setting
    variant: str
    space: Space
    settings: dict[str, Setting]  # those that met the constraints, by name
    default: str  # the name of the variant's own setting, which need not be among them

    @cached_property
    def cases(self) -> list[CaseRows]:
        return by_case(self.sweep.rows)

    @property
    def is_unsettled(self) -> bool:
        """Whether the search stopped early, or a setting that leads has not been checked in full."""
        groups = contests(self.cases)
        leading = (case[name] for group in groups for name in list(ranked(group))[:1] for case in group)
        return self.sweep.unfinished or any(row.screened for row in leading)

    @cached_property
    def _leaders(self) -> list[str | None]:
        """The name of the winner on each case, and last on all of them."""
        is_unsettled = self.is_unsettled
        return [None if is_unsettled else next(iter(ranked(group)), None) for group in contests(self.cases)]

    @property
    def passed(self) -> bool:
        return not self.is_unsettled and all(any(map(is_right, case.values())) for case in self.cases)

    @property
    def best(self) -> pd.DataFrame:
        """A row for each case and dtype in order, and a column for each knob. A case with no winner has None."""
        nothing = dict.fromkeys(self.space)
        return pd.DataFrame(
            [self.settings.get(name or "", nothing) for name in self._leaders[:-1]], dtype=object
        )

    @property
    def winner(self) -> Setting | None:
        """The single setting that is right on all cases and has the least time, summed over their calls."""
        return dict(self.settings[name]) if (name := self._leaders[-1]) else None

    @property
    def loss(self) -> float:
        """How much longer `winner` takes in all than each case's own best would, as in 0.05 for 5%."""
        if not (name := self._leaders[-1]):
            return math.nan
        least_us = sum(min(ranked([case]).values()) for case in self.cases)
        return ranked(self.cases)[name] / least_us - 1 if least_us else 0.0

    @property
    def results(self) -> Results:
        """The sweep, about the winner. Its baseline is the default setting, or else the median of the right ones."""
        if not (name := self._leaders[-1]):
            return self.sweep
        right = list(ranked(self.cases))
        return self.sweep.about(
            name, baseline=self.default if self.default in right else right[len(right) // 2]
        )

    @property
    def df(self) -> pd.DataFrame:
        """A line for each case and setting, with the knobs, the verdict, and the time over that of the case's best."""
        lines = []
        for case, best in zip(self.cases, self._leaders, strict=False):
            for name, row in case.items():
                line = {"case": describe(row.case), "dtype": row.dtype, "setting": name, "status": row.status}
                line |= {"caveat": row.caveat, "message": row.message}
                times = {"total_us": row.total_us, "vs_best": _over(row, case.get(best or ""))}
                knobs = {f"knob {k}" if k in line | times else k: v for k, v in self.settings[name].items()}
                lines.append(line | knobs | times)
        return pd.DataFrame(lines)

    @property
    def summary(self) -> pd.DataFrame:
        """A line for each case: its best setting, how many others tie with it, and what the winner loses there."""
        lines = []
        for case, name in zip(self.cases, self._leaders, strict=False):
            row = next(iter(case.values()))
            line: dict[str, object] = {"case": row.label or describe(row.case), "dtype": row.dtype}
            line |= {"best": name or "none", "right_settings": sum(map(is_right, case.values()))}
            if best := case.get(name or ""):
                ties = (
                    sum(case[other].total_us - best.total_us <= drift_us(best) for other in ranked([case]))
                    - 1
                )
                line |= {"total_us": best.total_us, "within_noise": ties}
                if self.winner and len(self.cases) > 1:
                    line["share_lost_by_winner"] = _over(case[self._leaders[-1] or ""], best) - 1
            lines.append(line)
        return pd.DataFrame(lines).convert_dtypes()

    @property
    def headline(self) -> str:
        """The verdict in a line."""
        of, cases = f"of {plural(len(self.settings), 'setting')}", plural(len(self.cases), "case")
        if self.is_unsettled:
            return "Unfinished: the search stopped early, so no winner is named."
        if lacking := [case for case in self.cases if not any(map(is_right, case.values()))]:
            rows = [row for case in lacking for row in case.values()]
            if any(row.tested and row.cause not in ("setup", "too large") for row in rows):
                return f"Failed: no setting is right on {len(lacking):,} of {cases}."
            return f"Not run: no setting was tested on {len(lacking):,} of {cases}. {clipped(rows[0].message, 300)}"
        if not any(self._leaders):
            right = sum(all(is_right(case[name]) for case in self.cases) for name in self.settings)
            verb = "is" if right == 1 else "are"
            return f"Checked, not timed: {right:,} {of} {verb} right on {cases}. Naming a winner needs a GPU."
        if not (name := self._leaders[-1]):
            return f"Tuned: each of {cases} has its best {of}, but no single setting is right on them all."
        baseline, totals = self.results.baseline, ranked(self.cases)
        claim = f"Tuned: {name} is the best {of}" + (f" over {cases}" if len(self.cases) > 1 else "")
        if baseline != name and totals[name]:
            which = "default" if baseline == self.default else "median"
            claim += f", {ratio(totals[baseline] / totals[name])} as fast as the {which} one ({baseline})"
        lost = [f"It takes {self.loss:.1%} longer than each case's own best."] if self.loss > 1e-9 else []
        return " ".join([f"{claim}.", *lost, *caveats([case[name] for case in self.cases])])

    @property
    def notes(self) -> list[str]:
        """Sentences on what became of the settings."""
        rows = [row for case in self.cases for row in case.values()]
        counts = Counter(
            "dropped early as slow" if row.screened else "not compiled" if row.compile_error else row.status
            for row in rows
        )
        tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        notes = [f"{plural(len(self.settings), 'setting')} on {plural(len(self.cases), 'case')}: {tally}."]
        wrong = {row.variant for row in rows if row.status == "wrong"}
        if risky := sorted(wrong.intersection(self._leaders)):
            notes.append(f"Best on one case, but wrong on another: {first_few(risky)}.")
        return notes

    @property
    def failures(self) -> list[str]:
        """A sentence for each setting that was wrong or crashed, about the first such case."""
        first = {row.variant: row for row in reversed(self.sweep.rows) if row.fails}
        return [
            f"{name} {row.failure} on {describe(row.case)}: {row.message}"
            for name in self.settings
            if (row := first.get(name))
        ]

    def plot(self, case: int | None = None) -> Figure:
        """Draw each setting's time, summed over the cases, or on the one at position `case` in `best`."""
        return call_report("plot_tuning", self, case)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write a report on the winner, the figure, CSV and results.json in `folder`, and return it."""
        return call_report("export_tuning", self, folder)

    def _view(self) -> View:
        failures = [first_sentences(failure, "`failures`") for failure in self.failures]
        if more := len(failures[_MOST_FAILURES:]):
            failures[_MOST_FAILURES:] = [f"{more:,} more are in `failures`."]
        provenance = f"{self.sweep.op}, {self.variant}. {self.sweep.provenance}"
        return View(self.headline, self.notes, [Table(self.summary, notes=failures)], [provenance])


def _over(row: Row, best: Row | None) -> float:
    return row.total_us / best.total_us if best and best.total_us and is_right(row) else math.nan
