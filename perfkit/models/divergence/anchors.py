"""Find a module's inputs and outputs among the values of the ONNX graph that it was exported to."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from perfkit.models.divergence.lanes import ROOT, Lane

Place = tuple[int, str]  # the number of an edge in the reference's run, and a tensor's path at that edge


@dataclass(frozen=True)
class Anchor:
    """A value of the graph that the reference has too. `layer` answers for the nodes that lead up to it."""

    layer: str
    call: int
    place: Place = (0, "")


@dataclass(eq=False)
class Call:
    name: str
    number: int
    caller: "Call | None"
    scopes: set[str]
    inputs: dict[Place, Any]  # shapes
    outputs: dict[Place, Any] = field(default_factory=dict)
    leaf: bool = True


def trace(lane: Lane) -> list[Call]:
    """The reference's calls, in the order in which they return."""
    stack, calls, counts = [Call(ROOT, 1, None, set(), {}, leaf=False)], [], Counter[str]()
    with lane:
        for step, edge in enumerate(lane):
            shapes = {(step, path): each.shape for path, each in edge.tensors.items()}
            if edge.entering:
                counts[edge.name] += 1
                stack[-1].leaf = False
                stack.append(Call(edge.name, counts[edge.name], stack[-1], {edge.name}, shapes))
            else:
                stack[-1].outputs = shapes
                calls.append(stack.pop())
    return calls


def find_anchors(
    graph: Any, values: dict[str, Tensor], calls: list[Call], layers: dict[str, nn.Module]
) -> dict[str, Anchor]:
    """Pair what crosses the edge of a module's nodes with what crosses the module's, if the shapes agree."""
    nodes: dict[str, set[int]] = defaultdict(set)
    readers: dict[str, set[int]] = defaultdict(set)
    for index, node in enumerate(graph.node):
        for scope in _scopes(node, layers):
            nodes[scope].add(index)
        for name in node.input:
            readers[name].add(index)
    outputs = [each.name for each in graph.output]
    for name in outputs:
        readers[name].add(-1)
    made = [(index, name) for index, node in enumerate(graph.node) for name in node.output if name in values]
    made = [(index, name) for index, name in made if values[name].is_floating_point()]

    by_layer: dict[str, list[Call]] = defaultdict(list)
    for call in _folded(calls[:-1], nodes, layers):
        by_layer[call.name].append(call)
    leaving: dict[str, Anchor] = {}
    entering: dict[str, Anchor] = {}
    for same in by_layer.values():
        inside = set().union(*(nodes[scope] for scope in same[0].scopes))
        exits = [name for index, name in made if index in inside and readers[name] - inside]
        entries = [name for index, name in made if index not in inside and readers[name] & inside]
        results = [(Anchor(c.name, c.number, at), shape) for c in same for at, shape in c.outputs.items()]
        leaving = _pair(exits, results, values) | leaving  # the innermost module keeps a value
        if same[0].leaf:
            given = [
                (Anchor(c.caller.name, c.caller.number, at), shape)
                for c in same
                for at, shape in c.inputs.items()
                if c.caller
            ]
            entering = _pair(entries, given, values) | entering
    if len(outputs) != len(calls[-1].outputs):
        raise ValueError(
            f"The ONNX model has the outputs {outputs}, but the module gives {len(calls[-1].outputs)}."
        )
    ends = {name: Anchor(ROOT, 1, at) for name, at in zip(outputs, calls[-1].outputs, strict=True)}
    return ends | entering | leaving


def _pair(
    names: list[str], wanted: Sequence[tuple[Anchor, Any]], values: dict[str, Tensor]
) -> dict[str, Anchor]:
    shapes = [shape for _, shape in wanted]
    names = [name for name in names if values[name].shape in shapes]
    if [values[name].shape for name in names] != shapes:
        return {}
    return {name: anchor for name, (anchor, _) in zip(names, wanted, strict=True)}


def _folded(calls: list[Call], nodes: dict[str, set[int]], layers: dict[str, nn.Module]) -> list[Call]:
    """Exporters fold a batch norm into the layer before it, so the two count as that one."""
    kept: list[Call] = []
    for call in calls:
        norm = isinstance(layers[call.name], nn.modules.batchnorm._BatchNorm)
        last = next((each for each in reversed(kept) if each.leaf), None)
        if norm and last and not (nodes[call.name] and nodes[last.name] - nodes[call.name]):
            last.scopes.add(call.name)
            last.outputs = call.outputs
            for between in kept[kept.index(last) + 1 :]:  # their result is no longer in the graph
                between.outputs = {}
        else:
            kept.append(call)
    return kept


def _scopes(node: Any, layers: Collection[str]) -> list[str]:
    """The modules that a node came from. torch's two exporters record them differently."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return [name for name in ast.literal_eval(entry.value)[:-1] if name in layers]
    scopes = [""]
    for part in node.name.split("/")[1:-1]:  # as in /layer1/layer1.0/relu_1/Relu
        outer = scopes[-1].split(".") if scopes[-1] else []
        names = (
            ".".join([*outer[:kept], each])
            for each in (part, re.sub(r"_\d+$", "", part))
            for kept in range(len(outer), -1, -1)
        )
        scopes += [name for name in names if name in layers][:1]
    return scopes[1:]
