"""Save outputs, strides and times in one environment, and compare them in another."""

from perfkit.models.snapshot.result import Snapshot
from perfkit.models.snapshot.take import snapshot

__all__ = ["Snapshot", "snapshot"]
