"""What this GPU is, the state that it is in, and its measured limits."""

from perfkit.device.environment import Environment, default_device, describe
from perfkit.device.limits import Limits, Traffic
from perfkit.device.state import throttle_reasons
from perfkit.plumbing.files import cache_folder, read_saved, shipped_folder, write_atomically

__all__ = [
    "Environment",
    "Limits",
    "Traffic",
    "cache_folder",
    "default_device",
    "describe",
    "read_saved",
    "shipped_folder",
    "throttle_reasons",
    "write_atomically",
]
