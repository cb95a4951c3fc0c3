"""Find parts of the GPU that a launch leaves idle. With no counters, these rules go by the launch alone."""

from collections.abc import Callable

from perfkit.device.capacity import WARP
from perfkit.explain import metrics as m
from perfkit.explain.load import Load, Suspect
from perfkit.plumbing.words import plural

_SHORTEST_US = 10.0  # under this, a kernel's time is mostly the latency of starting it and of its first loads
_ENOUGH_OCCUPANCY = 0.75
_LOCAL_BYTES_OF_LIBM = 48  # sinf and its like reserve up to this much for huge arguments, and rarely use it


def _too_few_blocks(load: Load) -> Suspect | None:
    kernel, sms = load.kernel, load.capacity.multiprocessors
    room = sms * kernel.occupancy(load.capacity).blocks
    grid = f"The grid has {plural(kernel.blocks, 'block')} of {plural(kernel.threads, 'thread')}"
    if kernel.first.device_us < _SHORTEST_US or not _grid_is_small(load):
        return None
    if kernel.blocks < sms:
        evidence = f"{grid}, so at least {sms - kernel.blocks} of the {sms} SMs have nothing to do."
    elif kernel.metrics and _waits_for_latency(load):
        evidence = f"{grid}, and the GPU could hold {room:,} at once."
    else:
        return None
    if not kernel.metrics:
        return Suspect("too few blocks", evidence) if kernel.blocks <= sms / 2 else None
    most = max(
        sms / kernel.blocks, _ENOUGH_OCCUPANCY * room / kernel.blocks if _waits_for_latency(load) else 0
    )
    return Suspect("too few blocks", evidence, 1 - 1 / most, load.overall, (m.ACTIVE_CYCLES, m.OCCUPANCY))


def _low_occupancy(load: Load) -> Suspect | None:
    kernel, fits = load.kernel, load.kernel.occupancy(load.capacity)
    if kernel.first.device_us < _SHORTEST_US or _grid_is_small(load):
        return None
    filled = load.lanes / WARP
    causes = {
        "registers": f"each thread takes {kernel.first.registers} registers",
        "shared memory": f"each block takes {kernel.first.shared_bytes / 1024:,.0f} KiB of shared memory",
    }
    cause = causes.get(str(fits.limited_by), f"a block has only {plural(kernel.threads, 'thread')}")
    evidence = f"An SM holds only {fits.share * filled:.0%} of the threads that it could, because {cause}."
    if not kernel.metrics:
        # A library's kernels have a low occupancy by design. Only counters can show that it hurts.
        is_own = kernel.first.local_bytes is not None
        doubt = "That costs time only if the kernel waits for memory, which counters would show."
        return (
            Suspect("low occupancy", f"{evidence} {doubt}") if is_own and fits.share * filled < 0.2 else None
        )
    if filled < 0.7:  # the empty lanes of its warps then keep the SM's units busy too
        after = {unit: load.busy[unit] * filled for unit in ("arithmetic", "L1")}
        return Suspect("low occupancy", evidence, 1 - fits.share * filled, after, (m.OCCUPANCY,))
    if fits.share > 0.5 or not _waits_for_latency(load):
        return None
    achieved = load.counters[m.OCCUPANCY] / 100
    busiest = max(load.counters.units.values())
    evidence += f" With {achieved:.0%} of its warps active, no unit is over {busiest:.0%} busy."
    return Suspect("low occupancy", evidence, 1 - achieved / _ENOUGH_OCCUPANCY, {}, (m.OCCUPANCY,))


def _uneven_blocks(load: Load) -> Suspect | None:
    share = load.counters[m.ACTIVE_CYCLES] / load.counters[m.MOST_ACTIVE_CYCLES]
    kernel = load.kernel
    if kernel.first.device_us < _SHORTEST_US or kernel.blocks < load.capacity.multiprocessors or share > 0.65:
        return None
    evidence = f"An average SM has work for only {share:.0%} of the time that the busiest one has."
    return Suspect(
        "uneven blocks", evidence, 1 - share, load.overall, (m.ACTIVE_CYCLES, m.MOST_ACTIVE_CYCLES)
    )


def _declared_local_memory(load: Load) -> Suspect | None:
    size = load.kernel.first.local_bytes or 0
    if load.kernel.metrics or size <= _LOCAL_BYTES_OF_LIBM:
        return None
    return Suspect("local memory", f"The compiler put {size:,} bytes of each thread in local memory.")


def narrow_loads(load: Load) -> str:
    """Return a remark on a kernel that keeps too few bytes in flight. It is no finding, as most plain kernels do."""
    counters = load.counters
    width = counters[m.USED_BYTES] / counters.requests
    waits = counters.stalls.get("long_scoreboard", 0.0) > 0.7 and max(load.busy.values()) < 0.7
    if load.kernel.first.device_us < _SHORTEST_US or width > 4 * WARP or not waits:
        return ""
    return (
        f"{load.kernel.name} mostly waits for memory, and keeps DRAM only {counters.units['DRAM']:.0%} busy. A warp's "
        f"access moves {width:.0f} bytes, so vectorized loads or several elements for each thread may help."
    )


def _grid_is_small(load: Load) -> bool:
    blocks, sms = load.kernel.blocks, load.capacity.multiprocessors
    return blocks < 0.8 * sms or blocks <= 0.5 * sms * load.kernel.occupancy(load.capacity).blocks


def _waits_for_latency(load: Load) -> bool:
    """Whether more warps would help. A kernel that feeds tensor cores hides latency with its pipeline instead."""
    return max(load.busy.values()) < 0.6 and load.busy.get("tensor cores", 0.0) < 0.2


RULES: tuple[Callable[[Load], Suspect | None], ...] = (
    _too_few_blocks,
    _low_occupancy,
    _uneven_blocks,
    _declared_local_memory,
)
