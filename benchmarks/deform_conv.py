"""Time the deform_conv2d drop-in beside torchvision's, and print Markdown tables.

    python -m benchmarks.deform_conv [--parts wall,layers] [--seed N] [--each N] [--small]

`wall` runs the ten cases in float16, by the clock and in GPU time. `layers` draws layers that are off the tuned path.
`--small` shrinks every layer, so that the script can be tried on a CPU. The status is 1 if any layer is wrong.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
import torch
import typer

import perfkit as pk
from perfkit.cases import Case, arguments
from perfkit.device import default_device, describe
from perfkit.learn.stories.deform_conv.eager import ERROR_BOUNDS, OURS, Call, errors, rivals
from perfkit.ops.deform_conv.investigation import OP, PEER
from perfkit.plumbing.tables import table_text
from perfkit.plumbing.words import number
from perfkit.timing import back_to_back_us

KINDS = ("depthwise", "grouped", "3 channels", "odd channels", "stride 2", "5×5", "large offsets", "bfloat16")
_IMAGES = ((800, 1344), (608, 1088), (512, 512), (640, 640), (384, 1280))
_BUDGET_S = 0.03
_Row = dict[str, Any]


def random_layers(seed: int = 0, each: int = 2) -> list[Case]:
    """Return `each` layers of every kind. A larger `each` keeps the layers that a smaller one gives.

    A case holds arguments of `make_inputs`, with the name of its `dtype`, and its kind as its `label`.
    """
    return [_draw(kind, random.Random(f"{seed} {kind} {index}")) for kind in KINDS for index in range(each)]


def _draw(kind: str, rng: random.Random) -> Case:
    """Return a layer from one stage of a backbone, with the one change that `kind` names."""
    image, batch = rng.choice(_IMAGES), rng.choice((2, 4))
    shrink, channels = rng.choice(((4, 64), (8, 128), (16, 256), (32, 512)))
    outputs = channels
    settings: dict[str, Any] = {}
    if kind == "depthwise":
        settings = {"groups": channels}
    elif kind == "grouped":
        channels = outputs = 2 * channels  # as in ResNeXt
        settings = {"groups": rng.choice((4, 8, 32))}
    elif kind == "3 channels":
        shrink, channels, outputs = rng.choice((2, 4)), 3, rng.choice((16, 32, 64))
    elif kind == "odd channels":
        shrink, channels = rng.choice(((4, 36), (4, 60), (8, 60), (8, 90), (16, 150), (16, 180)))
        outputs = channels
    elif kind == "stride 2":
        shrink, settings = shrink // 2, {"stride": 2}
    elif kind == "5×5":
        settings = {"kernel": 5, "padding": 2}
    elif kind == "large offsets":
        settings = {"offset_px": rng.choice((4.0, 8.0, 16.0))}
    x = [batch, channels, image[0] // shrink, image[1] // shrink]
    dtype = "bfloat16" if kind == "bfloat16" else "float16"
    return {"x": x, "out_channels": outputs, **settings, "dtype": dtype, "label": kind}


def wall(cases: Sequence[Case], device: torch.device) -> list[_Row]:
    # The clock comes first, since launches cost the host more once the profiler has run in a process.
    by_clock = [_compared("wall", _wall_times_us(_rivals(case, device))) for case in cases]
    return [_row(case, device, times) for case, times in zip(cases, by_clock, strict=True)]


def _wall_times_us(calls: dict[str, Call]) -> dict[str, dict[str, float]]:
    with torch.no_grad():
        forward = back_to_back_us({name: call.forward for name, call in calls.items()})
    return {"forward": forward, "total": back_to_back_us({name: call.total for name, call in calls.items()})}


def _rivals(case: Case, device: torch.device) -> dict[str, Call]:
    return rivals(arguments(case), case["dtype"], device)


def _row(case: Case, device: torch.device, by_clock: _Row) -> _Row:
    """Check one layer, and take its GPU times and its memory. A wrong layer gets no gains."""
    settings = [f"{name}={case[name]}" for name in ("groups", "offset_px") if case.get(name, 1) != 1]
    layer = " ".join([str(case["x"]).replace(" ", ""), "→", str(case["out_channels"]), *settings])
    try:
        calls = _rivals(case, device)
        output_error, gradient_error = errors(calls[OURS])
        with torch.no_grad():
            forward = {name: pk.measure(call.forward, budget_s=_BUDGET_S) for name, call in calls.items()}
        total = {name: pk.measure(call.total, budget_s=_BUDGET_S) for name, call in calls.items()}
    except Exception as error:  # the other layers are still worth their time
        print(f"{case} failed: {error!r:.1500}\n", flush=True)
        return {"case": case["label"], "layer": layer, "check": "FAILED"}
    phases = {"forward": forward, "total": total}
    gpu_us = {
        phase: {name: found.device_us for name, found in both.items()} for phase, both in phases.items()
    }
    times = by_clock | _compared("GPU", gpu_us)
    right = max(output_error, gradient_error) < ERROR_BOUNDS[case["dtype"]]
    ours, theirs = total[OURS].peak_bytes, total[PEER].peak_bytes
    return {
        "case": case["label"],
        "layer": layer,
        **{name: value if right or not name.endswith("gain") else None for name, value in times.items()},
        "memory ratio": ours / theirs if ours and theirs else None,
        "output error": f"{output_error:.1e}",
        "gradient error": f"{gradient_error:.1e}",
        "check": "ok" if right else "WRONG",
    }


def _compared(clock: str, times_us: Mapping[str, Mapping[str, float]]) -> _Row:
    columns: _Row = {}
    for phase, us in times_us.items():
        columns[f"{clock} {phase} µs"] = f"{number(us[OURS])} / {number(us[PEER])}"
        columns[f"{clock} {phase} gain"] = us[PEER] / us[OURS]
    return columns


def _with_summary(rows: Sequence[_Row]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    ratios = {name: table[name].dropna() for name in table if name.endswith(("gain", "ratio"))}
    right = f"{(table.check == 'ok').sum()} of {len(table)} are right"
    summary = [
        {"case": label, "layer": right} | {name: of(values) for name, values in ratios.items() if len(values)}
        for label, of in (("geometric mean", statistics.geometric_mean), ("minimum", min), ("maximum", max))
    ]
    return pd.DataFrame([*rows, *summary])


def compile_in_parallel(calls: Sequence[Call]) -> None:
    """Run each call once, from several threads. An error is dropped, since the next call will raise it again."""

    def run(call: Call) -> None:
        # Autograd has one thread for each GPU, which would compile the backward kernels one by one.
        with contextlib.suppress(Exception), torch.autograd.set_multithreading_enabled(False):
            call.total()

    run(calls[0])  # alone, since a first call imports modules and sets up the compiler
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run, calls[1:]))


def _shrunk(case: Case) -> Case:
    return {**case, "x": [1, case["x"][1], 2, 3]}


def main(parts: str = "wall,layers", seed: int = 0, each: int = 2, small: bool = False) -> None:
    cases: dict[str, list[Case]] = {
        "wall": [{**case, "dtype": "float16"} for case in OP.cases],
        "layers": random_layers(seed, each),
    }
    if unknown := set(parts.split(",")) - set(cases):
        raise typer.BadParameter(f"There is no part {min(unknown)!r}. There are: {', '.join(cases)}.")
    if each < 1:
        raise typer.BadParameter(f"--each is the number of layers of each kind, so at least 1, not {each}.")
    device = default_device()
    if device.type != "cuda" and not small:
        raise typer.BadParameter(
            "This needs a CUDA GPU, and torch sees none. To try it on a CPU, pass --small."
        )
    print(describe(device).provenance("Measured"), "Times are perfkit's / torchvision's.", flush=True)
    if device.type != "cuda":
        print(
            "With no GPU, every time is the CPU's, and the drop-in runs torch's ops in place of its kernels."
        )
    titles = {
        "wall": "The ten cases in float16. Wall time is of calls back to back, and forward is under no_grad.",
        "layers": f"Random layers, with seed {seed}. torchvision has no bfloat16, so those rows time its float16.",
    }
    chosen = {
        part: [_shrunk(case) if small else case for case in cases[part]]
        for part in cases
        if part in parts.split(",")
    }
    start = time.perf_counter()
    compile_in_parallel([_rivals(case, device)[OURS] for layers in chosen.values() for case in layers])
    print(f"Compiling took {time.perf_counter() - start:.0f} s.")
    passed = True
    for part, layers in chosen.items():
        print(f"\n{titles[part]}\n", flush=True)
        start = time.perf_counter()
        rows = wall(layers, device) if part == "wall" else [_row(case, device, {}) for case in layers]
        print(table_text(_with_summary(rows), "pipe"))
        print(f"\nThis part took {time.perf_counter() - start:.0f} s.", flush=True)
        passed &= all(row["check"] == "ok" for row in rows)
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
