"""Run CUDA C on CPU tensors: the same source, built by a C++ compiler, in a process of its own."""

from perfkit.kernel.emulator.build import program
from perfkit.kernel.emulator.counts import CountedLaunch, LineCounts
from perfkit.kernel.emulator.run import Launch, emulated_launches, run
from perfkit.kernel.emulator.settings import Settings, counting, current, emulate, emulating, watch

__all__ = [
    "CountedLaunch",
    "Launch",
    "LineCounts",
    "Settings",
    "counting",
    "current",
    "emulate",
    "emulated_launches",
    "emulating",
    "program",
    "run",
    "watch",
]
