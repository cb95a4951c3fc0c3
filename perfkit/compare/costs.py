"""What GPU time does not show: a call's wall time, its host time and its peak memory."""

from collections.abc import Iterator
from typing import NamedTuple

from perfkit.compare.noise import DRIFT, THRESHOLD
from perfkit.plumbing.words import number
from perfkit.results import Row
from perfkit.timing import Timing

# By the names that `fail_on` takes: what each is called, and the fault that its growth can be.
NOUNS = {"wall": "wall time", "memory": "peak memory"}
FAULTS = {"wall": "slower in wall time", "memory": "larger in peak memory"}

# Among the 11 processes of data/gate.json, unchanged code moved by up to 73 µs forward, and by up to 402 µs
# backward, which autograd hands to another thread. As ratios those moves reach 1.7× and 2.5×, so a share is no use.
_LEAST_US = {"forward": 250.0, "backward": 1000.0}
# Peak memory did not move there at all. But torch's allocator may hand out a block that is up to 1 MiB too large.
_MEMORY_SHARE, _SLACK_BYTES, _LEAST_BYTES = 0.10, 2**20, 4096


class Growth(NamedTuple):
    ratio: float
    phase: str
    words: str


def wall_us(row: Row | None, phase: str) -> float | None:
    """Return the wall time of a pass or of the total, or None if it was not timed."""
    timings = _timings(row, phase)
    return sum(timing.wall_us for timing in timings) if timings else None


def peak_bytes(row: Row | None, phase: str) -> int | None:
    """Return the peak memory of a pass, or for the total that of the larger pass."""
    return max((t.peak_bytes for t in _timings(row, phase) if t.peak_bytes is not None), default=None)


def _timings(row: Row | None, phase: str) -> list[Timing]:
    return [timing for name, timing in row.timings.items() if phase in (name, "total")] if row else []


def growth(before: Row, after: Row) -> dict[str, Growth]:
    """Return the largest growth in any pass, for each of "wall" and "memory" that grew by more than its noise."""
    found = {}
    for cost, grown in (("wall", _wall_growth), ("memory", _memory_growth)):
        passes = [grown(phase, old, after.timings[phase]) for phase, old in before.timings.items()]
        if largest := max((first for each in passes if (first := next(each, None))), default=None):
            found[cost] = largest
    return found


def _wall_growth(phase: str, old: Timing, new: Timing) -> Iterator[Growth]:
    """Count only what a longer GPU time does not explain, since that is judged by itself."""
    explained_us = max(new.device_us - old.device_us, 0)
    noise_us = max(_LEAST_US.get(phase, _LEAST_US["backward"]), DRIFT["wall"][0] * old.host_us)
    # Host time that a long kernel hides in one call is still paid for in a model.
    clocks = [("host", old.host_us, new.host_us, noise_us)]
    if not new.disturbances:
        clocks.insert(0, ("wall", old.wall_us, new.wall_us, max(noise_us, THRESHOLD * old.wall_us)))
    for clock, was_us, now_us, least_us in clocks:
        if now_us - was_us - explained_us > least_us:
            words = f"the {phase} pass's {clock} time went from {number(was_us)} to {number(now_us)} µs"
            yield Growth(now_us / max(was_us, 1), phase, words)


def _memory_growth(phase: str, old: Timing, new: Timing) -> Iterator[Growth]:
    was, now = old.peak_bytes, new.peak_bytes
    if was is None or now is None:
        return
    if now - was > max(_MEMORY_SHARE * was, min(was, _SLACK_BYTES), _LEAST_BYTES):
        words = f"the {phase} pass's peak went from {number(was / 2**20)} to {number(now / 2**20)} MiB"
        yield Growth(now / max(was, 1), phase, words)


def lagging_wall_gain(before: Row | None, after: Row | None, gain: float) -> float | None:
    """Return the speed-up in wall time, if it is under half of `gain`, or saves under half as large a share."""
    was_us, now_us = wall_us(before, "total"), wall_us(after, "total")
    if was_us and now_us and (was_us / now_us < gain / 2 or 1 - now_us / was_us < (1 - 1 / gain) / 2):
        return was_us / now_us
    return None
