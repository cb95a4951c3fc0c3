"""Compile CUDA C and launch it on torch tensors, on a GPU or in the emulator."""

from perfkit.kernel.emulator import emulate, emulated_launches, emulating
from perfkit.kernel.errors import CompileError, KernelError, NoGPUError
from perfkit.kernel.launch import Kernel, Target, target

__all__ = [
    "CompileError",
    "Kernel",
    "KernelError",
    "NoGPUError",
    "Target",
    "emulate",
    "emulated_launches",
    "emulating",
    "target",
]
