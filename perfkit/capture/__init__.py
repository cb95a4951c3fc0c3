"""Find the cases with which a running model calls an op."""

from perfkit.capture.run import capture

__all__ = ["capture"]
