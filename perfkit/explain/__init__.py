"""Say why a call is slow, from hardware counters, from its launches, or from the emulator's counts."""

from perfkit.explain.finding import Finding
from perfkit.explain.result import Explanation
from perfkit.explain.run import explain
from perfkit.explain.side_by_side import SideBySide

__all__ = ["Explanation", "Finding", "SideBySide", "explain"]
