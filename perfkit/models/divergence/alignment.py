"""Find the layers at which two modules can be held against each other."""

import difflib
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from perfkit.checking.tensors import sample
from perfkit.models.divergence.lanes import ROOT, Lane, layers_of
from perfkit.plumbing import torch_internals


@dataclass
class Survey:
    """A run left to itself: its edges with their inputs' shapes, and a sample of each layer's result."""

    edges: list[tuple[str, bool, Any]] = field(default_factory=list)
    samples: dict[tuple[str, int], dict[str, Tensor]] = field(default_factory=dict)


def matching_layers(model: nn.Module, wanted: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The layers that the reference has too, looking through any wrappers round the whole model."""
    best: dict[str, nn.Module] = {}
    while True:
        layers = {name: module for name, module in layers_of(model).items() if name in wanted}
        best = max(best, layers, key=len)
        children = dict(model.named_children())
        if len(children) != 1 or torch_internals.COMPILED_CHILD in children:
            return best
        (model,) = children.values()


def survey_of(lane: Lane) -> Survey:
    survey, calls = Survey(), Counter[str]()
    with lane:
        for edge in lane:
            shapes = tuple(each.shape for each in edge.tensors.values()) if edge.entering else None
            survey.edges.append((*edge.key, shapes))
            if not edge.entering:
                calls[edge.name] += 1
                survey.samples[edge.name, calls[edge.name]] = {
                    path: (each if edge.name == ROOT else sample(each)).to("cpu", copy=True)
                    for path, each in edge.tensors.items()
                }
    return survey


def common_layers(expected: Survey, found: Survey) -> tuple[set[str], set[str]]:
    """The layers that both runs call in one order and on the same shapes, and those that call no other."""
    stops = {name for name, _, _ in expected.edges} & {name for name, _, _ in found.edges}
    # A result with no dense tensor in it, such as a nested one, can be judged only further on.
    stops -= {name for (name, _), tensors in expected.samples.items() if not tensors}
    while True:
        a, b = ([edge for edge in survey.edges if edge[0] in stops] for survey in (expected, found))
        if a == b:
            break
        for tag, i, j, k, m in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
            if tag != "equal":
                stops -= {name for name, _, _ in a[i:j] + b[k:m]}
    callers = {name for (name, entering, _), after in pairwise(a) if entering and after[1]}
    return stops - {ROOT}, stops - callers - {ROOT}
