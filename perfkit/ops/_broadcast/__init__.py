"""Element-wise kernels whose inputs broadcast and whose outputs may be sums. lerp and expand_as share them."""

from perfkit.ops._broadcast.dims import broadcast_shape, memory_order
from perfkit.ops._broadcast.eligible import has_kernels
from perfkit.ops._broadcast.run import COPY, Formula, Output, allocate, evaluate

__all__ = [
    "COPY",
    "Formula",
    "Output",
    "allocate",
    "broadcast_shape",
    "evaluate",
    "has_kernels",
    "memory_order",
]
