"""The one case and pass whose explanations a report, or the explorer, shows."""

import math
from dataclasses import dataclass

from perfkit.cases import describe
from perfkit.compare import Comparison, Pair
from perfkit.explain import Explanation, SideBySide
from perfkit.explain.side_by_side import has_launches
from perfkit.plumbing.words import clipped
from perfkit.report.explanations import plot_explanations
from perfkit.report.markdown import Line, Section, code, table, text
from perfkit.report.style import Plot, case_name
from perfkit.results import Row
from perfkit.results.explained import why_unexplained

_MOST_FINDINGS = 3  # of each version
_MOST_NOTES = 4


@dataclass(frozen=True)
class Why:
    """One pass of a pair. At least one of its rows has an explanation of that pass."""

    pair: Pair
    phase: str
    names: tuple[str, str]  # of the rows before and after

    @property
    def rows(self) -> dict[str, Row]:
        sides = zip(self.names, (self.pair.before, self.pair.after), strict=True)
        return {name: row for name, row in sides if row}

    @property
    def versions(self) -> dict[str, Explanation]:
        rows = self.rows.items()
        return {name: row.explanations[self.phase] for name, row in rows if self.phase in row.explanations}

    @property
    def doubted(self) -> list[str]:
        """The names of the versions that are wrong or unchecked."""
        return [name for name in self.versions if self.rows[name].status != "ok"]

    @property
    def side_by_side(self) -> SideBySide | None:
        """Both versions, if they are right and their numbers can be compared."""
        if len(self.versions) < 2 or self.doubted:
            return None
        both = SideBySide(self.versions)
        return None if both.mismatch else both

    @property
    def place(self) -> str:
        row = self.pair.row
        return f"{self.phase} pass of {case_name(row.label, describe(row.case))} in {row.dtype}"

    @property
    def headline(self) -> str:
        if self.doubted:
            name = self.doubted[-1]
            return f"{name} is {self.rows[name].status}, so it is credited with nothing."
        if both := self.side_by_side:
            change = self.pair.changes.get(self.phase)
            is_noise = change is not None and change.verdict == "inconclusive"
            return both.headline + (" The change in time is within the noise." if is_noise else "")
        launching = [name for name, version in self.versions.items() if has_launches(version)]
        if len(launching) == 2:
            return SideBySide(self.versions).mismatch
        name = (launching or list(self.versions))[-1]
        return f"{name}: {self.versions[name].headline}"

    @property
    def sentences(self) -> list[str]:
        """Each version's findings, or what it has in their place, and then any notes on what is missing."""
        found = []
        for name, row in self.rows.items():
            if (version := self.versions.get(name)) is None:
                found.append(why_unexplained(row, name, self.phase))
            elif version.level == "emulator" and not version.emulated:
                found.append(f"{name}: This pass launches no pk.Kernel, so explaining it needs a GPU.")
            else:
                label = name if row.status == "ok" else f"{name} ({row.status})"
                findings = list(map(str, version.findings))
                found += [f"{label}: {words}" for words in findings[:_MOST_FINDINGS] or [version.headline]]
                if more := len(findings[_MOST_FINDINGS:]):
                    found.append(f"{label}: {more} more are in its explanation's findings.")
        notes = dict.fromkeys(note for version in self.versions.values() for note in version.notes)
        return found + list(notes)[:_MOST_NOTES]

    def plot(self) -> Plot:
        return plot_explanations(self.versions, self.headline, f"The {self.place}.")


def chosen_why(comparison: Comparison) -> Why | None:
    """Return the explained pass that gained or lost most, or None if no row is explained."""
    candidates = [
        Why(pair, phase, _names(comparison, pair))
        for pair in comparison.pairs
        for phase in ("forward", "backward")
        if pair.gated and any(row and phase in row.explanations for row in (pair.before, pair.after))
    ]
    return max(candidates, key=_interest, default=None)


def why_section(why: Why) -> Section:
    """Return the report's section, which needs no figure."""
    items = []
    if both := why.side_by_side:
        lines: list[Line] = [[text(cell, 120) for cell in line] for line in both.table.to_numpy().tolist()]
        # Users' names cannot be headings, which `table` rewords.
        counters = table(
            "", ["what", "before", "after", "change"], ([line] for line in lines), "results.json"
        )
        items += ["\n".join([counters.head, *counters.items, ""])] if counters else []
    items += [f"- {_prose(sentence)}" for sentence in why.sentences]
    head = f"**The {text(why.place, 240)}.** {text(why.headline, 500)}"
    if both:
        head += f" Below, {code(why.names[0], 80)} is before and {code(why.names[1], 80)} is after."
    sources = dict.fromkeys(version.provenance for version in why.versions.values())
    note = " ".join(text(source, 400) for source in sources)
    return Section("Why", items, len(items), "results.json", f"{head}\n", note)


def _prose(sentence: str) -> str:
    """Return a finding as Markdown, in which the line of code that it quotes stays in one piece."""
    before, _, rest = sentence.partition(", `")
    quoted, found, after = rest.rpartition("`, ")
    return f"{text(before, 400)}, {code(quoted)}, {text(after, 600)}" if found else text(sentence, 900)


def _names(comparison: Comparison, pair: Pair) -> tuple[str, str]:
    old, new = (clipped(row.variant, 60) if row else "" for row in (pair.before, pair.after))
    if comparison.before is comparison.after and old != new:
        return old, new
    return f"{old} before".strip(), f"{new} after".strip()


def _interest(why: Why) -> tuple[bool, float, bool, int]:
    """Rank by the ratio of the times, or in the emulator of the counts. What cannot be compared comes last."""
    versions = why.versions.values()
    costs = [math.log1p(_cost(version)) for version in versions] if why.side_by_side else []
    change = abs(costs[0] - costs[1]) if costs else 0
    has_any = any(map(has_launches, versions))
    return bool(costs), change, has_any, sum(len(version.findings) for version in versions)


def _cost(version: Explanation) -> float:
    if version.timing:
        return 1e3 * version.timing.device_us
    return sum(
        line.sectors + line.wavefronts + line.atomics for launch in version.emulated for line in launch.lines
    )
