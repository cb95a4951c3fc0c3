"""Made-up results, for tests of what reads them."""

import datetime

import perfkit as pk
from perfkit.device import Environment
from perfkit.results import Row
from perfkit.timing.result import KernelTime


def timing(us, method="cupti", kernel="kernel"):
    """`us` is a time, or a list of samples."""
    samples = tuple(us) if isinstance(us, list) else tuple(us * (1 + step / 1000) for step in range(-2, 3))
    return pk.Timing(samples, 30, 20, (KernelTime(kernel, "kernel", 1, samples[0]),), 0, method, "cold")


def row(*us, n=1, method="cupti", kernel="kernel", **fields):
    """The times are forward, and then backward."""
    timings = {
        phase: timing(each, method, kernel) for phase, each in zip(("forward", "backward"), us, strict=False)
    }
    usual = {"case": {"n": n}, "dtype": "float32", "variant": "mine", "role": "variant", "status": "ok"}
    return Row(**usual | {"timings": timings, "error_over_budget": 0.1} | fields)


def results(*rows, gpu="A GPU", torch="2.11", **fields):
    environment = Environment(gpu=gpu, versions={"torch": torch}, date=datetime.date(2026, 1, 1))
    usual = {"op": "op", "baseline": rows[0].variant if rows else "mine", "source_hash": "0", "cache": "cold"}
    return pk.Results(**usual | fields, environment=environment, rows=list(rows))
