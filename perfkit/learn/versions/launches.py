"""Tabulate a version's launches: the times that a sweep measured, beside each launch's shape and resources."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from perfkit.kernel import NotedLaunch
from perfkit.plumbing.words import number
from perfkit.timing import Timing
from perfkit.timing.result import KernelTime

GLOSSARY = {
    "kernel": "a function that the GPU runs in many threads at once. A library's, such as cuBLAS's matrix "
    "products or torch's copies, is not compiled here, so only its time is known.",
    "grid, block": "a launch runs a grid of so many blocks, each of so many threads. A block stays on one of the "
    "GPU's hundred or so SMs (streaming multiprocessors), so a small grid leaves most of them idle. A warp is "
    "32 threads of a block that run in step.",
    "registers": "a thread's own variables, and the fastest storage. An SM has 65,536 for all of its "
    "threads, so the more that each takes, the fewer run at once, and the lower the occupancy.",
    "shared memory": "fast memory through which a block's threads pass values to each other. The static part is "
    "declared in the source, and the dynamic part is asked for at the launch.",
    "spills": "a thread's variables that did not fit in registers, or cannot be kept there, and go to slow "
    "local memory. The column is there only if a kernel has any.",
}
_COUNTS = ["registers", "static_shared_bytes", "dynamic_shared_bytes", "local_bytes"]
_COLUMNS = ["phase", "name", "kind", "calls", "device_us", "instance", "grid", "block", *_COUNTS]


def launch_table(
    timings: Mapping[str, Timing], noted: Mapping[str, Sequence[NotedLaunch]], own: Collection[str]
) -> pd.DataFrame:
    """Return a row for each launch. Both mappings are by phase, and a kernel whose name is not in `own` is a library's.

    The launches of one instance in one phase are timed together: the first has the `calls` and `device_us` of all.
    """
    lines = [
        {"phase": phase, **line}
        for phase in dict.fromkeys([*timings, *noted])
        for line in _lines(timings[phase].kernels if phase in timings else (), noted.get(phase, ()), own)
    ]
    types = {"calls": float, "device_us": float} | dict.fromkeys(_COUNTS, "Int64")
    return pd.DataFrame(lines, columns=_COLUMNS).astype(types)


def readable_launches(table: pd.DataFrame) -> pd.DataFrame:
    """Return a `launch_table` as text, in fewer columns."""
    lines = []
    for row in table.itertuples():
        time = "" if pd.isna(row.device_us) else number(row.device_us)
        line = {
            "pass": row.phase,
            "kernel": row.name if row.kind == "ours" else _library_name(row.name, row.kind),
            "µs": time + (f" in {row.calls:g} launches" if row.calls > 1 else ""),
        }
        if pd.notna(row.registers):
            line |= {
                "grid (blocks)": _extent(row.grid),
                "block (threads)": _extent(row.block),
                "registers": str(row.registers),
                "static + dynamic shared bytes": f"{row.static_shared_bytes:,} + {row.dynamic_shared_bytes:,}",
            }
            line |= {"spilled bytes per thread": f"{row.local_bytes:,}"} if row.local_bytes else {}
            if not time and table.device_us[: row.Index][table.instance == row.instance].notna().any():
                line["µs"] = "counted above"
        lines.append(line)
    return pd.DataFrame(lines).fillna("")


def _lines(
    kernels: Sequence[KernelTime], launches: Sequence[NotedLaunch], own: Collection[str]
) -> Iterator[dict[str, Any]]:
    # The profiler spells template arguments in its own way, but it too lists instances by their first launch.
    waiting: dict[str, list[NotedLaunch]] = {}
    for launch in launches:
        waiting.setdefault(launch.instance, []).append(launch)
    for kernel in kernels:
        name = kernel.short_name
        kind = "ours" if name in own else "library" if kernel.kind == "kernel" else kernel.kind
        instance = next((instance for instance, same in waiting.items() if same[0].name == name), "")
        first, *rest = [*map(_launch_fields, waiting.pop(instance, []))] or [{}]
        yield {"name": name, "kind": kind, "calls": kernel.calls, "device_us": kernel.device_us} | first
        yield from rest
    yield from (_launch_fields(launch) for same in waiting.values() for launch in same)


def _launch_fields(launch: NotedLaunch) -> dict[str, Any]:
    return {"kind": "ours"} | asdict(launch) | asdict(launch.resources)


def _library_name(name: str, kind: str) -> str:
    if kind != "library":
        return "library: a copy" if kind == "copy" else "library: a fill"
    if any(part in name for part in ("nvjet", "gemm", "gemv", "cutlass", "splitK")):
        job = "split-K reduction" if "splitKreduce" in name else "matrix product"
        return f"library: cuBLAS, {job}"
    return "library: torch, element-wise" if "elementwise" in name else f"library: {name}"


def _extent(sizes: Sequence[int]) -> str:
    last = max((index for index, size in enumerate(sizes) if size > 1), default=0)
    return " × ".join(f"{size:,}" for size in sizes[: last + 1])
