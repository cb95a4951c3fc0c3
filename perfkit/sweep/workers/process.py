"""A reusable process that may crash or hang in the caller's place. `resident` is what runs inside it."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, wait
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import loky
import torch

from perfkit.cases import Case
from perfkit.results.rows import Cause
from perfkit.sweep import faults
from perfkit.sweep.job import Cancelled, Job
from perfkit.sweep.runner import Found, Site, crashed, not_set_up
from perfkit.sweep.workers import child as resident
from perfkit.sweep.workers.edited_modules import edited_module

_COMPILE_S = 900.0  # for one call's compiling, and for a worker's start
_GRACE_S = 2.0  # in which a cancelled call may end by itself, and so spare its worker
_READ_AT_IMPORT = ("CUDA", "CUBLAS", "CUPY", "NVIDIA", "PYTORCH", "TORCH_", "TRITON_INTERPRET", "OMP_")
_Result = TypeVar("_Result")

_workers: dict[torch.device, "_Worker"] = {}
_turns: dict[torch.device, threading.RLock] = {}
os.register_at_fork(after_in_child=_workers.clear)  # they answer to the parent


class _LostError(Exception):
    """The worker is gone. The text says what happened."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Isolated:
    """Does what an `Examiner` does, in the device's worker, which is replaced whenever it is lost.

    Sweeps may take turns at one worker between rows, so each row first makes sure of the worker's job and point.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        self._turn = _turns.setdefault(device, threading.RLock())
        job.parcel.pack()  # so that an Op which cannot be sent is refused before a process is started
        with self._turn:
            self.site: Site = self._ready().site

    def findings(self, case: Case, dtype: str, names: Sequence[str]) -> Iterator[tuple[str, Found]]:
        point, failure = object(), Found()
        try:
            for name in names:
                if not failure:
                    with self._turn:
                        worker = self._ready()
                        if worker.point is not point:
                            worker.point = None
                            failure = self._step(worker, resident.prepare, case, dtype)
                            worker.point = point
                        found = failure or self._step(worker, resident.examine, name)
                yield name, found
        finally:
            with self._turn:
                if (last := _workers.get(self._device)) and last.point is point:
                    last.release()

    def _step(self, worker: "_Worker", step: Callable[..., tuple[Found, bool]], *args: Any) -> Found:
        try:
            found, fit = worker.call(self._job, self._job.timeout_s, step, *args)
        except _LostError as error:
            failure = crashed(error.cause, str(error))
            return not_set_up(failure) if step is resident.prepare else failure
        if not fit:
            worker.kill()
        return found

    def _ready(self) -> "_Worker":
        job, worker = self._job, _workers.get(self._device)
        job.raise_if_cancelled()
        if worker and worker.alive and worker.token == job.token:
            return worker
        if worker and not worker.is_current(job):
            worker.kill()
        if not (worker and worker.alive):
            worker = _workers[self._device] = _Worker()
        worker.token = worker.point = None
        environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
        try:
            worker.site = worker.call(job, None, resident.start, job, str(self._device), environment)
        except _LostError as error:
            raise RuntimeError(f"The worker process did not start. {error}") from None
        worker.token = job.token
        return worker


class _Worker:
    site: Site

    def __init__(self) -> None:
        self.alive, self._surroundings = True, _surroundings()
        self.token: str | None = None  # of the job that it has started
        self.point: object = None
        with tempfile.TemporaryFile() as file:
            file.truncate(ctypes.sizeof(resident.Pulse))
            memory = Connection(os.dup(file.fileno()))  # the form in which loky hands on a descriptor
        self._pulse = resident.Pulse.in_file(memory.fileno())
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._last_words, spoken = multiprocessing.Pipe(duplex=False)
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_initializer(), initargs=(memory, watched, spoken), env={"TQDM_DISABLE": "1"}
        )
        # A daemon, as Dask's workers are, may start no process lest it leave an orphan. The lifeline sees to that.
        process = multiprocessing.current_process()
        daemon, process.daemon = process.daemon, False
        try:
            self._pool.submit(int)  # which starts it
        finally:
            process.daemon = daemon
        # Python waits for an executor's task before it runs `atexit`, so this is the hook that loky uses too.
        threading._register_atexit(self.kill)  # type: ignore[attr-defined]

    def is_current(self, job: Job) -> bool:
        """Whether it is alive, and would import what a new process would."""
        try:
            return (
                self.alive
                and self._surroundings == _surroundings()
                and not self.call(job, None, edited_module)
            )
        except _LostError:
            return False

    def call(self, job: Job, timeout_s: float | None, step: Callable[..., _Result], *args: Any) -> _Result:
        """`timeout_s` is for each call of the user's code. A step that makes none has None."""
        self._pulse.cancelled = False
        try:
            future = self._pool.submit(step, *args)
            calls, spent_s, cancelled_s = -1, {False: 0.0, True: 0.0}, 0.0
            # Ticks are counted, and not the clock, so that time in which this process was suspended is left out.
            while not wait([future], resident.TICK_S).done:
                if calls != self._pulse.calls:
                    calls, spent_s = self._pulse.calls, {False: 0.0, True: 0.0}
                compiling = timeout_s is None or self._pulse.compiling
                spent_s[compiling] += resident.TICK_S
                limit_s = _COMPILE_S if compiling or timeout_s is None else timeout_s
                if spent_s[compiling] > limit_s:
                    self.kill()
                    raise _LostError("hang", faults.hang(limit_s, compiling))
                if job.cancelled:
                    self._pulse.cancelled, cancelled_s = True, cancelled_s + resident.TICK_S
                    if timeout_s is not None and cancelled_s > _GRACE_S:
                        self.kill()
                    if timeout_s is None or not self.alive:  # a start goes on, for the next sweep's sake
                        raise Cancelled
            result: _Result = future.result()
        except BrokenExecutor as error:
            spoke = self._last_words.poll()
            stack = os.read(self._last_words.fileno(), 2**16).decode(errors="replace") if spoke else ""
            self.kill()
            raise _LostError("process died", faults.death(str(error), stack)) from None
        except KeyboardInterrupt:
            self.kill()
            raise
        return result

    def release(self) -> None:
        self.point = None
        with contextlib.suppress(RuntimeError):  # it is gone, and its memory with it
            self._pool.submit(resident.release)

    def kill(self) -> None:
        """With any compiler or emulator that it started. Returns when it is gone, and its GPU memory is free."""
        if self.alive:
            self.alive = False
            self._lifeline.close()
            self._pool.shutdown(kill_workers=True)
            self._last_words.close()


def _surroundings() -> tuple[object, ...]:
    """What decides the modules that a process imports, and how they set themselves up."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
    return tuple(sys.path), os.getcwd(), variables


def _initializer() -> Callable[[Connection, Connection, Connection], None]:
    """A nested function is sent by value, so it runs before the seconds that importing torch takes."""

    def initialize(memory: Connection, lifeline: Connection, last_words: Connection) -> None:
        import faulthandler
        import fcntl
        import resource

        # A group of its own: Ctrl-C is the parent's to handle, and one signal ends all that this process starts.
        os.setsid()
        # However the parent ends, its end of the pipe closes. The system then sends SIGIO, which ends this group
        # even when it is stuck in a call that holds the GIL.
        held = os.dup(lifeline.fileno())
        fcntl.fcntl(held, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(held, fcntl.F_SETFL, os.O_ASYNC)
        if lifeline.poll():
            os._exit(1)
        faulthandler.enable(os.dup(last_words.fileno()), all_threads=False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # loky would take a worker that has grown by 300 MB for a leaking one, and replace it in mid-case.
        loky.process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize

        from perfkit.sweep.workers.child import move_in

        move_in(memory.fileno())

    return initialize
