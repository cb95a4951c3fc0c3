"""Rows before × rows after → verdicts, and the gate that a change must pass."""

from perfkit.compare.comparison import Comparison, compare
from perfkit.compare.pairs import Pair

__all__ = ["Comparison", "Pair", "compare"]
