"""Record what is in data/. `python -m tools.record --help` says how."""

from tools.record.sweeps import record

__all__ = ["record"]
