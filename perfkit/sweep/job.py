"""All that another process or thread needs to measure a sweep's rows."""

import uuid
from dataclasses import dataclass, field

from perfkit.results.rows import COMPLETED
from perfkit.sweep.outcome import Outcome
from perfkit.sweep.settings import Settings
from perfkit.sweep.workers.pickling import PickledOp
from perfkit.timing.result import Cache


class Cancelled(BaseException):
    """Ends a cancelled sweep. It is no Exception, so that it is never taken for a variant's crash."""


@dataclass
class Job:
    op_pickle: PickledOp
    cache: Cache
    device: str | None  # None leaves it to the worker
    timeout_s: float | None  # None where there is no isolation
    settings: Settings = field(default_factory=Settings.current)
    check: bool = True
    timed: bool = True
    explain: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    cancelled: bool = False

    def wants_explained(self, outcome: Outcome) -> bool:
        return self.explain and outcome["status"] in COMPLETED

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise Cancelled
