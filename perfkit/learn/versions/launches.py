"""The table of a rung's launches: the times that a sweep found, beside each launch's shape and resources."""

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
    "GPU's hundred or so multiprocessors, so a small grid leaves most of them idle. A warp is 32 threads of a "
    "block that run in step.",
    "registers": "a thread's own variables, and the fastest storage. A multiprocessor has 65,536 for all of its "
    "threads, so the more that each takes, the fewer run at once.",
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
    """A line for each launch. Both mappings are by phase, and a kernel whose name is not in `own` is a library's.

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
    lines = []
    for each in table.itertuples():
        time = "" if pd.isna(each.device_us) else number(each.device_us)
        line = {
            "pass": each.phase,
            "kernel": each.name if each.kind == "ours" else _library_name(each.name, each.kind),
            "µs": time + (f" in {each.calls:g} launches" if each.calls > 1 else ""),
        }
        if pd.notna(each.registers):
            line |= {
                "grid (blocks)": _extent(each.grid),
                "block (threads)": _extent(each.block),
                "registers a thread": str(each.registers),
                "shared bytes, static + dynamic": f"{each.static_shared_bytes:,} + {each.dynamic_shared_bytes:,}",
            }
            line |= {"spills, bytes a thread": f"{each.local_bytes:,}"} if each.local_bytes else {}
            if not time and table.device_us[: each.Index][table.instance == each.instance].notna().any():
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
        first, *rest = [*map(_figures, waiting.pop(instance, []))] or [{}]
        yield {"name": name, "kind": kind, "calls": kernel.calls, "device_us": kernel.device_us} | first
        yield from rest
    yield from (_figures(launch) for same in waiting.values() for launch in same)


def _figures(launch: NotedLaunch) -> dict[str, Any]:
    return {"kind": "ours"} | asdict(launch) | asdict(launch.resources)


def _library_name(name: str, kind: str) -> str:
    if kind != "library":
        return "library: a copy" if kind == "copy" else "library: a fill"
    if any(part in name for part in ("nvjet", "gemm", "gemv", "cutlass", "splitK")):
        return (
            "library: cuBLAS, matrix product"
            if "splitKreduce" not in name
            else "library: cuBLAS, sum of parts"
        )
    return "library: torch, element-wise" if "elementwise" in name else f"library: {name}"


def _extent(sizes: Sequence[int]) -> str:
    last = max((place for place, size in enumerate(sizes) if size > 1), default=0)
    return " × ".join(f"{size:,}" for size in sizes[: last + 1])
