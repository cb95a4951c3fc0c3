"""The code that the ops share. Most of it launches element-wise kernels that broadcast inputs and sum outputs."""

from perfkit.ops._broadcast.dims import broadcast_shape, memory_order
from perfkit.ops._broadcast.run import Formula, Output, Task, allocate, compute

__all__ = [
    "Formula",
    "Output",
    "Task",
    "allocate",
    "broadcast_shape",
    "compute",
    "memory_order",
]
