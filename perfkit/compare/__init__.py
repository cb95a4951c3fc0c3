"""The regression check: compare the rows before a change with the rows after it."""

from perfkit.compare.comparison import Comparison, compare
from perfkit.compare.pairs import Pair
from perfkit.compare.several import Comparisons

__all__ = ["Comparison", "Comparisons", "Pair", "compare"]
