"""Find work that a kernel does in vain, from its hardware counters.

Waste alone is no finding, since a kernel may be bound by something else. Each rule therefore says what share of the
time the waste accounts for, and how busy each unit would be without it. The smaller of the two gains counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from perfkit.device.capacity import WARP, Capacity
from perfkit.explain import metrics as m
from perfkit.explain.kernels import ProfiledKernel
from perfkit.plumbing.words import number

ATTAINABLE = 0.9  # of a unit's peak
_IN_AN_SM = ("tensor cores", "arithmetic", "L1")
_GLOBAL_STALLS = ("long_scoreboard", "lg_throttle", "drain")
_SCHEDULERS = 4


@dataclass(frozen=True)
class Suspect:
    """A cause that becomes a finding if its gain is large enough."""

    kind: str
    evidence: str
    gain: float | None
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
        return max(throughput, sum(self.counters.stalls.get(reason, 0.0) for reason in _GLOBAL_STALLS) / 2)

    @property
    def _l1_without_shared(self) -> float:
        return max(0.0, self.busy["L1"] - self.per_cycle(self.counters[m.WAVEFRONTS]))

    def with_traffic(self, sectors: float, waste: float) -> dict[str, float]:
        """Return how busy memory would be if the kernel asked for only `sectors`, and so dropped `waste` of them."""
        counters, busy = self.counters, self.busy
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


def _uncoalesced(load: Load) -> Suspect | None:
    counters = load.counters
    sectors, fewest = counters.sectors, counters.fewest_sectors
    if not fewest or sectors < 1.5 * fewest:  # rows that are merely misaligned stay under this
        return None
    waste = 1 - fewest / sectors
    others = counters[m.LOCAL_SECTORS] + counters[m.ATOMIC_SECTORS]
    waste *= sectors / (sectors + others)
    evidence = (
        f"A warp's load or store touches {sectors / counters.requests:.1f} sectors of 32 bytes on average, "
        f"where {fewest / counters.requests:.1f} would hold its data."
    )
    gain = load.gain(waste * min(1.0, load.memory_share), load.with_traffic(fewest + others, waste))
    return Suspect("uncoalesced", evidence, gain, (m.GLOBAL_SECTORS, m.GLOBAL_REQUESTS, *m.USED_BYTES[:2]))


def _bank_conflicts(load: Load) -> Suspect | None:
    conflicts, wavefronts = load.counters.conflicts, load.counters[m.WAVEFRONTS]
    if conflicts <= 0.25 * wavefronts:
        return None
    share = load.per_cycle(conflicts)
    evidence = (
        f"Shared memory takes {wavefronts / (wavefronts - conflicts):.1f} times the passes that it needs, "
        f"and the extra ones fill {min(share, 1):.0%} of its cycles."
    )
    gain = load.gain(share / ATTAINABLE, {"L1": load.busy["L1"] - share})
    return Suspect("bank conflicts", evidence, gain, (m.CONFLICTS, m.WAVEFRONTS))


def _divergence(load: Load) -> Suspect | None:
    counters = load.counters
    if counters[m.COMPARE_AND_SWAPS] > 0.02 * counters[m.INSTRUCTIONS]:  # lanes that retry an atomic
        return None
    active, working = (
        counters[name] / counters[m.INSTRUCTIONS] for name in (m.ACTIVE_LANES, m.WORKING_LANES)
    )
    # A short branch is compiled to predicates. So is much else, which idles up to a quarter of the lanes.
    lanes = working if working < 0.6 * load.lanes else active
    if (waste := 1 - lanes / load.lanes) < 0.2:
        return None
    busy = load.busy
    evidence = f"Only {lanes:.1f} of a warp's {load.lanes:.0f} lanes work in an average instruction."
    share = waste * max(busy["arithmetic"], busy["L1"]) / ATTAINABLE
    gain = load.gain(share, {unit: busy[unit] * (1 - waste) for unit in ("arithmetic", "L1")})
    return Suspect("divergence", evidence, gain, (m.WORKING_LANES, m.INSTRUCTIONS))


def _local_memory(load: Load) -> Suspect | None:
    counters = load.counters
    if not (local := counters[m.LOCAL_SECTORS]):
        return None
    others = counters[m.GLOBAL_SECTORS]
    waste = local / (local + others)
    size = load.kernel.first.local_bytes
    evidence = (
        f"Spilled registers or arrays{f' of {size:,} bytes a thread' if size else ''} cause "
        f"{waste:.0%} of the traffic to local and global memory, or {number(local * m.SECTOR_BYTES / 1e6)} MB."
    )
    # Each access is an instruction, and about two more compute its address.
    instructions = min(0.75, 3 * counters[m.LOCAL_REQUESTS] / counters[m.INSTRUCTIONS])
    after = load.with_traffic(others, waste) | {"arithmetic": load.busy["arithmetic"] * (1 - instructions)}
    share = max(waste * min(1.0, load.memory_share), instructions * load.busy["arithmetic"] / ATTAINABLE)
    return Suspect("local memory", evidence, load.gain(share, after), m.LOCAL_SECTORS)


def _global_atomics(load: Load) -> Suspect | None:
    counters = load.counters
    if not (sectors := counters[m.ATOMIC_SECTORS]):
        return None
    evidence = f"Warps send {counters[m.ATOMIC_REQUESTS]:,.0f} atomics to global memory"
    others = counters.sectors + counters[m.LOCAL_SECTORS]
    waste = sectors / (sectors + others)
    after = load.with_traffic(others, waste) | {"atomics": 0.0}
    if load.has_hot_address:
        evidence += ", which queue up at a few addresses."
        share = load.busy["atomics"] / ATTAINABLE
    else:
        evidence += f", which are {waste:.0%} of its traffic."
        share = max(load.busy["atomics"] / ATTAINABLE, waste * min(1.0, load.memory_share))
        after["DRAM"] = load.busy["DRAM"]  # plain stores to as many addresses would need as much
    metrics = (*m.ATOMIC_REQUESTS, m.BUSIEST_ATOMIC_UNIT)
    return Suspect("atomics", evidence, load.gain(share, after), metrics)


def _shared_atomics(load: Load) -> Suspect | None:
    counters = load.counters
    atomics, wavefronts = counters[m.SHARED_ATOMICS], counters[m.SHARED_ATOMIC_WAVEFRONTS]
    if not atomics:
        return None
    if retries := counters[m.COMPARE_AND_SWAPS]:
        cause = "They are compare-and-swap loops, which repeat until each lane has had its turn."
    elif wavefronts > 8 * atomics:  # random addresses take 3 or 4 passes, which no one can avoid
        cause = f"A warp's atomic takes {wavefronts / atomics:.0f} passes, since its lanes collide."
    else:
        return None
    share = load.per_cycle(wavefronts + retries)  # each try also loads the word
    instructions = min(0.75, 5 * retries / counters[m.INSTRUCTIONS])
    after = {"L1": load.busy["L1"] - share, "arithmetic": load.busy["arithmetic"] * (1 - instructions)}
    evidence = f"Atomics fill {min(share, 1):.0%} of shared memory's cycles. {cause}"
    metrics = (m.SHARED_ATOMIC_WAVEFRONTS, m.COMPARE_AND_SWAPS)
    return Suspect("atomics", evidence, load.gain(share / ATTAINABLE, after), metrics)


def _little_reuse(load: Load) -> Suspect | None:
    counters = load.counters
    loads = counters.requests + counters[m.SHARED_REQUESTS]
    wasteful = (
        counters.sectors > 1.5 * counters.fewest_sectors or counters.conflicts > 0.25 * counters[m.WAVEFRONTS]
    )
    wasteful |= counters[m.LOCAL_REQUESTS] + counters[m.SHARED_ATOMICS] > 0.1 * loads
    is_product = loads / 3 <= counters.multiply_adds <= 4 * loads and load.busy["tensor cores"] < 0.1
    rereads = loads * m.WAVEFRONT_BYTES / max(counters.dram_bytes, 1)
    if counters.bound not in ("L1", "L2") or wasteful or not is_product or rereads < 8:
        return None
    evidence = (
        f"It keeps {counters.bound} {counters.units[counters.bound]:.0%} busy with "
        f"{loads / counters.multiply_adds:.1f} loads for each multiply-add, and loads the same data many times."
    )
    after = {"L1": 0.0, "L2": 0.0, "arithmetic": load.per_cycle(counters.multiply_adds) / _SCHEDULERS}
    metrics = (m.GLOBAL_REQUESTS, m.SHARED_REQUESTS, m.MULTIPLY_ADDS[0])
    return Suspect("little reuse", evidence, load.gain(1.0, after), metrics)


RULES: tuple[Callable[[Load], Suspect | None], ...] = (
    _uncoalesced,
    _bank_conflicts,
    _divergence,
    _local_memory,
    _global_atomics,
    _shared_atomics,
    _little_reuse,
)
