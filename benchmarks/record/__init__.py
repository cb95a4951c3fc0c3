"""Record what is in data/. `python -m benchmarks.record --help` says how."""

from benchmarks.record.sweeps import record

__all__ = ["record"]
