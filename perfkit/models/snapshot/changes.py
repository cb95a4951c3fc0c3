"""Find what changed between two snapshots: values, layers, layouts and speed."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from perfkit.checking.evidence import (
    CANNOT_PASS,
    UNTESTED,
    Evidence,
    evidence_in,
    strongest,
    untested_tensors,
)
from perfkit.compare.noise import DRIFT, Change, change
from perfkit.models.divergence.stepping import ROOT
from perfkit.models.snapshot.file import Output, Run, Times
from perfkit.models.snapshot.layers import LEFT_IN, differences
from perfkit.models.snapshot.result import Snapshot
from perfkit.models.snapshot.values import over_budget
from perfkit.plumbing.display import Figure, Table, Verdict, View, call_report
from perfkit.plumbing.words import budgets, cell, plural
from perfkit.timing import Timing

_COLUMNS = [
    "run",
    "values",
    "over_budget",
    "layout",
    "before_ms",
    "after_ms",
    "noise_ms",
    "speedup",
    "speed",
    "first_layer",
]
_FEWEST_PAIRS = 3
_NO_VALUES = {
    "none": "it returns no tensor",
    "empty": "its outputs are empty",
    "nan": "its outputs are all NaN",
}


@dataclass(frozen=True, eq=False, repr=False)
class Changes(Verdict):
    """Lists what changed. It is true if some run was compared, no value or layout changed, and nothing is slower.

    `findings` are sentences that say what changed. `notes` say why a run was not compared.
    """

    before: Snapshot
    after: Snapshot
    df: pd.DataFrame
    findings: list[str]
    notes: list[str]

    @cached_property
    def _evidence(self) -> list[Evidence]:
        """Return how much the comparison of each run's values proves."""
        evidence: list[Evidence] = []
        for name, values in zip(self.df.run, self.df["values"], strict=True):
            if values == "not compared":
                evidence.append(strongest(_output_evidence(self.before, name).values()))
            else:
                evidence.append("values" if values in ("identical", "rounding", "changed") else "none")
        return evidence

    @property
    def passed(self) -> bool:
        return not self.findings and strongest(self._evidence) not in CANNOT_PASS

    @property
    def headline(self) -> str:
        runs, skipped = len(self._evidence), sum(evidence in UNTESTED for evidence in self._evidence)
        if self.findings:
            what = plural(len(self.findings), "finding")
        elif skipped < runs:
            what = "the same answers and layouts"
        elif strongest(self._evidence) == "empty":
            what = "nothing was compared but the layouts of empty outputs"
        elif self.df.speedup.notna().any():
            what = "nothing was compared but speed"
        else:
            what = "nothing was compared"
        if skipped == runs and self.findings:
            what += ", and no answers were compared"
        elif 0 < skipped < runs:
            what += f", but {skipped} of {runs} runs {'was' if skipped == 1 else 'were'} not compared"
        return f"From {self.before.index.label} to {self.after.index.label}: {what}. {self._speed()}".strip()

    @property
    def provenance(self) -> str:
        return f"Before: {self.before.provenance}\nAfter: {self.after.provenance}"

    def plot(self) -> Figure:
        """Plot each run's change of speed, against its noise."""
        title = f"From {self.before.index.label} to {self.after.index.label}. {self._speed()}"
        judged = self.df.assign(after_ms=self.df.before_ms / self.df.speedup)  # by rounds, if they are paired
        return call_report("plot_speed_changes", judged, title, self.provenance)

    def _speed(self) -> str:
        counts = Counter(verdict for verdict in self.df.speed if verdict)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        return f"Speed: {summary}." if summary else ""

    def _view(self) -> View:
        filled = [name for name, column in self.df.items() if (column.notna() & (column != "")).any()]
        table = Table(self.df[filled].rename(columns={"speedup": "vs_before"}))
        return View(self.headline, [*self.findings, *self.notes], [table], self.provenance.splitlines())


