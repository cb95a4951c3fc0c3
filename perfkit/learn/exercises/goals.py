"""What an answer must do beyond being correct. Each goal is judged by counts from the emulator, so it needs no GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from perfkit.kernel import CountedLaunch
from perfkit.kernel.emulator.activity import SECTOR_BYTES, Activity, Array
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.figures import plot_sectors
from perfkit.plumbing.words import plural
from perfkit.report.style import Plot


@dataclass(frozen=True)
class Finding:
    met: bool
    counts: str  # what was measured
    advice: str  # shown only if the goal is not met
    line: int = 0
    picture: Plot | None = None


Goal = Callable[[Launch, Activity], Finding]
CountedGoal = Callable[[CountedLaunch], Finding]


def shared_by_threads(name: str, slack: int = 2) -> Goal:
    """No thread may make much more than an even share of the accesses to this tensor."""

    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        share = math.ceil(array.bytes / array.item_bytes / (launch.blocks * launch.block))
        return Finding(
            array.most_by_thread <= slack * share + 4,
            f"The busiest thread accesses `{name}` {_times(array.most_by_thread)}, and an even share is {share}.",
            "Give every thread a part of the work.",
        )

    return goal


def shared_by_blocks(name: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        share = math.ceil(array.bytes / array.item_bytes / launch.blocks)
        return Finding(
            array.most_by_block <= 2 * share + launch.block,
            f"The busiest block accesses `{name}` {_times(array.most_by_block)}, and an even share is {share:,}.",
            "A block runs on one SM, so give every block a part of the work.",
        )

    return goal


def written_once(name: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        repeats = array.written_bytes / array.bytes
        met = repeats <= 1.05
        return Finding(
            met,
            "" if met else f"The elements of `{name}` are written {repeats:,.1f} times each, on average.",
            "Threads repeat each other's work: check where each loop starts, and its step.",
        )

    return goal


def coalesced(*names: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        worst = max((_tensor(launch, activity, name) for name in names), key=_sectors_over_fewest)
        excess = _sectors_over_fewest(worst)
        counts = f"The warps touch {excess:.1f}× as many {SECTOR_BYTES}-byte sectors of `{worst.name}` as they need."
        advice = "Consecutive threads should access consecutive addresses."
        if excess <= 1.5:  # a row that starts inside a sector costs one more
            return Finding(True, counts, advice)
        picture = plot_sectors({f"your kernel, on {worst.name}": worst.worst_offsets}, worst.item_bytes)
        return Finding(False, counts, advice, worst.worst_line, picture)

    return goal


def vectorized(*names: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        arrays = [_tensor(launch, activity, name) for name in names]
        shares = [array.wide_bytes / (array.read_bytes + array.written_bytes or 1) for array in arrays]
        listed = ", ".join(f"{share:.0%} of `{name}`" for name, share in zip(names, shares, strict=True))
        return Finding(
            min(shares) >= 0.9,
            f"Moved 16 bytes at a time: {listed}.",
            "Copy a whole `float4` to or from memory in one assignment: `v[i].x` alone moves four bytes.",
        )

    return goal


def combined_in_a_tree(_: Launch, activity: Activity) -> Finding:
    accesses = sum(array.most_by_thread for array in activity.arrays if array.shared)
    return Finding(
        accesses <= 80,
        f"The busiest thread accesses shared memory {_times(accesses)}.",
        "The others wait for it. Add the partial sums in pairs, and halve their number in each round.",
    )


def few_atomics(launch: Launch, activity: Activity) -> Finding:
    per_block = math.ceil(sum(array.atomics for array in activity.arrays) / launch.blocks)
    return Finding(
        per_block <= launch.block // 32,
        f"A block makes {plural(per_block, 'atomic update')}." if per_block else "",
        "Atomics on one address are serialized. Add within the block first, and let one thread write its total.",
    )


def shuffles_for_barriers(_: Launch, activity: Activity) -> Finding:
    shuffles = f"{activity.warp_waits or 'no'} shuffles"
    return Finding(
        activity.barriers <= 2 and activity.warp_waits > 0,
        f"A block stops at `__syncthreads()` {_times(activity.barriers)}, and a thread joins {shuffles}.",
        "With shuffles inside each warp, one barrier is enough.",
    )


def shared_memory_shared_out(most: int) -> Goal:
    """No thread may access shared memory more than `most` times. One that works alone has no bank conflicts."""

    def goal(_: Launch, activity: Activity) -> Finding:
        accesses = sum(array.most_by_thread for array in activity.arrays if array.shared)
        met = accesses <= most
        counts = "" if met else f"The busiest thread accesses shared memory {_times(accesses)}."
        return Finding(met, counts, "The others wait for it. Give every thread a part of the work.")

    return goal


def no_bank_conflicts(launch: CountedLaunch) -> Finding:
    worst = max(launch.lines, key=lambda line: line.wavefronts - line.fewest_wavefronts)
    passes = sum(line.wavefronts for line in launch.lines)
    fewest = sum(line.fewest_wavefronts for line in launch.lines)
    if passes <= 1.1 * fewest:
        excess = f"Shared memory takes {passes / (fewest or 1):.1f}× the passes that it needs."
        return Finding(
            True, excess if fewest else "It uses no shared memory, so it has no bank conflicts.", ""
        )
    return Finding(
        False,
        f"Bank conflicts: at line {worst.line}, shared memory takes "
        f"{worst.wavefronts / worst.fewest_wavefronts:.1f}× the passes that it needs.",
        "A float's bank is its index modulo 32, and a warp's lanes should all be in different banks.",
        worst.line,
    )


def few_global_atomics(per_block: int) -> CountedGoal:
    def goal(launch: CountedLaunch) -> Finding:
        worst = max(launch.lines, key=lambda line: line.atomics - line.shared_atomics)
        total = sum(line.atomics - line.shared_atomics for line in launch.lines)
        average = math.ceil(total / math.prod(launch.grid))
        return Finding(
            average <= per_block,
            f"A block sends {plural(average, 'atomic')} to global memory, and {per_block:,} are enough.",
            "Those on one address wait for each other, across the whole GPU. Combine them within the block first.",
            worst.line,
        )

    return goal


def _tensor(launch: Launch, activity: Activity, name: str) -> Array:
    return next(array for array in launch.named_arrays(activity) if array.name == name and not array.shared)


def _sectors_over_fewest(array: Array) -> float:
    return array.sectors / (array.fewest_sectors or 1)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
