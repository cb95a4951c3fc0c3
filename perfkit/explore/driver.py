"""Run work on the notebook's own event loop, a step at a time, so that clicks are heard between steps.

JupyterLab delivers clicks on a thread of their own. Work done there would overlap the user's cells, which
spoils timings, and would keep that thread from hearing Cancel.
"""

import asyncio
from collections.abc import Callable, Iterator

# Long enough for a click that arrives on this same loop to be handled between two steps.
_PAUSE_S = 0.01


class Driver:
    def __init__(self) -> None:
        self._home = _running_loop()

    def call(self, work: Callable[[], None]) -> None:
        if loop := self._loop():
            loop.call_soon_threadsafe(work)
        else:
            work()

    def drive(self, steps: Iterator[None]) -> None:
        async def paced() -> None:
            for _ in steps:
                await asyncio.sleep(_PAUSE_S)

        if loop := self._loop():
            self._future = asyncio.run_coroutine_threadsafe(paced(), loop)
        else:
            for _ in steps:
                pass

    def _loop(self) -> asyncio.AbstractEventLoop | None:
        """Outside a notebook there is none, and no click to wait for."""
        return self._home if self._home and self._home.is_running() else _running_loop()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
