"""Find the layers at which two modules can be compared."""

import difflib
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from perfkit.checking.primitives import sample
from perfkit.models.divergence.stepping import ROOT, SteppedRun, layers_of
from perfkit.plumbing import torch_internals


@dataclass
class RunLog:
    """Records an undisturbed run: each boundary with its inputs' shapes, and a sample of each layer's output."""

    boundaries: list[tuple[str, bool, Any]] = field(default_factory=list)
    samples: dict[tuple[str, int], dict[str, Tensor]] = field(default_factory=dict)

    @property
    def layers(self) -> set[str]:
        return {name for name, _, _ in self.boundaries} - {ROOT}


def matching_layers(model: nn.Module, wanted: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the layers that the reference has too, looking through any wrappers around the whole model."""
    best: dict[str, nn.Module] = {}
    while True:
        layers = {name: module for name, module in layers_of(model).items() if name in wanted}
        best = max(best, layers, key=len)
        children = dict(model.named_children())
        if len(children) != 1 or torch_internals.COMPILED_CHILD in children:
            return best
        (model,) = children.values()


def log_run(run: SteppedRun) -> RunLog:
    log, calls = RunLog(), Counter[str]()
    with run:
        for boundary in run:
            name, tensors = boundary.name, boundary.tensors
            shapes = tuple(tensor.shape for tensor in tensors.values()) if boundary.entering else None
            log.boundaries.append((*boundary.key, shapes))
            if not boundary.entering:
                calls[name] += 1
                log.samples[name, calls[name]] = {
                    path: (tensor if name == ROOT else sample(tensor)).to("cpu", copy=True)
                    for path, tensor in tensors.items()
                }
    return log


def common_layers(reference: RunLog, model: RunLog) -> tuple[set[str], set[str]]:
    """Return the layers that both runs call in the same order and on the same shapes, and the leaves among them."""
    stops = reference.layers & model.layers | {ROOT}
    # An output with no dense tensor in it, such as a nested tensor, can be compared only further on.
    stops -= {name for (name, _), tensors in reference.samples.items() if not tensors}
    while True:
        a, b = ([step for step in log.boundaries if step[0] in stops] for log in (reference, model))
        if a == b:
            break
        for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
            if tag != "equal":
                stops -= {name for name, _, _ in a[i:j] + b[k:m]}
    callers = {name for (name, entering, _), after in pairwise(a) if entering and after[1]}
    return stops - {ROOT}, stops - callers - {ROOT}
