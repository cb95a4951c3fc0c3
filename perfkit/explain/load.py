"""How hard a kernel works each part of the GPU, and what removing a cause would gain.

Evidence alone is no finding, since a kernel may be bound by something else. Each rule therefore says what share of the
time its cause accounts for, and how busy each unit would be without it. The smaller of the two gains counts.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

from perfkit.device.capacity import WARP, Capacity
from perfkit.explain import metrics as m
from perfkit.explain.kernels import ProfiledKernel

ATTAINABLE = 0.9  # of a unit's peak
_IN_AN_SM = ("tensor cores", "arithmetic", "L1")
_GLOBAL_STALLS = ("long_scoreboard", "lg_throttle", "drain")


@dataclass(frozen=True)
class Suspect:
    """A cause that becomes a finding if its gain is large enough."""

    kind: str
    evidence: str
    share: float | None = None  # of the kernel's time that it accounts for, if that is known
    after: dict[str, float] = field(
        default_factory=dict
    )  # how busy the units that it affects would be without it
    metrics: tuple[str, ...] = ()


class Load:
    """How hard one launch works each part of the GPU."""

    def __init__(self, kernel: ProfiledKernel, capacity: Capacity) -> None:
        self.kernel, self.capacity, self.counters = kernel, capacity, kernel.counters

    @cached_property
    def stretch(self) -> float:
        """Counting adds a few idle microseconds, so a short kernel is really busier by this factor."""
        return min(2.0, max(1.0, self.counters[m.DURATION] / 1000 / self.kernel.first.device_us))

    @cached_property
    def overall(self) -> dict[str, float]:
        """Each unit's share of its peak, over the whole GPU."""
        units = {unit: busy * self.stretch for unit, busy in self.counters.units.items()}
        return units | {"atomics": self._atomics}

    @cached_property
    def busy(self) -> dict[str, float]:
        """Likewise, but an SM's own units count only while that SM has work."""
        active = self.counters[m.ACTIVE_CYCLES] / self.counters[m.CYCLES]
        return self.overall | {u: busy / active for u, busy in self.counters.units.items() if u in _IN_AN_SM}

    @property
    def _atomics(self) -> float:
        busiest = self.counters.values.get(m.BUSIEST_ATOMIC_UNIT, 0.0) / 100
        # Atomics on one address wait for each other, and so fill only a third of their unit's cycles.
        return min(ATTAINABLE, 3 * busiest) if self.has_hot_address else busiest

    @property
    def has_hot_address(self) -> bool:
        values = self.counters.values
        return values.get(m.BUSIEST_ATOMIC_UNIT, 0.0) > 4 * values.get(m.ATOMIC_UNITS, 0.0)

    @property
    def lanes(self) -> float:
        """The threads in an average warp, which is fewer than 32 if a block's size is no multiple of that."""
        return self.kernel.threads / math.ceil(self.kernel.threads / WARP)

    def per_cycle(self, count: float) -> float:
        """Return `count` for each cycle of an SM that has work. L1 handles one wavefront in a cycle."""
        return count / (self.counters[m.ACTIVE_CYCLES] * self.capacity.multiprocessors)

    @property
    def memory_share(self) -> float:
        """The share of the time that less traffic could shorten. It helps less where only latency stalls a warp."""
        throughput = max(self.busy["DRAM"], self.busy["L2"], self._l1_without_shared) / ATTAINABLE
        stalled = sum(self.counters.stalls.get(reason, 0.0) for reason in _GLOBAL_STALLS)
        return min(1.0, max(throughput, stalled / 2))

    @property
    def _l1_without_shared(self) -> float:
        return max(0.0, self.busy["L1"] - self.per_cycle(self.counters[m.WAVEFRONTS]))

    def without(self, waste: float) -> dict[str, float]:
        """Return how busy memory would be if the kernel dropped this share of the sectors that it asks for."""
        counters, busy = self.counters, self.busy
        sectors = counters.all_sectors * (1 - waste)
        dram = min(1.0, sectors * m.SECTOR_BYTES / max(counters.dram_bytes, 1))
        l2 = min(1.0, sectors / max(counters[m.L2_SECTORS], 1))
        return {
            "DRAM": busy["DRAM"] * dram,
            "L2": busy["L2"] * l2,
            "L1": busy["L1"] - waste * self._l1_without_shared,
        }

    def gain(self, share: float, after: dict[str, float]) -> float:
        """Return the gain from saving `share` of the time, or less if a unit then reaches its peak."""
        return 1 / max(1 - share, max((self.busy | after).values()) / ATTAINABLE, 0.01)
