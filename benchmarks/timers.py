"""Compare pk.measure with three other timers, on kernels of known duration. Needs a GPU.

python -m benchmarks.timers --out data/timers.json
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cupyx.profiler
import pandas as pd
import torch
import torch.utils.benchmark
import triton.testing
import typer

import perfkit as pk
from corpus.known_length import spin, workloads
from perfkit.device import default_device, describe

# Each with its own defaults, except that cupyx's 10,000 repeats are cut to 200.
TIMERS: dict[str, Callable[[Callable[[], object]], float]] = {
    "pk.measure": lambda fn: pk.measure(fn).device_us,
    "triton do_bench": lambda fn: 1e3 * triton.testing.do_bench(fn, return_mode="median"),
    "torch Timer": lambda fn: (
        1e6 * torch.utils.benchmark.Timer("fn()", globals={"fn": fn}).blocked_autorange().median
    ),
    "cupyx benchmark": lambda fn: (
        1e6 * statistics.median(cupyx.profiler.benchmark(fn, n_repeat=200, name="fn").gpu_times[0])
    ),
}


def main(out: Path | None = None) -> None:
    for timer in TIMERS.values():
        timer(lambda: spin(10))  # each timer's own start-up
    cases = [(name, work.fn, work.true_us, timer) for name, work in workloads().items() for timer in TIMERS]
    cases.append(("300 ms", lambda: spin(300_000), 300_000, "pk.measure"))
    rows = []
    for name, fn, true_us, timer_name in cases:
        runs = []
        for _ in range(3):
            start = time.perf_counter()
            runs.append((TIMERS[timer_name](fn), 1e3 * (time.perf_counter() - start)))
        measured_us, cost_ms = (round(statistics.median(column), 2) for column in zip(*runs, strict=True))
        rows.append(
            {"workload": name, "true_us": true_us, "timer": timer_name, "us": measured_us, "cost_ms": cost_ms}
        )
    print(
        pd.DataFrame(rows)
        .pivot_table(["us", "cost_ms"], ["workload", "true_us"], "timer", sort=False)
        .to_string()
    )
    if out:
        environment = describe(default_device()).model_dump(mode="json")
        out.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
