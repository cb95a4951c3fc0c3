"""Find a module's inputs and outputs among the values of the ONNX graph that it was exported to."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from perfkit.models.divergence.stepping import ROOT, SteppedRun
from perfkit.plumbing.torch_internals import BatchNorm

Place = tuple[int, str]  # the index of a boundary in the reference's run, and a tensor's path there


@dataclass(frozen=True)
class CutPoint:
    """Marks a value of the graph that the reference has too. The nodes that lead up to it belong to `layer`."""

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


def module_calls(run: SteppedRun) -> list[Call]:
    """Return the reference's calls, in the order in which they return."""
    stack, calls, counts = [Call(ROOT, 1, None, set(), {}, leaf=False)], [], Counter[str]()
    with run:
        for step, boundary in enumerate(run):
            shapes = {(step, path): tensor.shape for path, tensor in boundary.tensors.items()}
            if boundary.entering:
                counts[boundary.name] += 1
                stack[-1].leaf = False
                stack.append(Call(boundary.name, counts[boundary.name], stack[-1], {boundary.name}, shapes))
            else:
                stack[-1].outputs = shapes
                calls.append(stack.pop())
    return calls


def find_cut_points(
    graph: Any, values: dict[str, Tensor], calls: list[Call], layers: dict[str, nn.Module]
) -> dict[str, CutPoint]:
    """Match the values that enter and leave a module's nodes with its inputs and outputs, if the shapes agree."""
    nodes: dict[str, set[int]] = defaultdict(set)
    readers: dict[str, set[int]] = defaultdict(set)
    for index, node in enumerate(graph.node):
        for scope in _scopes(node, layers):
            nodes[scope].add(index)
        for name in node.input:
            readers[name].add(index)
    outputs = [output.name for output in graph.output]
    for name in outputs:
        readers[name].add(-1)
    floating = {name for name, value in values.items() if value.is_floating_point()}
    produced = [(i, name) for i, node in enumerate(graph.node) for name in node.output if name in floating]

    by_layer: dict[str, list[Call]] = defaultdict(list)
    for call in _folded(calls[:-1], nodes, layers):
        by_layer[call.name].append(call)
    leaving: dict[str, CutPoint] = {}
    entering: dict[str, CutPoint] = {}
    for repeats in by_layer.values():
        inside = set().union(*(nodes[scope] for scope in repeats[0].scopes))
        exits = [name for index, name in produced if index in inside and readers[name] - inside]
        entries = [name for index, name in produced if index not in inside and readers[name] & inside]
        results = [
            (CutPoint(c.name, c.number, at), shape) for c in repeats for at, shape in c.outputs.items()
        ]
        leaving = _pair(exits, results, values) | leaving  # the innermost module keeps a value
        if repeats[0].leaf:
            given = [
                (CutPoint(c.caller.name, c.caller.number, at), shape)
                for c in repeats
                for at, shape in c.inputs.items()
                if c.caller
            ]
            entering = _pair(entries, given, values) | entering
    if len(outputs) != len(calls[-1].outputs):
        raise ValueError(
            f"The ONNX model has the outputs {outputs}, but the module gives {len(calls[-1].outputs)}."
        )
    ends = {name: CutPoint(ROOT, 1, at) for name, at in zip(outputs, calls[-1].outputs, strict=True)}
    return ends | entering | leaving


def _pair(
    names: list[str], wanted: Sequence[tuple[CutPoint, Any]], values: dict[str, Tensor]
) -> dict[str, CutPoint]:
    shapes = [shape for _, shape in wanted]
    names = [name for name in names if values[name].shape in shapes]
    if [values[name].shape for name in names] != shapes:
        return {}
    return {name: point for name, (point, _) in zip(names, wanted, strict=True)}


def _folded(calls: list[Call], nodes: dict[str, set[int]], layers: dict[str, nn.Module]) -> list[Call]:
    """Merge each batch norm with the layer before it, where the exporter has folded the two together."""
    kept: list[Call] = []
    for call in calls:
        norm = isinstance(layers[call.name], BatchNorm)
        last = next((earlier for earlier in reversed(kept) if earlier.leaf), None)
        if norm and last and not (nodes[call.name] and nodes[last.name] - nodes[call.name]):
            last.scopes.add(call.name)
            last.outputs = call.outputs
            for between in kept[kept.index(last) + 1 :]:  # their result is no longer in the graph
                between.outputs = {}
        else:
            kept.append(call)
    return kept


def _scopes(node: Any, layers: Collection[str]) -> list[str]:
    """Return the modules that a node came from. torch's two exporters record them differently."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return [name for name in ast.literal_eval(entry.value)[:-1] if name in layers]
    scopes = [""]
    for part in node.name.split("/")[1:-1]:  # as in /layer1/layer1.0/relu_1/Relu
        outer = scopes[-1].split(".") if scopes[-1] else []
        names = (
            ".".join([*outer[:kept], inner])
            for inner in (part, re.sub(r"_\d+$", "", part))
            for kept in range(len(outer), -1, -1)
        )
        scopes += [name for name in names if name in layers][:1]
    return scopes[1:]
