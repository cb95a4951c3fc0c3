"""Compare an ONNX file with a module or with another file, node by node.

The graph is cut at every value that the reference has too. Each piece is fed the reference's values, so
that it answers for itself alone.
"""

import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perfkit.capture.untouched import untouched
from perfkit.device.tf32 import float32_as
from perfkit.models.divergence.anchors import Anchor, find_anchors, trace
from perfkit.models.divergence.backend import Backend, Model, placed, weights
from perfkit.models.divergence.findings import Findings
from perfkit.models.divergence.lanes import ROOT, Lane, hooked, layers_of, tensors_in, twin
from perfkit.models.divergence.rounding import Score, coarsest, distance, fitted, rounded, score
from perfkit.models.runtime import CPU_PROVIDER, NVIDIA_PROVIDERS, open_session, require_onnx

Values = dict[str, Tensor]
# The reference's values at the anchors. Given a precision it rounds, and given values it goes on from those.
Reference = Callable[[Sequence[Any], str | None, Values], Values]

_FLOATS = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # by ONNX's number for the type
_FED = "/fed"


def compare_nodes(reference_model: Model, backend: Backend, passes: Sequence[Sequence[Any]]) -> Findings:
    assert not isinstance(backend.model, nn.Module)
    model, findings = _load(backend.model), Findings()
    whole = open_session(backend.model, backend.provider)
    findings.notes += whole.notes
    findings.device = whole.device
    outputs = [each.name for each in model.graph.output]
    free = _run(model, whole.provider, passes[0])
    precision = _precision(model, reference_model, whole.provider)

    with ExitStack() as stack:
        if isinstance(reference_model, nn.Module):
            anchors, reference = _module(reference_model, model.graph, free, passes[0], stack)
        else:
            anchors, reference = _file(_load(reference_model), model.graph, free, passes[0])
        anchors = {name: anchors[name] for name in free if name in anchors}  # in the graph's order
        if anchors.keys() <= set(outputs) and len(model.graph.node) > 1:
            findings.notes.append("No inner value of the graph matches the reference, so it is judged whole.")
        opened = _cut(model, {name: free[name] for name in anchors})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pieces = open_session(opened, whole.provider, optimize=False, profile_prefix=folder / "nodes")
        root = findings.visit(ROOT, 1, "graph")

        for number, args in enumerate(passes):
            truth = reference(args, None, {})
            sound = reference(args, precision, truth)
            fed = [fitted(truth[name], free[name].dtype) for name in anchors]
            if number == 0:  # a value of the wrong shape is blamed, and cannot be replaced
                misshapen = {name for name in anchors if truth[name].shape != free[name].shape}
            fed = [free[name] if name in misshapen else each for name, each in zip(anchors, fed, strict=True)]
            got = dict(zip(anchors, pieces(*args, *fed), strict=True))
            for step, (name, anchor) in enumerate(anchors.items()):
                visit = findings.visit(anchor.layer, anchor.call, "")
                findings.charge(visit, _score(name, got, truth, sound, precision), number, step)
                if number == 0:
                    visit.accumulated = distance([free[name]], [truth[name]])
                    findings.finish(visit)

            # Cutting the graph stops ONNX Runtime from fusing nodes, so the graph is also judged as it is used.
            got = dict(zip(outputs, whole(*args), strict=True))
            if number == 0:
                root.accumulated = distance(got.values(), [truth[name] for name in outputs])
            if findings.first is None:
                sound = reference(args, precision, {})
                for name in outputs:
                    findings.charge(root, _score(name, got, truth, sound, precision), number, len(anchors))
        events = pieces.end_trace()

    findings.finish(root)
    _place(findings, model.graph, anchors, events, whole.provider, precision)
    return findings


def _score(name: str, got: Values, truth: Values, sound: Values, precision: str) -> Score:
    found = score(got[name], truth[name], sound[name], precision)
    return replace(found, problem=found.problem and f"the ONNX value {name} {found.problem}")


def _place(
    findings: Findings, graph: Any, anchors: dict[str, Anchor], events: Any, provider: str, precision: str
) -> None:
    """Give each row its nodes' op types, and the providers that ONNX Runtime's own trace names for them."""
    ran_on = {
        event["name"].removesuffix("_kernel_time"): event["args"]["provider"]
        for event in events
        if "provider" in event.get("args", {})
    }
    makers = {name: node for node in graph.node for name in node.output}
    for name, anchor in anchors.items():
        visit, waiting, nodes = findings.visits[anchor.layer, anchor.call], [name], {}
        while waiting:
            if (node := makers.get(waiting.pop())) and node.name not in nodes and node.op_type != "Constant":
                nodes[node.name] = node.op_type
                waiting += [each for each in node.input if each not in anchors]
        visit.kind = ", ".join(
            dict.fromkeys(filter(None, [*visit.kind.split(", "), *reversed(nodes.values())]))
        )
        visit.ran_on |= {ran_on[each] for each in nodes if each in ran_on}
    findings.visits[ROOT, 1].ran_on |= set(ran_on.values())
    for visit in findings.visits.values():
        visit.precision = precision
    if provider != CPU_PROVIDER and (strays := [name for name, on in ran_on.items() if on == CPU_PROVIDER]):
        findings.notes.append(
            f"{len(strays)} nodes fell back from {provider} to the CPU, such as {strays[0]}."
        )


