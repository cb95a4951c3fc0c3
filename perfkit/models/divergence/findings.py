"""Collect the scores of a comparison as it runs, whether it compares modules or ONNX nodes."""

import math
from dataclasses import dataclass, field

import torch

from perfkit.checking.evidence import UNTESTED, Evidence, strongest
from perfkit.models.divergence.rounding import Score
from perfkit.models.divergence.suspect import Suspect


@dataclass
class LayerCall:
    """Holds the scores of one call of one layer, over both passes."""

    layer: str
    call: int
    kind: str
    precision: str = ""
    ran_on: set[str] = field(default_factory=set)
    accumulated: float = math.nan
    worst: Score = field(default_factory=Score)
    wrong_in: set[int] = field(default_factory=set)  # the indices of the passes
    random: bool = False
    evidence: Evidence = "none"
    gradient: Score | None = None  # the worst of its inputs' and its weights' gradients

    @property
    def verdict(self) -> str:
        if self.wrong_in:
            return "wrong" if 0 in self.wrong_in else "wrong on new inputs"
        if self.gradient and self.gradient.over_budget > 1:
            return "wrong gradient"
        if self.random:
            return "random"
        return "not tested" if self.evidence in UNTESTED else "ok"


@dataclass
class Findings:
    calls: dict[tuple[str, int], LayerCall] = field(default_factory=dict)  # in the order of return
    notes: list[str] = field(default_factory=list)
    first: LayerCall | None = None
    first_gradient: LayerCall | None = None  # in the order of the backward pass
    suspect: Suspect | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    finished: bool = True
    _first_step: float = math.inf

    def layer_call(self, layer: str, call: int, kind: str) -> LayerCall:
        return self.calls.setdefault((layer, call), LayerCall(layer, call, kind))

    def finish(self, layer_call: LayerCall) -> None:
        self.calls[layer_call.layer, layer_call.call] = self.calls.pop((layer_call.layer, layer_call.call))

    def add_score(self, layer_call: LayerCall, found: Score, pass_index: int, step: int) -> bool:
        """Add a score from a step of a pass. Return True if it is now the earliest fault."""
        layer_call.worst = max(found, layer_call.worst, key=lambda score: (score.over_budget, score.budget))
        layer_call.evidence = strongest([layer_call.evidence, found.evidence])
        if found.over_budget <= 1:
            return False
        layer_call.wrong_in.add(pass_index)
        if earliest := step < self._first_step:
            self.first, self._first_step = layer_call, step
        return earliest

    def add_gradient_score(self, layer_call: LayerCall, found: Score) -> bool:
        """Add a score from the backward pass. Return True if it is the first wrong one."""
        layer_call.gradient = max(found, layer_call.gradient or found, key=lambda score: score.over_budget)
        if is_first := found.over_budget > 1 and self.first_gradient is None:
            self.first_gradient = layer_call
        return is_first

    def unfinished(self, pass_index: int, layer_call: LayerCall, reason: str) -> None:
        self.finished = False
        self.notes.append(
            f"Pass {pass_index + 1} stopped in {layer_call.layer}, where {reason}. The rest is not judged."
        )
