"""Compare an ONNX file with a module or with another file, node by node.

The graph is cut at every value that the reference has too. Each piece is fed the reference's values, so
that an error does not spread to the pieces after it.
"""

import copy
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
from perfkit.models.divergence.backend import Backend, Model, weights
from perfkit.models.divergence.cut_points import CutPoint, find_cut_points, module_calls
from perfkit.models.divergence.findings import Findings
from perfkit.models.divergence.rounding import Score, coarsest, distance, rounded, saturate, score
from perfkit.models.divergence.stepping import ROOT, SteppedRun, hooked, layers_of, shallow_copy
from perfkit.models.runtime import CPU_PROVIDER, NVIDIA_PROVIDERS, open_session, require_file, require_onnx

Values = dict[str, Tensor]
# Gives the reference's values at the cut points. With a precision it rounds, and with values it continues from them.
ReferenceValues = Callable[[Sequence[Any], str | None, Values], Values]

_FLOATS = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # by ONNX's number for the type
_FED = "/fed"


def compare_nodes(reference_model: Model, backend: Backend, passes: Sequence[Sequence[Any]]) -> Findings:
    assert not isinstance(backend.model, nn.Module)
    model, findings = _load(backend.model), Findings()
    whole = open_session(backend.model, backend.provider)
    findings.notes += whole.notes
    findings.device = whole.device
    outputs = [output.name for output in model.graph.output]
    uncut = _run(model, whole.provider, passes[0])
    precision = _precision(model, reference_model, whole.provider)

    with ExitStack() as stack:
        if isinstance(reference_model, nn.Module):
            points, reference = _module_reference(reference_model, model.graph, uncut, passes[0], stack)
        else:
            points, reference = _file_reference(_load(reference_model), model.graph, uncut, passes[0])
        points = {name: points[name] for name in uncut if name in points}  # in the graph's order
        if points.keys() <= set(outputs) and len(model.graph.node) > 1:
            findings.notes.append("No inner value of the graph matches the reference, so it is judged whole.")
        cut_model = _cut(model, {name: uncut[name] for name in points})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pieces = open_session(cut_model, whole.provider, optimize=False, profile_prefix=folder / "nodes")
        root = findings.layer_call(ROOT, 1, "graph")

        for pass_index, args in enumerate(passes):
            truth = reference(args, None, {})
            coarse = reference(args, precision, truth)
            if pass_index == 0:  # a value of the wrong shape is blamed, and cannot be replaced
                misshapen = {name for name in points if truth[name].shape != uncut[name].shape}
            fed = [
                saturate((uncut if name in misshapen else truth)[name], uncut[name].dtype) for name in points
            ]
            got = dict(zip(points, pieces(*args, *fed), strict=True))
            for step, (name, point) in enumerate(points.items()):
                call = findings.layer_call(point.layer, point.call, "")
                findings.add_score(call, _score(name, got, truth, coarse, precision), pass_index, step)
                if pass_index == 0:
                    call.accumulated = distance([uncut[name]], [truth[name]])
                    findings.finish(call)

            # Cutting the graph stops ONNX Runtime from fusing nodes, so the graph is also judged as it is used.
            got = dict(zip(outputs, whole(*args), strict=True))
            if pass_index == 0:
                root.accumulated = distance(got.values(), [truth[name] for name in outputs])
            if findings.first is None:
                coarse = reference(args, precision, {})
                for name in outputs:
                    found = _score(name, got, truth, coarse, precision)
                    findings.add_score(root, found, pass_index, len(points))
        events = pieces.end_trace()

    findings.finish(root)
    _describe_nodes(findings, model.graph, points, events, whole.provider, precision)
    return findings


def _score(name: str, got: Values, truth: Values, coarse: Values, precision: str) -> Score:
    found = score(got[name], truth[name], coarse[name], precision)
    return replace(found, problem=found.problem and f"the ONNX value {name} {found.problem}")


def _describe_nodes(
    findings: Findings, graph: Any, points: dict[str, CutPoint], events: Any, provider: str, precision: str
) -> None:
    """Give each row its nodes' op types, and the providers that ONNX Runtime's own trace names for them."""
    ran_on = {
        event["name"].removesuffix("_kernel_time"): event["args"]["provider"]
        for event in events
        if "provider" in event.get("args", {})
    }
    producers = {name: node for node in graph.node for name in node.output}
    for name, point in points.items():
        call, waiting, nodes = findings.calls[point.layer, point.call], [name], {}
        while waiting:
            node = producers.get(waiting.pop())
            if node and node.name not in nodes and node.op_type != "Constant":
                nodes[node.name] = node.op_type
                waiting += [value for value in node.input if value not in points]
        call.kind = ", ".join(
            dict.fromkeys(filter(None, [*call.kind.split(", "), *reversed(nodes.values())]))
        )
        call.ran_on |= {ran_on[node_name] for node_name in nodes if node_name in ran_on}
    findings.calls[ROOT, 1].ran_on |= set(ran_on.values())
    for call in findings.calls.values():
        call.precision = precision
    if provider != CPU_PROVIDER and (on_cpu := [name for name, on in ran_on.items() if on == CPU_PROVIDER]):
        findings.notes.append(
            f"{len(on_cpu)} nodes fell back from {provider} to the CPU, such as {on_cpu[0]}."
        )


