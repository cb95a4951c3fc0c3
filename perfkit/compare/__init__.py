"""The regression check: compare the rows before a change with the rows after it."""

from perfkit.compare.comparison import Comparison, compare
from perfkit.compare.pairs import Pair

__all__ = ["Comparison", "Pair", "compare"]
