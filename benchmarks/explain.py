"""Measure `pk.explain` on a GPU: on planted bottlenecks, on calls with nothing to mend, and beside Nsight Compute.

    python -m benchmarks.explain [--parts planted clean ncu] [--save FOLDER]

With --save, each explanation is written to that folder as JSON.
"""

import argparse
import io
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import perfkit as pk
from corpus.bottlenecks import clean, development, held_out
from perfkit.explain import metrics as m
from perfkit.explain.tables import main_stalls
from perfkit.plumbing.tables import table_text

Explain = Callable[[str, Callable[[], object]], pk.Explanation]
GPU = torch.device("cuda")
SETS = {"development": development.CASES, "held out": held_out.CASES}
CLEAN_SETS = {"development": clean.CALLS, "held out": clean.HELD_OUT_CALLS}
_LEAST_COUNT, _LEAST_PERCENT = (
    100_000,
    10,
)  # smaller counters decide nothing, and differ between two runs of ncu


def planted(explain: Explain) -> str:
    rows = []
    for name, cases in SETS.items():
        for case in cases:
            slow, mended = case.make(GPU, False)
            before, after = explain(case.name, slow), explain(f"{case.name} mended", mended)
            row: dict[str, Any] = {"set": name, "case": case.name, "planted": case.kind}
            row |= {"found": _kinds(before), "in its twin": _kinds(after)}
            row["first"] = row["found"].partition(",")[0] == case.kind
            row["gone"] = case.kind not in row["in its twin"]
            row["measured gain"] = _time_us(before, case.kind) / _time_us(after, case.kind)
            rows.append(row | {"predicted gain": before.findings[0].gain if before.findings else None})
    table = pd.DataFrame(rows)
    errors = (table["predicted gain"] / table["measured gain"]).map(lambda ratio: max(ratio, 1 / ratio))
    scores = table.assign(clean=table["in its twin"] == "", error=errors).groupby("set", as_index=False)
    summary = scores.agg(
        cases=("case", "size"),
        planted_comes_first=("first", "sum"),
        absent_from_twin=("gone", "sum"),
        twin_has_no_finding=("clean", "sum"),
        median_error_of_gain=("error", "median"),
    )
    return f"{table_text(table.drop(columns=['first', 'gone']))}\n\n{table_text(summary)}"


def nothing_to_mend(explain: Explain) -> str:
    lines = []
    for name, calls in CLEAN_SETS.items():
        found = {call: _kinds(explain(call, make(GPU))) for call, make in calls.items()}
        lines.append(f"{name}: {sum(map(bool, found.values()))} of {len(found)} calls have a finding.")
        lines += [f"  {call}: {kinds}" for call, kinds in found.items() if kinds]
    return "\n".join(lines)


def beside_ncu(explain: Explain) -> str:
    """Compare the counters of the last kernel of each call. ncu leaves the clocks alone, as perfkit does."""
    ours = {name: explain(f"{name} beside ncu", call).kernels[-1] for name, call in _compared_calls()}
    metrics = list(next(iter(ours.values())).metrics)
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", "--clock-control=none"]
    command += ["--profile-from-start=off", f"--metrics={','.join(metrics)}"]
    started = time.perf_counter()
    output = subprocess.run(
        [*command, sys.executable, "-m", "benchmarks.explain", "--under-ncu"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    seconds = time.perf_counter() - started
    theirs = pd.read_csv(io.StringIO(output[output.index('"ID"') :]), skiprows=[1], thousands=",")
    rows, position = [], -1
    for name, kernel in ours.items():
        position += kernel.position + 1
        stalls = [reason for reason, _ in main_stalls(kernel.counters)]
        for metric, value in kernel.metrics.items():
            other = float(theirs[metric][position])
            if "stalled" in metric:
                counts = any(f"stalled_{reason}_per" in metric for reason in stalls)
            else:
                counts = max(value, other) >= (_LEAST_PERCENT if "pct" in metric else _LEAST_COUNT)
            if counts and metric != m.MOST_ACTIVE_CYCLES:
                rows.append((name, metric, value, other, abs(value - other) / max(other, 1e-9)))
    table = pd.DataFrame(rows, columns=["call", "metric", "perfkit", "ncu", "share_apart"])
    apart = table[table.share_apart > 0.05]
    return (
        f"{len(table) - len(apart)} of {len(table)} counters of {len(ours)} kernels are within 5% of ncu's. "
        f"The median difference is {table.share_apart.median():.2%}. ncu took {seconds:.0f} s.\n\n{table_text(apart)}"
    )


def _compared_calls() -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield one slow call of each kind that is about a kernel, an element-wise op and a cuBLAS product."""
    for case in {case.kind: case for case in reversed(development.CASES) if case.kind != "host"}.values():
        yield case.name, case.make(GPU, False)[0]
    for name in ("add, float32, 2^26", "product, bfloat16, 4096^3"):
        yield name, clean.CALLS[name](GPU)


def _under_ncu() -> None:
    for _, call in _compared_calls():
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()


def _kinds(explanation: pk.Explanation) -> str:
    return ", ".join(dict.fromkeys(finding.kind for finding in explanation.findings))


def _time_us(explanation: pk.Explanation, kind: str) -> float:
    timing = explanation.timing
    assert timing is not None
    return max(timing.host_us, timing.device_us) if kind == "host" else timing.device_us


PARTS = {"planted": planted, "clean": nothing_to_mend, "ncu": beside_ncu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--save", type=Path)
    parser.add_argument("--under-ncu", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.under_ncu:
        return _under_ncu()
    seconds: dict[str, float] = {}

    def explain(name: str, call: Callable[[], object]) -> pk.Explanation:
        call()  # which compiles it
        started = time.perf_counter()
        explanation = pk.explain(call)
        seconds[name] = time.perf_counter() - started
        if explanation.notes:
            print(f"{name}: {' '.join(explanation.notes)}")
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
            file = re.sub(r"\W+", "_", name)
            (args.save / f"{file}.json").write_text(explanation.model_dump_json() + "\n")
        return explanation

    print(explain("first", torch.ones(1, device=GPU).neg).provenance)
    first_s = seconds.pop("first")
    for part in args.parts:
        print(f"\n{PARTS[part](explain)}", flush=True)
    slowest = max(seconds, key=seconds.__getitem__)
    print(
        f"\nThe first explanation took {first_s:.1f} s. The {len(seconds)} others took a median of "
        f"{statistics.median(seconds.values()):.2f} s, and at most {seconds[slowest]:.2f} s ({slowest})."
    )


if __name__ == "__main__":
    main()