def _module_reference(
    module: nn.Module, graph: Any, uncut: Values, first_args: Sequence[Any], stack: ExitStack
) -> tuple[dict[str, CutPoint], ReferenceValues]:
    layers = layers_of(module)
    for setting in (untouched(module, ()), hooked(layers), float32_as("ieee")):
        stack.enter_context(setting)

    def new_run(args: Sequence[Any]) -> SteppedRun:
        return SteppedRun("reference", shallow_copy(module), args, layers)

    points = find_cut_points(graph, uncut, module_calls(new_run(first_args)), layers)
    names = {point.place: name for name, point in points.items()}

    def reference(args: Sequence[Any], precision: str | None, fed: Values) -> Values:
        values = {}
        with new_run(args) as run:
            run.arithmetic.precision = precision
            for step, boundary in enumerate(run):
                for path, tensor in boundary.tensors.items():
                    if name := names.get((step, path)):
                        values[name] = tensor.to("cpu", copy=True)
                        if name in fed and 0 not in tensor.stride():
                            tensor.data.copy_(fed[name])
        return values

    return points, reference


def _file_reference(
    model: Any, graph: Any, uncut: Values, first_args: Sequence[Any]
) -> tuple[dict[str, CutPoint], ReferenceValues]:
    onnx, _ = require_onnx()
    values = _run(model, CPU_PROVIDER, first_args)
    outputs = [output.name for output in graph.output]
    if outputs != (wanted := [output.name for output in model.graph.output]):
        raise ValueError(f"The model has the outputs {outputs}, but the reference has {wanted}.")
    shared = {name for name in uncut.keys() & values.keys() if uncut[name].is_floating_point()}
    points = {
        name: CutPoint(node.name, 1)
        for node in graph.node
        for name in node.output
        if name in outputs or (name in shared and node.op_type != "Constant")
    }

    def reference(args: Sequence[Any], precision: str | None, fed: Values) -> Values:
        if precision is None:
            return _run(model, CPU_PROVIDER, args, points)
        narrowed = copy.deepcopy(model)
        for weight in narrowed.graph.initializer:
            if weight.data_type in _FLOATS:
                held = rounded(torch.tensor(onnx.numpy_helper.to_array(weight)), precision)
                weight.CopyFrom(onnx.numpy_helper.from_array(held.numpy(), weight.name))
        wanted = list(fed) or outputs
        session = open_session(_cut(narrowed, fed, wanted), optimize=False)
        results = session(*(rounded(value, precision) for value in (*args, *fed.values())))
        return {name: rounded(value, precision) for name, value in zip(wanted, results, strict=True)}

    return points, reference


def _load(path: Any) -> Any:
    onnx, _ = require_onnx()
    require_file(path)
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
    types = [weight.data_type for weight in model.graph.initializer]
    types += [arg.type.tensor_type.elem_type for arg in model.graph.input]
    precision = coarsest([*map(_FLOATS.get, types), *(weight.dtype for weight in weights(reference))])
    return "tf32" if precision == "float32" and provider in NVIDIA_PROVIDERS else precision


def _run(model: Any, provider: str, args: Sequence[Any], wanted: Collection[str] = ()) -> Values:
    """Return the `wanted` values of an uncut run. By default, these are all the tensors that nodes produce."""
    names = list(wanted) or [name for node in model.graph.node for name in node.output if name]
    session = open_session(_cut(model, {}, names), provider, optimize=False)
    arrays = zip(names, session.session.run(None, session.feed(args)), strict=True)
    return {name: torch.as_tensor(array) for name, array in arrays if _is_numeric(array)}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"  # not a sequence, and not text


def _cut(model: Any, at: Values, outputs: Collection[str] = ()) -> bytes:
    """Return a model that outputs the values `at`, and whose nodes read a new input in place of each of them."""
    onnx, _ = require_onnx()
    model = copy.deepcopy(model)
    graph = model.graph
    for node in graph.node:
        node.input[:] = [name + _FED if name in at else name for name in node.input]
    for name, like in at.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(like.numpy().dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name + _FED, dtype, [None] * like.dim()))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs or at)
    return bytes(model.SerializeToString())