def _module(
    module: nn.Module, graph: Any, free: Values, first_args: Sequence[Any], stack: ExitStack
) -> tuple[dict[str, Anchor], Reference]:
    layers = layers_of(module)
    device = [*weights(module), *tensors_in(first_args).values()][0].device
    for setting in (untouched(module, ()), hooked(layers), float32_as("ieee")):
        stack.enter_context(setting)

    def lane(args: Sequence[Any]) -> Lane:
        return Lane("reference", twin(module), placed(args, module), layers, layers, device)

    anchors = find_anchors(graph, free, trace(lane(first_args)), layers)
    names = {anchor.place: name for name, anchor in anchors.items()}

    def reference(args: Sequence[Any], precision: str | None, fed: Values) -> Values:
        values = {}
        with lane(args) as running:
            running.arithmetic.precision = precision
            for step, edge in enumerate(running):
                for path, tensor in edge.tensors.items():
                    if name := names.get((step, path)):
                        values[name] = tensor.to("cpu", copy=True)
                        if name in fed and 0 not in tensor.stride():
                            tensor.data.copy_(fed[name])
        return values

    return anchors, reference


def _file(
    model: Any, graph: Any, free: Values, first_args: Sequence[Any]
) -> tuple[dict[str, Anchor], Reference]:
    onnx, _ = require_onnx()
    values = _run(model, CPU_PROVIDER, first_args)
    outputs = [each.name for each in graph.output]
    if outputs != (wanted := [each.name for each in model.graph.output]):
        raise ValueError(f"The model has the outputs {outputs}, but the reference has {wanted}.")
    anchors = {
        name: Anchor(node.name, 1)
        for node in graph.node
        for name in node.output
        if name in outputs
        or (name in free and name in values and free[name].is_floating_point() and node.op_type != "Constant")
    }

    def reference(args: Sequence[Any], precision: str | None, fed: Values) -> Values:
        if precision is None:
            return _run(model, CPU_PROVIDER, args, anchors)
        coarse = onnx.ModelProto.FromString(model.SerializeToString())
        for weight in coarse.graph.initializer:
            if weight.data_type in _FLOATS:
                held = rounded(torch.tensor(onnx.numpy_helper.to_array(weight)), precision)
                weight.CopyFrom(onnx.numpy_helper.from_array(held.numpy(), weight.name))
        wanted = list(fed) or outputs
        session = open_session(_cut(coarse, fed, wanted), optimize=False)
        results = session(*(rounded(each, precision) for each in (*args, *fed.values())))
        return {name: rounded(each, precision) for name, each in zip(wanted, results, strict=True)}

    return anchors, reference


def _load(path: Any) -> Any:
    onnx, _ = require_onnx()
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no ONNX file at {path}.")
    try:
        model = onnx.load(path, format="protobuf")
    except import_module("google.protobuf.message").DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file.") from error
    if not model.graph.node:
        raise ValueError(f"{path} holds no ONNX nodes.")
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def _precision(model: Any, reference: Model, provider: str) -> str:
    graph = model.graph
    types = [each.data_type for each in graph.initializer] + [
        e.type.tensor_type.elem_type for e in graph.input
    ]
    precision = coarsest([*map(_FLOATS.get, types), *(each.dtype for each in weights(reference))])
    return "tf32" if precision == "float32" and provider in NVIDIA_PROVIDERS else precision


def _run(model: Any, provider: str, args: Sequence[Any], wanted: Collection[str] = ()) -> Values:
    """The `wanted` values of a run left to itself. By default, every tensor that a node makes."""
    names = list(wanted) or [name for node in model.graph.node for name in node.output if name]
    session = open_session(_cut(model, {}, names), provider, optimize=False)
    arrays = zip(names, session.session.run(None, session.feed(args)), strict=True)
    return {name: torch.as_tensor(each) for name, each in arrays if _is_numeric(each)}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"  # not a sequence, and not text


def _cut(model: Any, at: Values, outputs: Collection[str] = ()) -> bytes:
    """A model that gives out the values `at`, and whose nodes read a further input in the place of each."""
    onnx, _ = require_onnx()
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    for node in graph.node:
        node.input[:] = [name + _FED if name in at else name for name in node.input]
    for name, like in at.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(like.numpy().dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name + _FED, dtype, [None] * like.dim()))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs or at)
    return bytes(model.SerializeToString())