def compare(before: Snapshot, after: Snapshot, budget: float) -> Changes:
    rows, findings, notes = [], [], set()
    if budget != 1:
        notes.add(f"The budget for rounding is multiplied by {budget:g}.")
    for name in before.index.runs | after.index.runs:
        old, new = before.index.runs.get(name), after.index.runs.get(name)
        row: dict[str, Any] = {"run": name, "values": "", "layout": "", "speed": "", "first_layer": ""}
        rows.append(row)
        if new is None:
            row["values"], problems = "missing", ["it was not run afterwards."]
        elif new.error:
            row["values"], problems = "error", [f"it raises {new.error}"]
        elif old is None or old.error:
            row["values"], problems = "new", []
            cause = f"before, it raised {old.error}" if old else "it was not run before."
            notes.add(f"{name}: not compared, since {cause}")
        else:
            problems = [*_values(row, old, new, before, after, budget), *_layouts(row, old, new)]
            if old.layers is None or new.layers is None:
                notes.add(_no_layers(old, new))
            elif old.inputs == new.inputs:
                for sentence in _layers(row, old, new, before, after, budget):
                    if row["values"] == "changed":
                        problems.append(sentence)
                    else:
                        notes.add(f"{name}: the outputs agree, but {sentence}")
            if old.times and new.times:
                notes.add(_judge_speed(row, old.times, new.times, before, after))
            if row["speed"] == "slower":
                problems.append(
                    f"it is slower, from {cell(row['before_ms'])} ms to {cell(row['after_ms'])} ms."
                )
            if row["values"] in ("identical", "rounding"):
                outputs = _output_evidence(before, name)
                notes.update(f"{name}: {warning}" for warning in untested_tensors(outputs))
                if (evidence := strongest(outputs.values())) in UNTESTED:
                    row |= {"values": "not compared", "over_budget": math.nan}
                    notes.add(f"{name}: no values were compared, since {_NO_VALUES[evidence]}.")
        findings += [f"{name}: {problem}" for problem in problems]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return Changes(before, after, table, findings, sorted(notes - {""}))


def _output_evidence(snapshot: Snapshot, run: str) -> dict[str, Evidence]:
    outputs = snapshot.index.runs[run].outputs
    return {name: evidence_in(snapshot.tensors[output.key].double()) for name, output in outputs.items()}


def _values(
    row: dict[str, Any], old: Run, new: Run, before: Snapshot, after: Snapshot, budget: float
) -> Iterator[str]:
    if old.inputs != new.inputs:
        row["values"] = "other inputs"
        yield "its inputs or weights differ, so values cannot be compared. Load them from one file on both sides."
        return
    worst = 0.0
    for name in old.outputs | new.outputs:
        if name not in old.outputs or name not in new.outputs:
            worst = math.inf
            yield f"{name} is {'new' if name in new.outputs else 'gone'}."
            continue
        was, now = old.outputs[name], new.outputs[name]
        a, b = before.tensors[was.key], after.tensors[now.key]
        size = over_budget(a, b) / budget if (was.shape, a.shape) == (now.shape, b.shape) else math.inf
        worst = max(worst, size)
        if size > 1 and a.shape == b.shape:  # a changed shape is reported with the layout
            gap = float((a.double() - b.double()).abs().nan_to_num(0, math.inf).max())
            if math.isfinite(size):
                yield f"{name} changed by up to {cell(gap)}, {budgets(size)} times what rounding explains."
            elif b.is_floating_point():
                yield f"{name} changed where one side is NaN or infinite."
            else:
                yield f"{name} changed in {int((a != b).sum()):,} of its {a.numel():,} elements."
    row |= {"values": "changed" if worst > 1 else "rounding" if worst else "identical", "over_budget": worst}


def _no_layers(old: Run, new: Run) -> str:
    if old.layers is None and new.layers is None:
        return "The snapshots have no layers, so only their outputs are compared."
    return f"The {'earlier' if old.layers is None else 'later'} snapshot has no layers, so only outputs are compared."


