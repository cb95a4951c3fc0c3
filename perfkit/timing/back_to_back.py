"""Time calls by the clock in a loop that does not wait for the GPU, which is how an eager model makes them."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from perfkit.device import default_device

_ROUND_S, _FEWEST_CALLS = 0.015, 5


def back_to_back_us(calls: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Return the median wall time of each call in a loop that waits for the GPU only at its end.

    The calls take turns in rounds, so that a change in the host's speed falls on all of them.
    """
    synchronize = torch.get_device_module(default_device()).synchronize

    def loop_s(fn: Callable[[], object], count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            fn()
        synchronize()
        return (time.perf_counter() - start) / count

    for fn in calls.values():
        loop_s(fn, 2)  # compiles, and fills the allocator's cache
    counts = {name: max(_FEWEST_CALLS, round(_ROUND_S / loop_s(fn, 2))) for name, fn in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            seconds[name].append(loop_s(calls[name], counts[name]))
    return {name: 1e6 * statistics.median(times) for name, times in seconds.items()}
