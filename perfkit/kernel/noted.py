"""Collect the launches that a piece of code makes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from perfkit.kernel.compiled import Resources


@dataclass(frozen=True)
class NotedLaunch:
    """One launch's configuration, and the resources of the compiled kernel."""

    name: str
    instance: str  # as C++ names it, such as `scale<float>`
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    resources: Resources


# Shared by all threads, since autograd launches a backward pass from one of its own.
launch_logs: dict[object, list[NotedLaunch]] = {}


@contextlib.contextmanager
def noting_launches() -> Iterator[list[NotedLaunch]]:
    """Yield a list that collects every launch of a Kernel, from any thread. In the emulator this needs CuPy."""
    launch_logs[key := object()] = []
    try:
        yield launch_logs[key]
    finally:
        del launch_logs[key]
