"""Profile an ONNX file, from ONNX Runtime's own trace."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfkit.device import describe
from perfkit.models.profile.result import Entry, Profile
from perfkit.models.runtime import CPU_PROVIDER, open_session, require_onnx
from perfkit.timing.by_op import BETWEEN, TO_GPU, TO_HOST

_COPIES = {"MemcpyFromHost": TO_GPU, "MemcpyToHost": TO_HOST}
_UNCOUNTED = ("ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN", "QLinear", "If", "Loop", "Scan")


def profile_onnx(path: str | os.PathLike[str], args: Sequence[Any], provider: str, repeats: int) -> Profile:
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(path, provider, profile_prefix=Path(scratch, "trace"))
        try:
            feed = session.feed(args)
            for _ in range(1 + repeats):
                session.session.run(None, feed)
        finally:
            events = session.end_trace()
    runs = sorted([event for event in events if event["name"] == "model_run"][1:], key=lambda run: run["dur"])
    if len(runs) < repeats:
        raise RuntimeError("ONNX Runtime's trace was full before the last run. Ask for fewer repeats.")
    fastest = runs[0]  # the one that waited least for other processes
    found, notes = entries(events, fastest), list(session.notes)
    if uncounted := [entry.op for entry in found if any(word in entry.op for word in _UNCOUNTED)]:
        notes.append(f"FLOPs are not counted for {', '.join(uncounted)}.")
    if session.provider != CPU_PROVIDER:
        notes.append("These are the host's times. Work that a provider only queues is in the op that waits.")
    return Profile(
        model=Path(path).name,
        environment=describe(session.device),
        method=f"ONNX Runtime {require_onnx()[1].__version__} on {session.provider}, "
        f"wall time, the fastest of {repeats} runs",
        wall_us=fastest["dur"],
        entries=found,
        notes=notes,
        origin="measured now",
    )


def entries(events: Sequence[dict[str, Any]], run: dict[str, Any]) -> list[Entry]:
    """Group the fused graph's nodes by op and device. A node inside a Loop or an If counts as part of that."""
    nodes = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    groups, until = defaultdict(list), run["ts"]
    for node in sorted(nodes, key=lambda node: (node["ts"], -node["dur"])):
        if until <= node["ts"] < run["ts"] + run["dur"]:
            until = node["ts"] + node["dur"]
            op, provider = node["args"]["op_name"], node["args"]["provider"]
            groups[_COPIES.get(op, op), provider.removesuffix("ExecutionProvider").lower()].append(node)
    found = [
        Entry(
            op=op,
            device=device,
            calls=len(group),
            us=sum(node["dur"] for node in group),
            flops=sum(_flops(op, node["args"]) for node in group),
        )
        for (op, device), group in groups.items()
    ]
    rest_us = max(0, run["dur"] - sum(entry.us for entry in found))
    return [*found, Entry(op=BETWEEN, device="cpu", calls=0, us=rest_us)]


def _flops(op: str, node_args: dict[str, Any]) -> int:
    """Count a node's FLOPs. The trace omits a prepacked matrix, so the reduction length comes from the first input."""
    inputs, outputs = (
        [shape for typed in node_args.get(key, []) for shape in typed.values()]
        for key in ("input_type_shape", "output_type_shape")
    )
    if not (inputs and outputs and (size := math.prod(outputs[0]))):
        return 0
    x, out = inputs[0], outputs[0]
    if op in ("Conv", "FusedConv", "ConvInteger") and len(inputs) > 1 and len(inputs[1]) == len(x):
        return 2 * size * math.prod(inputs[1][1:])
    if op in ("Gemm", "FusedGemm"):
        return 2 * out[1] * math.prod(x)
    if "MatMul" in op:
        transposed = op == "FusedMatMul" and min(len(x), len(out)) > 1 and x[-2] != out[-2]
        return 2 * size * x[-2 if transposed else -1]
    return 0
