"""What `import perfkit` and a first `pk.measure` add to `import torch`. Needs no GPU.

python -m benchmarks.import_time
"""

import json
import statistics
import subprocess
import sys

import typer

# Both steps are timed in one fresh process, so that they meet the same load on the machine.
# It measures on the CPU, since starting the GPU profiler is no part of an import.
PROGRAM = """
import time

def now():
    return time.perf_counter(), time.process_time()

start = now()
import torch
with_torch = now()
import perfkit as pk
pk.measure(lambda: None, device="cpu", budget_s=0.001)
with_perfkit = now()

import json
print(json.dumps([start, with_torch, with_perfkit]))
"""


def run_once() -> list[list[float]]:
    """Return the wall and CPU clocks at the start, after torch and after perfkit."""
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))


def main(repeats: int = typer.Option(7, min=1)) -> None:
    run_once()  # to fill the disk cache
    runs = [run_once() for _ in range(repeats)]
    print(f"Median of {repeats} processes")
    for clock, name in enumerate(["wall time", "CPU time"]):
        torch_s = statistics.median(with_torch[clock] - start[clock] for start, with_torch, _ in runs)
        perfkit_s = statistics.median(end[clock] - with_torch[clock] for _, with_torch, end in runs)
        print(
            f"{name:>9}: import torch {torch_s:.2f} s, perfkit {perfkit_s:.2f} s (+{perfkit_s / torch_s:.0%})"
        )


if __name__ == "__main__":
    typer.run(main)
