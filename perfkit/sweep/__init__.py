"""Cases × dtypes × variants, each checked and then timed."""

from perfkit.sweep.engine import Sweep
from perfkit.sweep.request import plan, sweep

__all__ = ["Sweep", "plan", "sweep"]
