"""What each investigation shows of its explained versions, and of the reader's own variant among them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from perfkit.explain import Explanation
from perfkit.plumbing.display import Result, Table, View
from perfkit.plumbing.words import clipped
from perfkit.report.style import Plot
from perfkit.results import Results, Row
from perfkit.results.explained import why_unexplained

# The columns of `Explanation.df` that are summed over a pass.
_ON_A_GPU = ["instructions", "atomic_requests"]
_IN_THE_EMULATOR = ["global_requests", "sectors", "shared_requests", "bank_conflicts", "atomics"]


@dataclass(frozen=True, repr=False)
class Reasons(Result):
    results: Results

    @property
    def table(self) -> pd.DataFrame:
        """A line for each pass of each variant, with what `pk.explain` counted and found."""
        lines = [
            {"pass": phase, "variant": _name(row)} | _facts(row.explanations[phase])
            for phase in ("forward", "backward")
            for row in self.results.rows
            if phase in row.explanations
        ]
        return pd.DataFrame(lines)

    def _view(self) -> View:
        rows, table = self.results.rows, self.table
        problems = [self._failure(row) for row in rows if row.status == "wrong"]
        problems += [why_unexplained(row, row.variant, "") for row in rows if not row.explanations]
        explanations = [why for row in rows for why in row.explanations.values()]
        problems += dict.fromkeys(note for why in explanations for note in why.notes)
        tables = [
            Table(lines.drop(columns="pass"), f"The {phase} pass", self._evidence(str(phase)))
            for phase, lines in (table.groupby("pass", sort=False) if len(table) else ())
        ]
        headline = self.results.headline
        return View(headline, problems, tables, [self.results.provenance_after(headline)])

    def _failure(self, row: Row) -> str:
        """Return the check's whole message for the subject, and its first sentence for an earlier version."""
        is_subject = row.variant == self.results.subject_name
        return f"{row.variant}: {row.message if is_subject else row.message.partition('. ')[0]}"

    def _evidence(self, phase: str) -> list[str]:
        """Return the evidence for each kind of finding, from the first variant that has it.

        That for a kernel which only the subject has is given too, since it may be the reader's.
        """
        subject, kinds, titles, lines = self.results.subject_name, set(), set(), []
        for row in self.results.rows:
            for finding in row.explanations[phase].findings if phase in row.explanations else ():
                if finding.kind not in kinds or (row.variant == subject and finding.title not in titles):
                    lines.append(f"{row.variant}: {finding.title}. {finding.evidence}")
                kinds.add(finding.kind)
                titles.add(finding.title)
        return lines


def reasons(results: Results) -> Reasons:
    """Return a table of what `pk.explain` found in each variant, for a sweep of one case with `explain=True`."""
    return Reasons(results)


def ranked(case: Results, yours: Results) -> Plot:
    """Draw the variants that only `yours` has among those of `case`, in order of their times.

    Both hold the same case. If `yours` is from the emulator, its variants have a verdict and no time.
    """
    first, names = case.rows[0], {row.variant for row in case.rows}
    added = [row for row in yours.rows if row.variant not in names]
    if not added:
        raise ValueError(f"Your sweep has no new variant. Add one with another name than {first.variant!r}.")
    if yours.emulated:
        added = [row.in_place_of({**first.case, "label": first.label}) for row in added]
    elif {row.key().point for row in added} != {first.key().point}:
        raise ValueError(
            "Your variant was timed on another case than the others. Sweep both on the same one."
        )
    rows = sorted([*case.rows, *added], key=lambda row: -row.total_us if row.timings else 0)
    return case.model_copy(update={"rows": rows, "subject": added[-1].variant}).plot()


def _name(row: Row) -> str:
    return row.variant if row.status == "ok" else f"{row.variant} ({row.status})"


def _facts(why: Explanation) -> dict[str, Any]:
    table = why.df
    facts: dict[str, Any] = {"device_us": why.timing.device_us} if why.timing else {}
    if table.empty:
        return facts | {"findings": "not explained"}
    if "device_us" in table:
        slowest = table.loc[table.device_us.idxmax()].dropna()
        facts["slowest kernel"] = clipped(slowest["name"], 28)
        facts |= {"bound by": slowest["bound"]} if "bound" in slowest else {}
    if "dram_read_bytes" in table and "dram_written_bytes" in table:
        facts["MB to and from DRAM"] = (table.dram_read_bytes + table.dram_written_bytes).sum() / 1e6
    counts = _ON_A_GPU if why.timing else _IN_THE_EMULATOR
    facts |= {name: f"{table[name].sum():,.0f}" for name in counts if name in table}
    return facts | {"findings": ", ".join(dict.fromkeys(found.kind for found in why.findings)) or "none"}
