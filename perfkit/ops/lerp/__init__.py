"""lerp: how a benchmark of untypical shapes hid a thousandfold problem."""

from perfkit.ops.lerp.dropin import lerp
from perfkit.ops.lerp.investigation import FURTHER, OP, PATTERNS
from perfkit.ops.lerp.versions import build_version

__all__ = ["FURTHER", "OP", "PATTERNS", "build_version", "lerp"]
