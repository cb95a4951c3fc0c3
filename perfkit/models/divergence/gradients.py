"""Judge the backward pass of a comparison, one layer at a time.

The forward pass cuts the three runs' autograd graphs at each module boundary. The pieces are then differentiated
from the last to the first, and each is fed the reference's gradient. So a wrong gradient does not spread to the
layers before it, and each weight's gradient is dropped as soon as it has been scored.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.primitives import accumulator, finite, norm
from perfkit.checking.tensors import Noise
from perfkit.device.tf32 import float32_as
from perfkit.models.divergence.findings import Findings, LayerCall
from perfkit.models.divergence.rounding import BackwardArithmetic, Score, score
from perfkit.models.divergence.stepping import ROOT, Boundary, SteppedRun, cut
from perfkit.plumbing import torch_internals
from perfkit.plumbing.words import first_few


@dataclass(frozen=True, eq=False)
class _Source:
    """Stands for a weight or a boundary's tensor in all three runs. A gradient stops there."""

    name: str
    is_weight: bool = False


@dataclass
class _Piece:
    """Holds one run's graph, from a boundary back to the weights and to earlier boundaries."""

    outputs: dict[_Source, Any]  # gradient edges, which a later op in place does not move
    leaves: list[Tensor]
    is_shared: bool  # whether an earlier piece needs some of its nodes


@dataclass
class _Step:
    call: LayerCall
    precision: str
    inputs: Any  # of the call
    pieces: list[_Piece]  # of the model, the reference and the rounded reference


