"""The tables and figures that deform_conv's notebook shows."""

from perfkit.ops.deform_conv.story.accuracy import error_by_width, fixed_tolerance, sampling_points
from perfkit.ops.deform_conv.story.lessons import rungs
from perfkit.ops.deform_conv.story.speed import by_offset_size, float16_gain, time_by_kernel
from perfkit.ops.deform_conv.story.training import training
from perfkit.ops.deform_conv.story.verdict import by_case, targets

__all__ = [
    "by_case",
    "by_offset_size",
    "error_by_width",
    "fixed_tolerance",
    "float16_gain",
    "rungs",
    "sampling_points",
    "targets",
    "time_by_kernel",
    "training",
]
