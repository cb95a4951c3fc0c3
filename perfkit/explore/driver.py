"""Run a panel's work a step at a time, so that a click is heard at once and no two things share the GPU.

The notebook's event loop hands each step to one worker thread, and so stays free to hear Cancel in the middle
of a slow row. A cell keeps the loop from handing out steps, and first waits for the one that is running.
"""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from IPython import get_ipython

_WORKER = ThreadPoolExecutor(1, "perfkit-explore")  # for all panels
_PAUSE_S = 0.005  # in which a waiting cell gets its turn


class Driver:
    def __init__(self) -> None:
        self._home = _running_loop()
        _make_cells_wait()

    def call(self, work: Callable[[], None]) -> None:
        def once() -> Iterator[None]:
            work()
            yield

        self.drive(once())

    def drive(self, steps: Iterator[None]) -> None:
        async def paced() -> None:
            loop, context = asyncio.get_running_loop(), contextvars.copy_context()
            while await loop.run_in_executor(_WORKER, context.run, _advance, steps):
                await asyncio.sleep(_PAUSE_S)

        if loop := self._home if self._home and self._home.is_running() else _running_loop():
            asyncio.run_coroutine_threadsafe(paced(), loop)
        else:  # outside a notebook there is no event loop, and no click to wait for
            while _advance(steps):
                pass


def _advance(steps: Iterator[None]) -> bool:
    return next(steps, "finished") is None


@functools.cache
def _make_cells_wait() -> None:
    if shell := get_ipython():
        shell.events.register("pre_run_cell", lambda _: _WORKER.submit(lambda: None).result())


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
