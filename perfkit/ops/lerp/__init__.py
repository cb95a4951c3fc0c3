"""lerp: how a benchmark of untypical shapes hid a thousandfold problem."""

from perfkit.ops.lerp.dropin import lerp
from perfkit.ops.lerp.investigation import OP, PATTERNS

__all__ = ["OP", "PATTERNS", "lerp"]
