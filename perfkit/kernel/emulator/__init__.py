"""Run CUDA C on CPU tensors: the same source, built by a C++ compiler, in a process of its own."""

from perfkit.kernel.emulator.build import program
from perfkit.kernel.emulator.run import Launch, emulated_launches, run
from perfkit.kernel.emulator.settings import Settings, current, emulate, emulating, watch

__all__ = [
    "Launch",
    "Settings",
    "current",
    "emulate",
    "emulated_launches",
    "emulating",
    "program",
    "run",
    "watch",
]
