"""The tables and figures that deform_conv's notebook shows."""

from perfkit.learn.stories.deform_conv.accuracy import error_by_width, fixed_tolerance, sampling_points
from perfkit.learn.stories.deform_conv.detector import Run, Trainer
from perfkit.learn.stories.deform_conv.eager import wall_times
from perfkit.learn.stories.deform_conv.lessons import versions
from perfkit.learn.stories.deform_conv.speed import by_offset_size, float16_gain, time_by_kernel
from perfkit.learn.stories.deform_conv.training import training
from perfkit.learn.stories.deform_conv.verdict import by_case, by_clock, targets
from perfkit.ops.deform_conv.versions import FOLDER

rungs = versions  # the released name

__all__ = [
    "FOLDER",
    "Run",
    "Trainer",
    "by_case",
    "by_clock",
    "by_offset_size",
    "error_by_width",
    "fixed_tolerance",
    "float16_gain",
    "rungs",
    "sampling_points",
    "targets",
    "time_by_kernel",
    "training",
    "versions",
    "wall_times",
]
