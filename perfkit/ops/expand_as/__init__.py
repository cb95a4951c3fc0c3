"""expand_as: how one change can be hundreds of times faster, and why only on some shapes."""

from perfkit.ops.expand_as.dropin import expand_as
from perfkit.ops.expand_as.investigation import FURTHER, GRID, OP, PATTERNS
from perfkit.ops.expand_as.versions import build_version

__all__ = ["FURTHER", "GRID", "OP", "PATTERNS", "build_version", "expand_as"]
