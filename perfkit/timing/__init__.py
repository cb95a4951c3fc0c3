"""One callable, one number: how long it keeps the GPU busy."""

from perfkit.timing.calibrate import limits
from perfkit.timing.result import KernelTime, Timing, TimingWarning
from perfkit.timing.timer import measure

__all__ = ["KernelTime", "Timing", "TimingWarning", "limits", "measure"]
