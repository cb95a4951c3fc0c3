"""Compile CUDA C and launch it on torch tensors, on a GPU or in the emulator."""

from perfkit.kernel.bound import Varying, bind
from perfkit.kernel.emulator import CountedLaunch, LineCounts, counting, emulate, emulated_launches, emulating
from perfkit.kernel.errors import CompileError, KernelError, NoGPUError
from perfkit.kernel.launch import Kernel, Target, target
from perfkit.kernel.noted import NotedLaunch, noting_launches
from perfkit.kernel.tma import tensor_map

__all__ = [
    "CompileError",
    "CountedLaunch",
    "Kernel",
    "KernelError",
    "LineCounts",
    "NoGPUError",
    "NotedLaunch",
    "Target",
    "Varying",
    "bind",
    "counting",
    "emulate",
    "emulated_launches",
    "emulating",
    "noting_launches",
    "target",
    "tensor_map",
]
