"""`Results`: the rows of a sweep, and where they came from."""

import math
import os
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from pydantic import BaseModel, Field

from perfkit.cases import describe, dtype_name
from perfkit.device import Environment, Limits
from perfkit.explain import Explanation
from perfkit.plumbing.display import Figure, Verdict, View, call_report
from perfkit.plumbing.files import write_atomically
from perfkit.results.display import results_view
from perfkit.results.explained import explanation_of
from perfkit.results.limit import limit_caveats
from perfkit.results.rows import COMPLETED, POINT, Row, commit_words, kernel_table, last_variant, long_table
from perfkit.results.verdict import caveats, left_out, verdict
from perfkit.results.weighted import weighted_table
from perfkit.timing.result import Cache, clock_words

FORMAT, VERSION = "perfkit-results", 1
STALE = "STALE: the sources have changed since."


class Results(Verdict, BaseModel, frozen=True):
    """Every case, dtype and variant of one sweep. docs/results-format.md describes the fields."""

    format: str = FORMAT
    version: int = VERSION
    op: str
    baseline: str
    subject: str | None = None  # the variant that figures and reports are about, if the user chose one
    source_hash: str
    environment: Environment
    cache: Cache
    emulated: bool = False
    budget_override: str | None = None
    declared: list[str] = []  # the Op's contract, in words
    checked: bool = True  # false if the sweep was asked only for times
    limits: Limits | None = None
    rows: list[Row]
    origin: Literal["measured now", "recorded"] = Field(default="recorded", exclude=True)
    stale: bool = False  # a recording, whose sources had changed when it was shown
    unfinished: bool = False
    fingerprint: str | None = None  # of the code and the settings, which must be the same to resume
    environments: list[Environment] = []  # all of them, where an executor's workers had several
    command: list[str] | None = None  # the arguments with which `perfkit run` measured these rows
    notes: list[str] = []  # sentences that the provenance ends with

    @property
    def df(self) -> pd.DataFrame:
        """Long form: a line for each case, dtype, variant and phase (forward, backward, total)."""
        return long_table(self.rows, self.baseline)

    @property
    def weighted(self) -> pd.DataFrame:
        """A line for each variant: its time summed over the cases, each as often as its "model calls" says, or once.

        A variant that is wrong or unchecked in any case is credited with no speed-up.
        """
        return weighted_table(self.df, self.baseline)

    @property
    def commit(self) -> str | None:
        """The git commit that the rows were measured at, or None unless they all name the same one."""
        commits = {row.commit for row in self.rows if row.commit or row.status in COMPLETED}
        return commits.pop() if len(commits) == 1 else None

    @property
    def dirty(self) -> bool | None:
        """Whether any row was measured with uncommitted changes, or None if no row names a commit."""
        return max((bool(row.dirty) for row in self.rows if row.commit), default=None)

    @property
    def counted(self) -> bool:
        """Whether the cases say how often they are called, as those from `capture` do."""
        return any(row.calls for row in self.rows)

    @property
    def timed(self) -> bool:
        """Whether any row has a time."""
        return any(row.timings for row in self.rows)

    @property
    def explained(self) -> bool:
        """Whether any row has an explanation."""
        return any(row.explanations for row in self.rows)

    @property
    def kernels(self) -> pd.DataFrame:
        """A line for each kernel, copy and memset that ran."""
        return kernel_table(self.rows)

    @property
    def passed(self) -> bool:
        """Whether the sweep was finished, and every variant ran and was right. Peers count only if alone."""
        return verdict(self.rows, self.unfinished, self.stale, self.subject_name)[0]

    @property
    def headline(self) -> str:
        """The verdict in a line."""
        return verdict(self.rows, self.unfinished, self.stale, self.subject_name)[1]

    @property
    def subject_name(self) -> str:
        """The variant that figures and reports are about: `subject`, or else the last."""
        if any(row.variant == self.subject for row in self.rows):
            return str(self.subject)
        return last_variant(self.rows) if self.rows else self.baseline

    @property
    def damage(self) -> str | None:
        """Where the first time is that no timer gives, and what is wrong with it."""
        for position, row in enumerate(self.rows):
            for phase, timing in row.timings.items():
                launches_nothing = timing.samples == (0.0,) and not timing.kernels
                in_range = all(0 <= sample < math.inf for sample in timing.samples)
                if not (in_range and (launches_nothing or any(timing.samples))):
                    return f"rows.{position}.timings.{phase}: a time is zero, negative or not finite"
        return None

    def about(self, subject: str | None = None, *, baseline: str | None = None) -> "Results":
        """Return the same rows, with the variant or peer to report on, and the one that speed-ups are against."""
        names = list(dict.fromkeys(row.variant for row in self.rows))
        for name in (subject, baseline):
            if name not in (None, *names):
                raise ValueError(
                    f"There is no variant {name!r} in these results. They have: {', '.join(names)}."
                )
        chosen = {"subject": subject, "baseline": baseline}
        return self.model_copy(update={field: name for field, name in chosen.items() if name is not None})

    @property
    def provenance(self) -> str:
        """Where these numbers came from, and any reason to doubt them."""
        return self.provenance_after("")

    @property
    def remarks(self) -> list[str]:
        """Sentences on the rows that were left out for lack of memory, and then the notes."""
        return [*left_out(self.rows), *self.notes]

    def provenance_after(self, said: str) -> str:
        """Return the provenance without the sentences that are in `said`, such as a headline shown above it."""
        timings = [timing for row in self.rows for timing in row.timings.values()]
        methods = {timing.method for timing in timings}
        if self.emulated and not self.checked:
            sentences = ["Nothing was run: no check was asked for, and emulated code is never timed."]
        elif self.emulated:
            sentences = ["Checked in the emulator, on the CPU. Emulated code is never timed."]
        elif not (self.source_hash or timings):
            sentences = ["Nothing is recorded yet, and there is no GPU to measure on."]
        else:
            how = f"{self.cache} L2" if self.environment.gpu else "wall time"
            if self.environment.gpu and methods - {"cupti"}:
                how += f", timed by {' and '.join(sorted(methods))}"
            others = (f"also on {environment}" for environment in self.environments[1:])
            sentences = [self.environment.provenance(self.origin, *others, how, clock_words(timings))]
        if commits := commit_words(self.rows):
            sentences.append(f"The code is from commit {commits}.")
        if any(row.status == "unchecked" for row in self.rows):
            which = "some" if any(row.status in ("ok", "wrong") for row in self.rows) else "these"
            sentences.append(f"UNCHECKED: {which} times are of code that may be wrong.")
        sentences += caveats(self.rows)
        sentences += limit_caveats(self.rows, self.limits is not None)
        if self.limits and self.limits.caveat and timings:
            sentences.append(self.limits.caveat)
        if self.declared:
            sentences.append(f"The Op declares that {', and that '.join(self.declared)}.")
        if self.budget_override:
            sentences.append(f"The error budget is overridden: {self.budget_override}.")
        if self.unfinished:
            sentences.append("UNFINISHED: some rows were not measured.")
        sentences += [*self.remarks, *sorted({warning for timing in timings for warning in timing.warnings})]
        if self.stale:
            sentences.append(STALE)
        if (cards := len({row.gpu_id for row in self.rows} - {None})) > 1 or self.environments:
            which = f"{cards} GPUs" if cards > 1 else "several machines"
            sentences.append(f"The rows are from {which}, so times of different cases may not be comparable.")
        return " ".join(sentence for sentence in sentences if sentence not in said)

    def select(self, case: str | None = None, dtype: torch.dtype | str | None = None) -> "Results":
        """Return the rows of one case (by its label or its text in `df`), of one dtype, or both."""
        rows = [
            row
            for row in self.rows
            if case in (None, row.label, describe(row.case))
            and (dtype is None or row.dtype == dtype_name(dtype))
        ]
        if not rows:
            known = dict.fromkeys(f"{row.label or describe(row.case)!r} in {row.dtype}" for row in self.rows)
            message = f"No row has case {case!r} and dtype {dtype}. There are: {', '.join(known)}."
            # The emulator replaces large cases by small ones, which is the likely cause.
            raise ValueError(f"{message} {self.provenance}" if self.emulated else message)
        return self.model_copy(update={"rows": rows, "command": None})

    def summary(self, variant: str | None = None) -> pd.DataFrame:
        """Return a line for each case: one variant's total time, beside the baseline, the best peer and the limit."""
        name = self.about(variant).subject_name
        totals = self.df.query("phase == 'total'")
        peers = totals[(totals.role == "peer") & (totals.variant != name)]
        peers = peers.dropna(subset="device_us").sort_values("device_us", kind="stable")
        peers = peers.drop_duplicates(POINT).rename(columns={"variant": "best_peer", "device_us": "peer_us"})
        table = totals[totals.variant == name]
        table = table.merge(peers[[*POINT, "best_peer", "peer_us"]], how="left", on=POINT)
        # A subject that is itself a peer is held against the other peers.
        table["vs_best_peer"] = (table.peer_us / table.device_us).where(table.vs_best_peer.notna())
        times = ["device_us", "host_us", "peer_us", "limit_us"]
        status = [name for name in ("status", "caveat", "compile_error") if name in table]
        return table[
            ["label", *POINT, *status, "best_peer", *times, "speedup", "vs_best_peer", "share_of_limit"]
        ]

    def explain(
        self,
        variant: str | None = None,
        *,
        case: str | None = None,
        dtype: torch.dtype | str | None = None,
        phase: str = "forward",
    ) -> Explanation:
        """Return what a sweep with `explain=True` found in one pass of a variant, by default the subject.

        `case` and `dtype` are as in `select`, and are needed only where there are several.
        """
        return explanation_of(self.select(case, dtype), self.about(variant).subject_name, phase)

    def plot(self) -> Figure:
        """Draw total time beside the limit: by variant for one case, and by case for several."""
        return call_report("plot_results", self)

    def plot_kernels(self, variant: str | None = None) -> Figure:
        """Draw the kernels that one variant (by default the baseline) ran, for results that hold one case."""
        return call_report("plot_kernels", self, variant or self.baseline)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one JSON file, atomically. `load` reads it."""
        write_atomically(Path(path), self.as_json())
        return Path(path)

    def as_json(self) -> str:
        return self.model_dump_json() + "\n"

    def export(
        self, folder: str | os.PathLike[str], *, subject: str | None = None, baseline: str | None = None
    ) -> Path:
        """Write report.md, figures, CSV and results.json in `folder`, and return it.

        The report holds `subject` against `baseline`. By default they are the ones that these results have.
        """
        return call_report("export_results", self.about(subject, baseline=baseline), folder)

    def _view(self) -> View:
        return results_view(self)
