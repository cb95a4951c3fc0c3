"""`Stress`, the result of `stress`, and the `Finding`s in it."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from perfkit.cases import describe
from perfkit.plumbing.display import Result, Table, Verdict, View
from perfkit.plumbing.words import first_few, first_sentences, plural

COLUMNS = ["variant", "kind", "input", "case", "dtype", "outcome", "message"]
FAILURES = ("wrong", "crashed")
_OUTCOMES = ["right", *FAILURES, "refused", "reference fails", "not judged", "not tried", "no time"]


@dataclass(frozen=True, repr=False)
class Finding(Result):
    """One kind of input that breaks one variant. `case` is the smallest that was found, and `test` is Python."""

    variant: str
    kind: str
    input: str
    case: dict[str, object]
    dtype: str
    outcome: str  # "wrong" or "crashed"
    message: str
    test: str

    @property
    def headline(self) -> str:
        verb = "is wrong" if self.outcome == "wrong" else "crashes"
        message = first_sentences(self.message, "the finding's message")
        case = f"{describe(self.case)} {self.dtype}".strip()
        return f"{self.variant} {verb} on {self.input} ({case}). {message}"

    def _view(self) -> View:
        return View(self.headline, body=[self.test])


@dataclass(frozen=True, eq=False, repr=False)
class Stress(Verdict):
    """The result of `stress`. It is true if nothing was found, and each variant was right on some hard input.

    `df` has a row for each variant and input, with those that were not tried. `notes` are sentences.
    """

    findings: list[Finding]
    df: pd.DataFrame
    notes: list[str]
    variants: list[str]

    @property
    def passed(self) -> bool:
        return not self.findings and not self._untested

    @property
    def _untested(self) -> list[str]:
        right = self.df[(self.df["outcome"] == "right") & (self.df["kind"] != "plain")]
        return [name for name in self.variants if name not in set(right["variant"])]

    @property
    def headline(self) -> str:
        counts = Counter(self.df.loc[self.df["kind"] != "plain", "outcome"])
        late = f" There was no time for {counts['no time']:,} more." if counts["no time"] else ""
        unsure = (
            f" {plural(counts['not judged'], 'check')} could not be judged." if counts["not judged"] else ""
        )
        if self.findings:
            kinds = ", ".join(dict.fromkeys(finding.kind for finding in self.findings))
            return f"FAILED: {plural(len(self.findings), 'finding')} ({kinds})."
        if self._untested:
            why = self.df[self.df["variant"].isin(self._untested) & (self.df["message"] != "")]["message"]
            return " ".join(
                [f"Nothing was tested: {first_few(self._untested)} ran on no hard input.", *why[:1]]
            )
        return f"Passed: right in {plural(counts['right'], 'check')} on hard inputs.{unsure}{late}"

    def _view(self) -> View:
        counts = pd.crosstab(self.df["kind"], self.df["outcome"])
        counts = counts.loc[self.df["kind"].unique(), [name for name in _OUTCOMES if name in counts]]
        table = Table(counts.rename_axis(columns=None).reset_index())
        headlines = [finding.headline for finding in self.findings]
        return View(
            self.headline, headlines, [table, *(finding.test for finding in self.findings)], self.notes
        )
