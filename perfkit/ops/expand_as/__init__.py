"""expand_as: how one change can be hundreds of times faster, and why only on some shapes."""

from perfkit.ops.expand_as.dropin import expand_as
from perfkit.ops.expand_as.investigation import GRID, OP, PATTERNS

__all__ = ["GRID", "OP", "PATTERNS", "expand_as"]
