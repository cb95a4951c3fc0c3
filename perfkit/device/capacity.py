"""What a GPU's SMs can hold, and so the occupancy that a launch can reach."""

import ctypes
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from perfkit.device.driver import driver

WARP = 32
Resource = Literal["registers", "shared memory", "blocks per SM", "block size"]
SCHEDULERS = 4  # in an SM. Each has a quarter of the registers, and issues one instruction in a cycle
_REGISTER_STEP, _SHARED_STEP = 256, 128  # a warp's registers and a block's bytes are rounded up to these
# The driver's numbers for these attributes of a device, in the order of the fields below.
_ATTRIBUTES = (16, 39, 106, 82, 81, 111)


class Occupancy(NamedTuple):
    blocks: int  # that fit on one SM at once
    share: float  # of the SM's warp slots that those fill
    limited_by: Resource | None


@dataclass(frozen=True)
class Capacity:
    """The number of SMs, and what each one has."""

    multiprocessors: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int  # which the driver takes for each block

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> Occupancy:
        """Return the theoretical occupancy of blocks of `threads`, with `registers` each and `shared_bytes` in all."""
        warps, slots = math.ceil(threads / WARP), self.threads // WARP
        warp_registers = _rounded_up(max(registers, 1) * WARP, _REGISTER_STEP)
        block_bytes = _rounded_up(max(shared_bytes + self.reserved_shared_bytes, 1), _SHARED_STEP)
        fitting: dict[Resource, int] = {
            "block size": slots // warps,
            "blocks per SM": self.blocks,
            "registers": self.registers // SCHEDULERS // warp_registers * SCHEDULERS // warps,
            "shared memory": self.shared_bytes // block_bytes,
        }
        scarcest = min(fitting, key=fitting.__getitem__)
        blocks = max(fitting[scarcest], 1)
        return Occupancy(blocks, blocks * warps / slots, scarcest if blocks * warps < slots else None)


def capacity(device: torch.device) -> Capacity:
    values = [ctypes.c_int() for _ in _ATTRIBUTES]
    for attribute, value in zip(_ATTRIBUTES, values, strict=True):
        driver().cuDeviceGetAttribute(ctypes.byref(value), attribute, device.index)
    return Capacity(*(value.value for value in values))


def _rounded_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step
