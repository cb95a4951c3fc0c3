"""The hardware counters that are read, under Nsight Compute's names, and the quantities that follow from them."""

from dataclasses import dataclass

from perfkit.device.capacity import WARP

SECTOR_BYTES, WAVEFRONT_BYTES = 32, 128
_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"

# In the order in which a bound is named when several units are about as busy. Traffic to DRAM also passes L2 and L1.
UNITS = {
    "tensor cores": [f"sm__pipe_tensor_cycles_active{_OF_PEAK}"],
    "arithmetic": [
        f"sm__{name}{_OF_PEAK}"
        for name in (
            "issue_active",
            "pipe_fma_cycles_active",
            "pipe_alu_cycles_active",
            "pipe_fp64_cycles_active",
            "inst_executed_pipe_xu",
        )
    ],
    "DRAM": [f"dram__throughput{_OF_PEAK}"],
    "L2": [f"lts__throughput{_OF_PEAK}"],
    "L1": [f"l1tex__throughput{_OF_PEAK}"],
}
_ABOUT_AS_BUSY = 0.08
_LATENCY_BELOW = 0.6  # of every unit's peak, which is also where Nsight Compute draws the line

# Why a warp could not issue its next instruction.
STALLS = {
    "long_scoreboard": "waiting for global or local memory",
    "lg_throttle": "a full queue for global or local memory",
    "drain": "stores that are still in flight",
    "short_scoreboard": "waiting for shared memory or a special function",
    "mio_throttle": "a full queue for shared memory or special functions",
    "tex_throttle": "a full queue for textures",
    "barrier": "waiting for the block's other warps",
    "membar": "waiting at a memory fence",
    "math_pipe_throttle": "a busy arithmetic unit",
    "gmma": "waiting for the tensor cores",
    "wait": "waiting for the result of the last instruction",
    "not_selected": "another warp's turn",
    "branch_resolving": "waiting for a branch's target",
    "no_instruction": "a miss in the instruction cache",
    "imc_miss": "a miss in the constant cache",
    "dispatch_stall": "a busy dispatcher",
    "sleeping": "a call of __nanosleep or a yield",
    "misc": "any other cause",
}
_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"

DURATION = "gpu__time_duration.sum"
BLOCKS = "sm__ctas_launched.sum"
CYCLES = "sm__cycles_elapsed.avg"
ACTIVE_CYCLES, MOST_ACTIVE_CYCLES = "sm__cycles_active.avg", "sm__cycles_active.max"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
# Blackwell has the second name of each pair.
DRAM_READ = ("dram__bytes_read.sum", "dram__bytes_op_read.sum")
DRAM_WRITTEN = ("dram__bytes_write.sum", "dram__bytes_op_write.sum")
L2_SECTORS = "lts__t_sectors_srcunit_tex.sum"
INSTRUCTIONS = "smsp__inst_executed.sum"
ACTIVE_LANES, WORKING_LANES = "smsp__thread_inst_executed.sum", "smsp__thread_inst_executed_pred_on.sum"
LOCAL_SECTORS, LOCAL_REQUESTS = (
    tuple(f"l1tex__t_{what}_pipe_lsu_mem_local_op_{op}.sum" for op in ("ld", "st"))
    for what in ("sectors", "requests")
)
ATOMIC_SECTORS, ATOMIC_REQUESTS = (
    tuple(f"l1tex__t_{what}_pipe_lsu_mem_global_op_{op}.sum" for op in ("atom", "red"))
    for what in ("sectors", "requests")
)
SKIPPED_ACCESSES = tuple(
    f"smsp__inst_executed_op_{op}_pred_off_all.sum"
    for op in ("shared_ld", "shared_st", "global_ld", "global_st")
)
ATOMIC_UNITS = f"lts__d_atomic_input_cycles_active{_OF_PEAK}"
BUSIEST_ATOMIC_UNIT = ATOMIC_UNITS.replace(".avg.", ".max.")
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
ATOMIC_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_atom.sum"
SHARED_ATOMICS = "smsp__inst_executed_op_shared_atom.sum"
SHARED_ATOMIC_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum"
COMPARE_AND_SWAPS = "smsp__inst_executed_op_shared_atom_dot_cas.sum"
# CUPTI counts these by patching the kernel's machine code, in one slow pass.
GLOBAL_SECTORS, GLOBAL_REQUESTS = "sm__sass_sectors_mem_global.sum", "sm__sass_inst_executed_op_global.sum"
USED_BYTES = tuple(f"sm__sass_data_bytes_mem_global_op_{op}.sum" for op in ("ld", "st", "ldgsts"))
WAVEFRONTS = "sm__sass_l1tex_pipe_lsu_wavefronts_mem_shared.sum"
SHARED_REQUESTS, SHARED_BYTES = "sm__sass_inst_executed_op_shared.sum", "sm__sass_data_bytes_mem_shared.sum"
MULTIPLY_ADDS = tuple(f"sm__sass_thread_inst_executed_op_{op}_pred_on.sum" for op in ("ffma", "dfma", "hfma"))

