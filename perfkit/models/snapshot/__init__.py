"""Outputs, strides and times, saved by one environment and compared by another."""

from perfkit.models.snapshot.result import Snapshot
from perfkit.models.snapshot.take import snapshot

__all__ = ["Snapshot", "snapshot"]