def _layers(
    row: dict[str, Any], old: Run, new: Run, before: Snapshot, after: Snapshot, budget: float
) -> Iterator[str]:
    """Fill in the first layer that changed, and yield a sentence about it."""
    moved = differences(old.layers or (), new.layers or (), before.tensors, after.tensors, budget)
    changed = [difference for difference in moved if difference.over_budget > 1]
    for difference in changed:
        # A cache that the model returns is one of its outputs, though only summaries of it are stored.
        if difference.layer == ROOT and difference.place.startswith(LEFT_IN):
            row |= {"values": "changed", "over_budget": max(row["over_budget"], difference.over_budget)}
    if changed:
        row["first_layer"] = changed[0].layer
        sentence = f"the first layer that changed is {changed[0].layer}: {changed[0].problem}."
        if moved[0].layer != changed[0].layer:
            sentence += (
                f" Smaller differences, which may have grown into this one, begin in {moved[0].layer}."
            )
        yield sentence
    elif moved and row["values"] == "changed":
        row["first_layer"] = moved[0].layer
        yield f"the first layer that differs is {moved[0].layer}, though its summary is within rounding."


def _layouts(row: dict[str, Any], old: Run, new: Run) -> Iterator[str]:
    row["layout"] = "same"
    for name, was in old.outputs.items():
        now = new.outputs.get(name, was)
        traits = [
            trait for trait in ("dtype", "shape", "device") if getattr(was, trait) != getattr(now, trait)
        ]
        if was.shape == now.shape and _used_strides(was) != _used_strides(now):
            traits.append("strides")
        for trait in traits:
            row["layout"] = "changed"
            yield f"the {trait} of {name} went from {getattr(was, trait)} to {getattr(now, trait)}."


def _used_strides(x: Output) -> list[int]:
    """Return the strides that an address depends on."""
    return [stride for size, stride in zip(x.shape, x.strides, strict=True) if size > 1 and all(x.shape)]


def _judge_speed(row: dict[str, Any], old: Times, new: Times, before: Snapshot, after: Snapshot) -> str:
    """Fill in the speed columns of `row`, and return a note on what limits the verdict."""
    before_ms, after_ms = (statistics.median(_samples_us(times)) / 1000 for times in (old, new))
    row |= {"before_ms": before_ms, "after_ms": after_ms, "speed": "not judged"}
    machines = {
        (times.method, side.index.cpu if times.method == "wall" else side.index.environment.gpu)
        for times, side in ((old, before), (new, after))
    }
    if len(machines) > 1:
        return "The hardware, the threads or the timers differ, so speed is not judged."
    if row["values"] not in ("identical", "rounding"):
        return "Speed is not judged where the answers differ."
    judged = _change(old, new)
    row |= {"noise_ms": judged.noise_us / 1000, "speedup": judged.speedup, "speed": judged.verdict}
    if old.method == "cupti":
        return ""
    share, least_us = DRIFT[old.method]
    note = (
        f"These times include the host's, so the noise is at least {share:.0%} or {least_us:g} µs, "
        "and more where they were unsteady."
    )
    if min(len(old.rounds_us), len(new.rounds_us)) < _FEWEST_PAIRS:
        note += " A busy host can move them by more: alternate the two environments, with save(add=True)."
    return note


def _change(old: Times, new: Times) -> Change:
    """Compare two runs' times. Where the sides alternated, rounds are paired, so that a load on both cancels.

    Pairs of rounds that were not neighbours are as valid, only noisier. The allowance for drift stays, since all
    of a side's rounds may come from one process, and then cannot show how another process would differ.
    """
    before_us, after_us = _samples_us(old), _samples_us(new)
    if len(old.rounds_us) == len(new.rounds_us) >= _FEWEST_PAIRS:
        typical_us = statistics.median(before_us)
        after_us = [typical_us * now / was for was, now in zip(before_us, after_us, strict=True)]
        before_us = [typical_us] * len(after_us)
    return change([_timing(before_us, old)], [_timing(after_us, new)])


def _samples_us(times: Times) -> list[float]:
    """Return each round's median, which shows a load that comes and goes, or the samples of a lone round."""
    return times.rounds_us if len(times.rounds_us) > 1 else times.samples_us


def _timing(samples_us: list[float], times: Times) -> Timing:
    return Timing(tuple(samples_us), times.wall_us, times.wall_us, (), None, times.method, "warm")
