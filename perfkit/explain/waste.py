"""Find work that a kernel does in vain, from its hardware counters."""

from collections.abc import Callable

from perfkit.device.capacity import SCHEDULERS
from perfkit.explain import metrics as m
from perfkit.explain.load import ATTAINABLE, Load, Suspect
from perfkit.plumbing.words import number


def _uncoalesced(load: Load) -> Suspect | None:
    counters = load.counters
    sectors, fewest = counters.sectors, counters.fewest_sectors
    if not m.is_uncoalesced(sectors, fewest, counters.requests):
        return None
    waste = (sectors - fewest) / counters.all_sectors
    evidence = (
        f"A warp's load or store touches {sectors / counters.requests:.1f} sectors of 32 bytes on average, "
        f"where {fewest / counters.requests:.1f} would hold its data."
    )
    metrics = (m.GLOBAL_SECTORS, m.GLOBAL_REQUESTS, *m.USED_BYTES[:2])
    return Suspect("uncoalesced", evidence, waste * load.memory_share, load.without(waste), metrics)


def _bank_conflicts(load: Load) -> Suspect | None:
    conflicts, wavefronts = load.counters.conflicts, load.counters[m.WAVEFRONTS]
    if conflicts <= 0.25 * wavefronts:
        return None
    share = load.per_cycle(conflicts)
    evidence = (
        f"Shared memory takes {wavefronts / (wavefronts - conflicts):.1f} times the passes that it needs, "
        f"and the extra ones fill {min(share, 1):.0%} of its cycles."
    )
    after = {"L1": load.busy["L1"] - share}
    return Suspect("bank conflicts", evidence, share / ATTAINABLE, after, (m.CONFLICTS, m.WAVEFRONTS))


def _divergence(load: Load) -> Suspect | None:
    counters = load.counters
    if counters[m.COMPARE_AND_SWAPS] > 0.02 * counters[m.INSTRUCTIONS]:  # lanes that retry an atomic
        return None
    active, working = (
        counters[name] / counters[m.INSTRUCTIONS] for name in (m.ACTIVE_LANES, m.WORKING_LANES)
    )
    # A short branch is compiled to predicates. So is much else, which idles up to a quarter of the lanes, and more
    # where whole warps skip their accesses, as in a tree reduction.
    skipped = sum(counters.values.get(name, 0.0) for name in m.SKIPPED_ACCESSES) / counters[m.INSTRUCTIONS]
    lanes = working if working < 0.6 * load.lanes and skipped < 0.02 else active
    if (waste := 1 - lanes / load.lanes) < 0.2:
        return None
    busy = load.busy
    evidence = f"Only {lanes:.1f} of a warp's {load.lanes:.0f} lanes work in an average instruction."
    share = waste * max(busy["arithmetic"], busy["L1"]) / ATTAINABLE
    after = {unit: busy[unit] * (1 - waste) for unit in ("arithmetic", "L1")}
    return Suspect("divergence", evidence, share, after, (m.ACTIVE_LANES, m.WORKING_LANES, m.INSTRUCTIONS))


def _local_memory(load: Load) -> Suspect | None:
    counters = load.counters
    if not (local := counters[m.LOCAL_SECTORS]):
        return None
    waste = local / counters.all_sectors
    size = load.kernel.first.local_bytes
    evidence = (
        f"Spilled registers or arrays{f' of {size:,} bytes a thread' if size else ''} cause "
        f"{waste:.0%} of the traffic to local and global memory, or {number(local * m.SECTOR_BYTES / 1e6)} MB."
    )
    # Each access is an instruction, and about two more compute its address.
    instructions = min(0.75, 3 * counters[m.LOCAL_REQUESTS] / counters[m.INSTRUCTIONS])
    after = load.without(waste) | {"arithmetic": load.busy["arithmetic"] * (1 - instructions)}
    share = max(waste * load.memory_share, instructions * load.busy["arithmetic"] / ATTAINABLE)
    return Suspect("local memory", evidence, share, after, m.LOCAL_SECTORS)


def _global_atomics(load: Load) -> Suspect | None:
    counters = load.counters
    if not (sectors := counters[m.ATOMIC_SECTORS]):
        return None
    evidence = f"Warps send {counters[m.ATOMIC_REQUESTS]:,.0f} atomics to global memory"
    waste = sectors / counters.all_sectors
    after = load.without(waste) | {"atomics": 0.0}
    if load.has_hot_address:
        evidence += ", which queue up at a few addresses."
        share = load.busy["atomics"] / ATTAINABLE
    else:
        evidence += f", which are {waste:.0%} of its traffic."
        share = waste * max(load.busy["atomics"] / ATTAINABLE, load.memory_share)
        after["DRAM"] = load.busy["DRAM"]  # plain stores to as many addresses would need as much
    metrics = (*m.ATOMIC_REQUESTS, m.BUSIEST_ATOMIC_UNIT)
    return Suspect("atomics", evidence, share, after, metrics)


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
    return Suspect("atomics", evidence, share / ATTAINABLE, after, metrics)


def _little_reuse(load: Load) -> Suspect | None:
    counters = load.counters
    loads = counters.requests + counters[m.SHARED_REQUESTS]
    wasteful = m.is_uncoalesced(counters.sectors, counters.fewest_sectors, counters.requests)
    wasteful |= counters.conflicts > 0.25 * counters[m.WAVEFRONTS]
    wasteful |= counters[m.LOCAL_REQUESTS] + counters[m.SHARED_ATOMICS] > 0.1 * loads
    is_product = loads / 3 <= counters.multiply_adds <= 4 * loads and load.busy["tensor cores"] < 0.1
    rereads = loads * m.WAVEFRONT_BYTES / max(counters.dram_bytes, 1)
    if counters.bound not in ("L1", "L2") or wasteful or not is_product or rereads < 8:
        return None
    evidence = (
        f"It keeps {counters.bound} {counters.units[counters.bound]:.0%} busy with "
        f"{loads / counters.multiply_adds:.1f} loads for each multiply-add, and loads the same data many times."
    )
    after = {"L1": 0.0, "L2": 0.0, "arithmetic": load.per_cycle(counters.multiply_adds) / SCHEDULERS}
    metrics = (m.GLOBAL_REQUESTS, m.SHARED_REQUESTS, m.MULTIPLY_ADDS[0])
    return Suspect("little reuse", evidence, 1.0, after, metrics)


RULES: tuple[Callable[[Load], Suspect | None], ...] = (
    _uncoalesced,
    _bank_conflicts,
    _divergence,
    _local_memory,
    _global_atomics,
    _shared_atomics,
    _little_reuse,
)
