"""Decide whether a time has changed by more than its run-to-run noise."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from perfkit.timing import Timing

THRESHOLD = 0.05

# How far a median moves from one process to the next, which its own samples cannot show: a share of the time,
# and a floor in µs. benchmarks/gate.py tests CUPTI's. The others are allowances for a quiet host.
DRIFT = {"cupti": (0.015, 0.2), "events": (0.10, 2.0), "wall": (0.25, 5.0)}
_CONFIDENCE = 0.99
_UNKNOWN_SPREAD = 0.03  # for one or two samples, which is all that a very slow kernel gets
# The largest slowdown that throttling or other work may explain. A GPU's highest clock is several times its lowest.
_MOST_SLOWDOWN = 10


@dataclass(frozen=True)
class Change:
    """One pass, or the total, before and after. A missing time is NaN."""

    before_us: float
    after_us: float
    noise_us: float  # the largest difference that chance, or a throttled or busy GPU, could explain
    verdict: str

    @property
    def speedup(self) -> float:
        """NaN unless the two times were judged, so that a wrong variant is credited with nothing."""
        return self.before_us / self.after_us if self.after_us > 0 and self.noise_us >= 0 else math.nan


def change(before: Sequence[Timing], after: Sequence[Timing]) -> Change:
    """Return the change in the summed time of some passes, with its verdict.

    A change counts if it is over the threshold and over the noise. Requiring their sum would put the line at
    9% for a kernel of 5 µs, where a real 10% would often be missed.
    """
    before_us, after_us = (sum(timing.device_us for timing in side) for side in (before, after))
    share, least_us = max(DRIFT[timing.method] for timing in (*before, *after))
    least_us *= math.sqrt(len(before))
    shorter_us = min(before_us, after_us)
    sampling_us = math.hypot(*map(_margin_us, (*before, *after)))
    noise_us = math.hypot(sampling_us, max(share * shorter_us, least_us))
    longer = after if after_us > before_us else before
    noise_us += (1 - 1 / _MOST_SLOWDOWN) * sum(timing.device_us for timing in longer if timing.disturbances)

    difference_us, threshold_us = abs(after_us - before_us), THRESHOLD * shorter_us
    if difference_us <= threshold_us:
        verdict = "same" if sampling_us <= max(threshold_us, least_us) else "inconclusive"
    elif difference_us <= noise_us:
        verdict = "inconclusive"
    else:
        verdict = "slower" if after_us > before_us else "faster"
    return Change(before_us, after_us, noise_us, verdict)


def _margin_us(timing: Timing) -> float:
    """Return half the confidence interval of the median, whose standard error is 1.253 times a mean's."""
    count = len(timing.samples)
    if count < 3:
        return max(max(timing.samples) - min(timing.samples), _UNKNOWN_SPREAD * timing.device_us)
    return _t_quantile(count) * 1.253 * timing.noise * timing.device_us / math.sqrt(count)


@functools.cache
def _t_quantile(count: int) -> float:
    from scipy.special import stdtrit  # imported late, because scipy is slow to load

    return float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2))
