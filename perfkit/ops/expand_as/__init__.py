"""expand_as: how one change can be hundreds of times faster, and why only on some shapes."""

from perfkit.ops.expand_as.dropin import expand_as
from perfkit.ops.expand_as.investigation import OP

__all__ = ["OP", "expand_as"]