METRICS = (
    *(name for names in UNITS.values() for name in names),
    *(_STALL.format(reason) for reason in STALLS),
    *(DURATION, BLOCKS, CYCLES, ACTIVE_CYCLES, MOST_ACTIVE_CYCLES, OCCUPANCY),
    *(*DRAM_READ, *DRAM_WRITTEN, L2_SECTORS, INSTRUCTIONS, ACTIVE_LANES, WORKING_LANES, *SKIPPED_ACCESSES),
    *(*LOCAL_SECTORS, *LOCAL_REQUESTS, *ATOMIC_SECTORS, *ATOMIC_REQUESTS, ATOMIC_UNITS, BUSIEST_ATOMIC_UNIT),
    *(CONFLICTS, ATOMIC_CONFLICTS, SHARED_ATOMICS, SHARED_ATOMIC_WAVEFRONTS, COMPARE_AND_SWAPS),
    *(
        GLOBAL_SECTORS,
        GLOBAL_REQUESTS,
        *USED_BYTES,
        WAVEFRONTS,
        SHARED_REQUESTS,
        SHARED_BYTES,
        *MULTIPLY_ADDS,
    ),
)


def is_uncoalesced(sectors: float, fewest_sectors: float, requests: float) -> bool:
    """Return whether accesses touch far more sectors than they need. Misalignment alone adds one to a request."""
    return sectors >= 1.5 * fewest_sectors and sectors - fewest_sectors > requests


@dataclass(frozen=True)
class Counters:
    """One launch's counters. Whatever needs a counter that the GPU lacks raises a KeyError."""

    values: dict[str, float]

    def __getitem__(self, names: str | tuple[str, ...]) -> float:
        """Return one metric, or the sum of those of several that this GPU has."""
        if isinstance(names, str):
            return self.values[names]
        return sum(self.values[name] for name in [n for n in names if n in self.values] or names)

    @property
    def units(self) -> dict[str, float]:
        """How busy each unit is, as a share of its peak."""
        found = {unit: [self.values[n] for n in names if n in self.values] for unit, names in UNITS.items()}
        return {unit: max(percents) / 100 for unit, percents in found.items() if percents}

    @property
    def bound(self) -> str:
        """The unit that is closest to its peak, or "latency" if none is close."""
        units = self.units
        busiest = max(*units.values(), units["DRAM"], units["arithmetic"])
        if busiest < _LATENCY_BELOW:
            return "latency"
        return next(unit for unit, busy in units.items() if busy >= busiest - _ABOUT_AS_BUSY)

    @property
    def stalls(self) -> dict[str, float]:
        """Each reason's share of the cycles in which warps did not issue, the largest first."""
        cycles = {reason: self.values.get(_STALL.format(reason), 0.0) for reason in STALLS}
        total = sum(cycles.values())
        return {r: cycles[r] / total for r in sorted(cycles, key=lambda r: -cycles[r]) if cycles[r]}

    @property
    def dram_bytes(self) -> float:
        return self[DRAM_READ] + self[DRAM_WRITTEN]

    @property
    def requests(self) -> float:
        """The warps' loads and stores of global memory. Here and in `sectors`, atomics are left out."""
        return max(0.0, self[GLOBAL_REQUESTS] - self[ATOMIC_REQUESTS])

    @property
    def sectors(self) -> float:
        return max(0.0, self[GLOBAL_SECTORS] - self[ATOMIC_SECTORS])

    @property
    def all_sectors(self) -> float:
        """Also those of atomics and of local memory, and those of bulk copies (TMA), which only L2 sees."""
        return max(self[GLOBAL_SECTORS] + self[LOCAL_SECTORS], self[L2_SECTORS])

    @property
    def fewest_sectors(self) -> float:
        """The sectors that the same bytes could have been in. A warp whose lanes share one word still needs one."""
        return min(self.sectors, max(self.requests, self[USED_BYTES] / SECTOR_BYTES))

    @property
    def conflicts(self) -> float:
        """The wavefronts that bank conflicts add to loads and stores of shared memory.

        The hardware's count also has waits for other traffic, so it is capped by what the addresses can explain.
        """
        fewest = max(self[SHARED_REQUESTS] - self[SHARED_ATOMICS], self[SHARED_BYTES] / WAVEFRONT_BYTES)
        by_address = self[WAVEFRONTS] - min(self[SHARED_ATOMIC_WAVEFRONTS], self[WAVEFRONTS]) - fewest
        return max(0.0, min(self[CONFLICTS] - self[ATOMIC_CONFLICTS], by_address))

    @property
    def multiply_adds(self) -> float:
        """In warp instructions."""
        return self[MULTIPLY_ADDS] / WARP
