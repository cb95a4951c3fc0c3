"""Cases × dtypes × variants, each checked and then timed."""

from perfkit.sweep.engine import Sweep, plan, sweep

__all__ = ["Sweep", "plan", "sweep"]
