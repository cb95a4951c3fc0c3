"""What a comparison gathers as it goes, whether of modules or of ONNX nodes."""

import math
from dataclasses import dataclass, field

import torch

from perfkit.checking.evidence import UNTESTED, Evidence, strongest
from perfkit.models.divergence.rounding import Score
from perfkit.models.divergence.suspect import Suspect


@dataclass
class Visit:
    """One call of one layer, over both passes."""

    layer: str
    call: int
    kind: str
    precision: str = ""
    ran_on: set[str] = field(default_factory=set)
    accumulated: float = math.nan
    worst: Score = field(default_factory=Score)
    wrong_in: set[int] = field(default_factory=set)  # the passes
    random: bool = False
    evidence: Evidence = "none"

    @property
    def verdict(self) -> str:
        if self.wrong_in:
            return "wrong" if 0 in self.wrong_in else "wrong on new inputs"
        if self.random:
            return "random"
        return "not tested" if self.evidence in UNTESTED else "ok"


@dataclass
class Findings:
    visits: dict[tuple[str, int], Visit] = field(default_factory=dict)  # in the order of their results
    notes: list[str] = field(default_factory=list)
    first: Visit | None = None
    suspect: Suspect | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    finished: bool = True
    _first_step: float = math.inf

    def visit(self, layer: str, call: int, kind: str) -> Visit:
        return self.visits.setdefault((layer, call), Visit(layer, call, kind))

    def finish(self, visit: Visit) -> None:
        self.visits[visit.layer, visit.call] = self.visits.pop((visit.layer, visit.call))

    def charge(self, visit: Visit, found: Score, number: int, step: int) -> bool:
        """Add a score from a step of the pass `number`. True if this is now the earliest fault."""
        visit.worst = max(found, visit.worst, key=lambda each: (each.over_budget, each.budget))
        visit.evidence = strongest([visit.evidence, found.evidence])
        if found.over_budget <= 1:
            return False
        visit.wrong_in.add(number)
        if earliest := step < self._first_step:
            self.first, self._first_step = visit, step
        return earliest

    def unfinished(self, number: int, visit: Visit, reason: str) -> None:
        self.finished = False
        self.notes.append(
            f"Pass {number + 1} stopped in {visit.layer}, where {reason}. The rest is not judged."
        )
