"""An explanation's numbers, as tables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from perfkit.device.capacity import Capacity
from perfkit.explain import metrics as m
from perfkit.explain.emulated import place
from perfkit.explain.kernels import ProfiledKernel
from perfkit.kernel import CountedLaunch, LineCounts

_MAIN_STALL = 0.15
_COUNTS = [name for name, field in LineCounts.model_fields.items() if not field.is_required()]

# What is counted in one launch. Each is summed over the launches of a kernel.
_AMOUNTS: dict[str, Callable[[m.Counters], float]] = {
    "dram_read_bytes": lambda counters: counters[m.DRAM_READ],
    "dram_written_bytes": lambda counters: counters[m.DRAM_WRITTEN],
    "l2_bytes": lambda counters: counters[m.L2_SECTORS] * m.SECTOR_BYTES,
    "local_traffic_bytes": lambda counters: counters[m.LOCAL_SECTORS] * m.SECTOR_BYTES,
    "global_requests": lambda counters: counters.requests,
    "sectors": lambda counters: counters.sectors,
    "fewest_sectors": lambda counters: counters.fewest_sectors,
    "shared_requests": lambda counters: counters[m.SHARED_REQUESTS],
    "bank_conflicts": lambda counters: counters.conflicts,
    "atomic_requests": lambda counters: counters[m.ATOMIC_REQUESTS] + counters[m.SHARED_ATOMICS],
    "instructions": lambda counters: counters[m.INSTRUCTIONS],
}
_OTHER_FACTS: dict[str, Callable[[m.Counters], Any]] = {
    "bound": lambda counters: counters.bound,
    "share_of_peak": lambda counters: counters.units.get(counters.bound, max(counters.units.values())),
    "occupancy": lambda counters: counters[m.OCCUPANCY] / 100,
    "active_lanes": lambda counters: counters[m.ACTIVE_LANES] / counters[m.INSTRUCTIONS],
    "stalls": lambda counters: ", ".join(f"{reason} {share:.0%}" for reason, share in main_stalls(counters)),
}


def main_stalls(counters: m.Counters) -> list[tuple[str, float]]:
    return [(reason, share) for reason, share in counters.stalls.items() if share >= _MAIN_STALL][:3]


def kernel_table(kernels: Sequence[ProfiledKernel], capacity: Capacity) -> pd.DataFrame:
    """Return a row for each kernel. A column whose counters are missing is left out."""
    return pd.DataFrame([dict(_facts(kernel, capacity)) for kernel in kernels])


def _facts(kernel: ProfiledKernel, capacity: Capacity) -> Iterator[tuple[str, Any]]:
    yield from {"name": kernel.name, "calls": kernel.calls, "device_us": kernel.device_us}.items()
    for column, fact in (_OTHER_FACTS | _AMOUNTS).items() if kernel.metrics else ():
        with contextlib.suppress(KeyError, ZeroDivisionError):
            value = fact(kernel.counters)
            yield column, round(value * kernel.calls) if column in _AMOUNTS else value
    fits = kernel.occupancy(capacity)
    # A grid that cannot fill the GPU limits the occupancy before any resource does.
    is_small = kernel.blocks < fits.blocks * capacity.multiprocessors
    yield "theoretical_occupancy", fits.share
    yield "occupancy_limited_by", "grid size" if is_small else fits.limited_by or ""
    for name in ("grid", "block", "registers", "shared_bytes", "local_bytes"):
        yield name, getattr(kernel.first, name)


def line_table(launches: Sequence[CountedLaunch]) -> pd.DataFrame:
    """Return a row for each source line of each kernel, summed over its launches."""
    keys = ["name", "place", "text"]
    lines = [
        {"name": launch.instance, "place": place(line)} | line.model_dump()
        for launch in launches
        for line in launch.lines
    ]
    sums = dict.fromkeys(_COUNTS, "sum") | {"most_on_one_address": "max"}
    table = pd.DataFrame(lines, columns=[*keys, *_COUNTS]).groupby(keys, sort=False).agg(sums).reset_index()
    return table.assign(
        bank_conflicts=table.wavefronts - table.fewest_wavefronts,
        active_lanes=table.lane_steps / table.warp_steps.where(table.warp_steps > 0),
    )
