"""Search for a variant's fastest settings. It only chooses what is measured, and the sweep engine measures it."""

from perfkit.tune.result import Tuning
from perfkit.tune.search import tune

__all__ = ["Tuning", "tune"]
