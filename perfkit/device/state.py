"""What the driver says about a GPU, through NVML."""

import functools
from typing import Any

import pynvml
import torch

# NVML's bits for the reasons that slow a working GPU down. Idleness and a user's own clock setting are not here.
_THROTTLES = {0x4: "its power cap", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "its power supply"}


@functools.cache
def _handle(index: int) -> Any:
    pynvml.nvmlInit()
    # By UUID, since CUDA_VISIBLE_DEVICES renumbers GPUs for torch and not for NVML.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")


def throttle_reasons(index: int) -> list[str]:
    """Return what holds this GPU's clocks down now. It is empty where NVML cannot tell, as on a MIG slice."""
    try:
        bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(_handle(index))
    except pynvml.NVMLError:
        return []
    return [reason for mask, reason in _THROTTLES.items() if bits & mask]


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None