class Backward:
    """Collects the pieces of the graphs of three runs: the model, the reference and the rounded reference."""

    def __init__(self, runs: Sequence[SteppedRun], findings: Findings) -> None:
        self._runs, self._findings = runs, findings
        self._steps: list[_Step] = []
        self._nodes: set[Any] = set()
        self._upstream: dict[_Source, Tensor] = {}  # the reference's gradients
        self._sources: list[dict[Tensor, _Source]] = [{} for _ in runs]
        self._noise = Noise(0, stream=3)
        self._match_weights()
        for path in runs[1].inputs:
            source = _Source(f"its argument {path}")
            for run, sources in zip(runs, self._sources, strict=True):
                sources[run.inputs[path]] = source

    def _match_weights(self) -> None:
        """Pair the weights by name and shape. A tied weight has several names, and is scored at each use."""
        model, reference, _ = self._runs
        names = {id(module): name for name, module in model.model.named_modules()}
        wrapper = next((names[id(layer)].removesuffix(name) for name, layer in model.layers.items()), "")
        own = {
            name.removeprefix(wrapper).replace(f"{torch_internals.COMPILED_CHILD}.", ""): weight
            for name, weight in model.model.named_parameters(remove_duplicate=False)
        }
        unmatched = []
        for name, weight in reference.model.named_parameters(remove_duplicate=False):
            name = name.replace(f"{torch_internals.COMPILED_CHILD}.", "")
            if weight.requires_grad and name in own and own[name].shape == weight.shape:
                source = self._sources[0].get(own[name]) or self._sources[1].get(weight)
                source = source or _Source(name, is_weight=True)
                for sources, tensor in zip(self._sources, (own[name], weight, weight), strict=True):
                    sources[tensor] = source
            elif weight.requires_grad:
                unmatched.append(name)
        if unmatched:
            self._findings.notes.append(
                f"The model has no weight like {first_few(unmatched)}, so those gradients are not judged."
            )

    def cut_at(
        self,
        boundaries: Sequence[Boundary],
        pairings: Sequence[Mapping[str, str]],
        call: LayerCall,
        precision: str,
        inputs: Any,
    ) -> None:
        """Cut the graphs where the runs have paused. `pairings` give each run's path for each of the reference's."""
        found = [boundary.tensors for boundary in boundaries]
        edges: list[dict[_Source, Any]] = [{} for _ in boundaries]
        made: dict[tuple[int, ...], list[Tensor]] = {}  # a tensor that is given twice stays one tensor
        boundary = boundaries[1]
        for path, truth in found[1].items():
            if truth.grad_fn is None or not all(path in paths for paths in pairings):
                continue
            trio = [own[paths[path]] for own, paths in zip(found, pairings, strict=True)]
            if any(x.shape != truth.shape or not x.is_floating_point() for x in trio):
                continue
            if (key := tuple(map(id, trio))) not in made:
                name = "its input" if boundary.entering else f"the output of {boundary.name}"
                source, made[key] = _Source(name), []
                for x, sources, outputs in zip(trio, self._sources, edges, strict=True):
                    if x.requires_grad:  # it does not if the model's layer has lost the graph
                        outputs[source] = torch.autograd.graph.get_gradient_edge(x), x.dtype, x.device
                    leaf, alias = cut(x)
                    sources[leaf] = source
                    made[key].append(alias)
                if boundary.name == ROOT:
                    self._upstream[source] = self._noise.normal(truth, accumulator(truth.dtype))
            for run, paths, alias in zip(self._runs, pairings, made[key], strict=True):
                run.replacements[paths[path]] = alias
        self._steps.append(_Step(call, precision, inputs, [self._piece(outputs) for outputs in edges]))

    def _piece(self, outputs: dict[_Source, Any]) -> _Piece:
        leaves: dict[Tensor, None] = {}
        nodes = set()
        waiting = [edge.node for edge, _, _ in outputs.values()]
        while waiting:
            node = waiting.pop()
            if (leaf := torch_internals.leaf_of(node)) is not None:
                leaves[leaf] = None
            elif node is not None and node not in nodes:
                nodes.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        is_shared = not self._nodes.isdisjoint(nodes)
        self._nodes |= nodes
        return _Piece(outputs, list(leaves), is_shared)

    def judge(self) -> Any:
        """Score every piece. Return the inputs of the first layer whose gradient is wrong, if there is one."""
        first_inputs = None
        self._nodes.clear()
        while self._steps:
            step = self._steps.pop()
            upstream = {
                key: self._upstream.pop(key) for key in step.pieces[1].outputs if key in self._upstream
            }
            if not upstream:
                continue
            # A backward pass is linear, so this does what a loss scale does: it keeps float16 in range.
            peak = max((float(finite(x).abs().max()) for x in upstream.values() if x.numel()), default=0)
            scale = 2.0 ** min(-math.frexp(peak)[1], 100)
            got = self._differentiate(0, step, upstream, scale)
            with float32_as("ieee"):
                truth, coarse = (self._differentiate(run, step, upstream, scale) for run in (1, 2))
            for source in truth | got if not step.call.random else ():
                found = _score(source, got.get(source), truth.get(source), coarse.get(source), step.precision)
                if found and self._findings.add_gradient_score(step.call, found):
                    first_inputs = step.inputs
            for source, gradient in truth.items():
                if not source.is_weight:
                    gradient = gradient.to(accumulator(gradient.dtype)) / scale
                    self._upstream[source] = gradient + self._upstream.get(source, 0)
        return first_inputs

    def _differentiate(
        self, run: int, step: _Step, upstream: dict[_Source, Tensor], scale: float
    ) -> dict[_Source, Tensor]:
        piece, sources = step.pieces[run], self._sources[run]
        leaves = [leaf for leaf in piece.leaves if leaf in sources]
        outputs = {source: output for source, output in piece.outputs.items() if source in upstream}
        if not (leaves and outputs):
            return {}
        # Each run gets its own copy, since a kernel may write to the gradient that it is given.
        given = [
            (upstream[source] * scale).to(device, dtype) for source, (_, dtype, device) in outputs.items()
        ]
        edges = [edge for edge, _, _ in outputs.values()]
        try:
            with (
                torch.autocast(self._runs[run].device.type, enabled=False),
                BackwardArithmetic(step.precision) if run == 2 else nullcontext(),
            ):
                results = torch.autograd.grad(edges, leaves, given, piece.is_shared, allow_unused=True)
        except Exception as error:
            error.add_note(
                f"This came from the {self._runs[run].role}, in the backward pass of {step.call.layer}."
            )
            raise
        gradients: dict[_Source, Tensor] = {}
        for leaf, result in zip(leaves, results, strict=True):
            if result is not None:
                source, result = sources[leaf], result.to_dense()
                gradients[source] = gradients[source] + result if source in gradients else result
        return gradients


def _score(
    source: _Source, got: Tensor | None, truth: Tensor | None, coarse: Tensor | None, precision: str
) -> Score | None:
    """Score one gradient, and say so if it is missing, zero or only scaled. Return None if both are zero."""
    is_missing = got is None
    if truth is None:
        assert got is not None
        truth = torch.zeros_like(got)
    got, coarse = torch.zeros_like(truth) if got is None else got, truth if coarse is None else coarse
    found = score(got, truth, coarse, precision)
    if found.over_budget <= 1:
        return found if found.budget and found.evidence == "values" else None
    problem = found.problem
    if not got.any():
        problem = "is missing" if is_missing else "is zero"
    elif not truth.any():
        problem = "is not zero, as the reference's is"
    elif math.isfinite(found.over_budget):
        got = got.to(truth.device)
        factor = float((got.double() * truth).sum() / norm(truth) ** 2)
        if factor and score(got / factor, truth, coarse, precision).over_budget <= 1:
            problem = f"is {factor:.4g} times the reference's"
    return replace(found, problem=f"its gradient for {source.name} {problem}")
