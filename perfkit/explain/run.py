"""`explain`: time a call, trace it, and read its counters, as far as this machine allows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from perfkit.device import default_device, describe
from perfkit.device.capacity import capacity
from perfkit.explain.kernels import ProfiledKernel, grouped
from perfkit.explain.metrics import BLOCKS, METRICS
from perfkit.explain.result import Explanation
from perfkit.kernel import NoGPUError, counting, emulating
from perfkit.plumbing.words import first_few
from perfkit.timing import counters as hardware
from perfkit.timing import measure
from perfkit.timing.bench import Bench
from perfkit.timing.cupti import CuptiError
from perfkit.timing.records import LostRecordsError
from perfkit.timing.result import Cache, require_cache
from perfkit.timing.trace import trace

_MOST_COUNTED = 200  # launches, each of which takes about 20 ms to count
_FORBIDDEN = (
    "The driver does not let this user read hardware counters (ERR_NVGPUCTRPERM). To allow it on Linux, put "
    "`options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a file in /etc/modprobe.d, and reboot. "
    "Or run as root, which in Docker also needs --cap-add=SYS_ADMIN. On Windows and WSL2, allow it under "
    "Developer in the NVIDIA Control Panel."
)


def explain(
    fn: Callable[[], object],
    *,
    metrics: Sequence[str] = (),
    counters: bool = True,
    cache: Cache = "cold",
    setup: Callable[[], object] | None = None,
    device: torch.device | str | None = None,
) -> Explanation:
    """Say what bounds each kernel of `fn()`, and what is worth mending.

    Like `measure`, it calls `fn` some dozens of times. With no GPU, it runs `fn` once in the emulator.

    Args:
        metrics: more counters to read, as Nsight Compute names them, such as "lts__t_sector_hit_rate.pct".
        counters: False goes by the launches alone, which is quicker, and is what happens where counters are forbidden.
        cache, setup, device: as in `measure`.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function, as in explain(lambda: f(x)), not a {type(fn).__name__}.")
    if not (setup is None or callable(setup)):
        raise TypeError(f"setup is a function with no arguments, not a {type(setup).__name__}.")
    metrics = [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else list(metrics)
    if not all(isinstance(name, str) for name in metrics):
        raise TypeError(f'metrics is a list of names, as in ["dram__bytes_read.sum"], not {metrics!r}.')
    require_cache(cache)
    bench = Bench(default_device(device), cache, setup)
    if bench.device.type == "cpu" or emulating():
        emulated = _in_emulator(fn, setup, metrics)
        if emulated.emulated or bench.device.type == "cpu":
            return emulated
    try:
        return _on_gpu(fn, bench, metrics, counters)
    except NoGPUError:  # a Kernel was given CPU tensors
        return _in_emulator(fn, setup, metrics)


def _in_emulator(
    fn: Callable[[], object], setup: Callable[[], object] | None, metrics: list[str]
) -> Explanation:
    with counting() as launches:
        if setup:
            setup()
        before = len(launches)
        fn()
    environment = describe(torch.device("cpu"))
    notes = (
        [f"The emulator has no hardware counters, so it cannot read {first_few(metrics)}."] if metrics else []
    )
    return Explanation(environment=environment, emulated=launches[before:], notes=notes, origin="Counted now")


def _on_gpu(fn: Callable[[], object], bench: Bench, metrics: list[str], counters: bool) -> Explanation:
    timing = measure(fn, cache=bench.cache, setup=bench.setup, budget_s=0.1, device=bench.device)
    known: dict[str, Any] = {"environment": describe(bench.device), "origin": "Measured now"}
    known |= {"timing": timing, "capacity": capacity(bench.device)}
    try:
        traced = trace(fn, bench)
    except LostRecordsError as error:
        return Explanation(**known, notes=[f"{error}, so the call's kernels are not known."])
    kernels, notes = grouped(traced.launches), []
    if counters and traced.replays_graph:
        notes = [
            "Counters cannot be read inside a CUDA graph. Explain the code that the graph was captured from."
        ]
    elif counters and kernels:
        try:
            kernels, notes = _with_counters(fn, bench, kernels, metrics)
        except CuptiError as error:
            forbidden = "INSUFFICIENT_PRIVILEGES" in error.status
            advice = "Another profiler may hold them, such as Nsight or DCGM, or a virtual GPU may have none."
            notes = [_FORBIDDEN if forbidden else f"Hardware counters could not be read: {error}. {advice}"]
    return Explanation(**known, trace=traced, kernels=kernels, asked=metrics, notes=notes)


def _with_counters(
    fn: Callable[[], object], bench: Bench, kernels: list[ProfiledKernel], metrics: list[str]
) -> tuple[list[ProfiledKernel], list[str]]:
    """Return the kernels with the counters of their first launch, and notes on what is missing."""
    wanted = [kernel for kernel in kernels if kernel.position < _MOST_COUNTED]
    found = dict(enumerate(hardware.read(fn, bench, [*METRICS, *metrics], wanted[-1].position + 1)))
    # Counters come in the order of the launches, with no other mark, so the grid's size confirms each match.
    if any(found.get(kernel.position, {}).get(BLOCKS) != kernel.blocks for kernel in wanted):
        return kernels, [
            "Counters are left out, since they did not match the launches. Each call must launch the same kernels."
        ]
    notes = []
    if len(wanted) < len(kernels):
        notes.append(
            f"Only kernels among the first {_MOST_COUNTED} launches have counters. Explain a part of the call."
        )
    if missing := [name for name in metrics if name not in found[0]]:
        notes.append(
            f"This GPU has no metric {first_few(missing)}. A full name has an ending such as .sum or .pct."
        )
    return [replace(kernel, metrics=found.get(kernel.position, {})) for kernel in kernels], notes
