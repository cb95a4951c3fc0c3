"""What an answer must do beyond being right. Each goal is a count from the emulator, so it needs no GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from perfkit.kernel.emulator.activity import SECTOR_BYTES, Activity, Array
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.figures import plot_sectors
from perfkit.plumbing.words import plural
from perfkit.report.style import Plot


@dataclass(frozen=True)
class Finding:
    met: bool
    text: str
    line: int = 0
    picture: Plot | None = None


Goal = Callable[[Launch, Activity], Finding]


def shared_by_threads(name: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        share = math.ceil(array.bytes / array.item_bytes / (launch.blocks * launch.block))
        counts = f"busiest thread goes to `{name}` {_times(array.most_by_thread)}"
        if array.most_by_thread <= 2 * share + 4:
            return Finding(True, f"The work is shared out: the {counts}.")
        return Finding(
            False, f"The {counts}, and an even share is {share}. Give every thread a part of the work."
        )

    return goal


def written_once(name: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        if (repeats := array.written_bytes / array.bytes) <= 1.05:
            return Finding(True, "")
        counts = f"The elements of `{name}` are written {repeats:,.1f} times each, on average."
        return Finding(
            False, f"{counts} Threads repeat each other's work: check where each loop starts, and its step."
        )

    return goal


def shared_by_blocks(name: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        array = _tensor(launch, activity, name)
        share = math.ceil(array.bytes / array.item_bytes / launch.blocks)
        counts = f"The busiest block goes to `{name}` {_times(array.most_by_block)}, and an even share is {share:,}."
        met = array.most_by_block <= 2 * share + launch.block
        advice = " A block runs on one multiprocessor, so give every block a part of the work."
        return Finding(met, counts + advice * (not met))

    return goal


def coalesced(*names: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        worst = max((_tensor(launch, activity, name) for name in names), key=_sectors_over_fewest)
        excess = _sectors_over_fewest(worst)
        counts = f"The warps touch {excess:.1f}× as many {SECTOR_BYTES}-byte sectors of `{worst.name}` as they need."
        if excess <= 1.5:  # a row that starts inside a sector costs one more
            return Finding(True, counts)
        advice = "Neighbouring threads should take neighbouring addresses."
        picture = plot_sectors({f"your kernel, on {worst.name}": worst.worst_offsets}, worst.item_bytes)
        return Finding(False, f"{counts} {advice}", worst.worst_line, picture)

    return goal


def wide(*names: str) -> Goal:
    def goal(launch: Launch, activity: Activity) -> Finding:
        arrays = [_tensor(launch, activity, name) for name in names]
        shares = {each.name: each.wide_bytes / (each.read_bytes + each.written_bytes or 1) for each in arrays}
        listed = ", ".join(f"{share:.0%} of `{name}`" for name, share in shares.items())
        met = min(shares.values()) >= 0.9
        advice = (
            " Copy a whole `float4` to or from memory in one assignment: `v[i].x` alone moves four bytes."
        )
        return Finding(met, f"Moved 16 bytes at a time: {listed}." + advice * (not met))

    return goal


def combined_in_a_tree(_: Launch, activity: Activity) -> Finding:
    most = sum(array.most_by_thread for array in activity.arrays if array.shared)
    counts = f"The busiest thread goes to shared memory {_times(most)}."
    advice = " The others wait for it. Add the partial sums in pairs, and halve their number in each round."
    return Finding(most <= 80, counts + advice * (most > 80))


def few_atomics(launch: Launch, activity: Activity) -> Finding:
    each_block = math.ceil(sum(array.atomics for array in activity.arrays) / launch.blocks)
    met = each_block <= launch.block // 32
    advice = (
        " Atomics on one address take turns. Add within the block first, and let one thread write its total."
    )
    counts = f"A block makes {plural(each_block, 'atomic update')}."
    return Finding(met, counts * bool(each_block) + advice * (not met))


def shuffles_for_barriers(_: Launch, activity: Activity) -> Finding:
    met = activity.barriers <= 2 and activity.warp_waits > 0
    shuffles = f"{activity.warp_waits or 'no'} shuffles"
    counts = f"A block stops at `__syncthreads()` {_times(activity.barriers)}, and a thread joins {shuffles}."
    return Finding(met, counts + " With shuffles inside each warp, one barrier is enough." * (not met))


def _tensor(launch: Launch, activity: Activity, name: str) -> Array:
    return next(array for array in launch.named(activity) if array.name == name and not array.shared)


def _sectors_over_fewest(array: Array) -> float:
    return array.sectors / (array.fewest_sectors or 1)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
