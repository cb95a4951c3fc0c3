"""Time one callable on the GPU, and measure the GPU's own limits."""

from perfkit.timing.back_to_back import back_to_back_us
from perfkit.timing.calibrate import limits
from perfkit.timing.result import KernelTime, Timing, TimingWarning
from perfkit.timing.timer import measure

__all__ = ["KernelTime", "Timing", "TimingWarning", "back_to_back_us", "limits", "measure"]
