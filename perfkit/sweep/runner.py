"""Check and time variants in this process. The caller, a worker and an executor's task all do it here."""

import contextlib
import functools
import gc
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from perfkit.cases import FLOAT_DTYPES, Case, dtype_name
from perfkit.checking import Check, Judge
from perfkit.checking.settings import recording, seeded
from perfkit.device import Environment, Limits, Traffic, describe
from perfkit.kernel import KernelError, NoGPUError, emulate, emulating
from perfkit.op import Function
from perfkit.plumbing.torch_internals import pytree
from perfkit.results.rows import Cause
from perfkit.sweep import faults
from perfkit.sweep.job import Job
from perfkit.sweep.passes import time_passes, traffic
from perfkit.sweep.size import SizeGuard
from perfkit.timing import TimingWarning, limits

Found = dict[str, Any]  # the fields of a row, beyond those that say which row it is

# The profiler, the random generators and the TF32 switches belong to the process, so its threads take turns.
TURN = threading.RLock()


@dataclass(frozen=True)
class Site:
    """Where rows are measured."""

    environment: Environment
    gpu_id: str | None = None
    limits: Limits | None = None
    notice: str = ""


def crashed(cause: Cause, message: str) -> Found:
    return {"status": "crashed", "cause": cause, "message": message}


def not_set_up(failure: Found) -> Found:
    """What each row of a case says when its inputs or its reference failed."""
    if failure["status"] != "crashed" or failure["cause"] == "too large":
        return failure
    lead = "The inputs, or the reference (which is also run in float64), failed."
    return crashed("setup", f"{lead} {failure['message']}")


def gpu_id(device: torch.device) -> str | None:
    """Tells two cards of one model apart. It is a digest, since a UUID would identify the machine."""
    if device.type != "cuda":
        return None
    return hashlib.sha256(str(torch.cuda.get_device_properties(device).uuid).encode()).hexdigest()[:8]


class Examiner:
    """Holds one point's inputs and truth at a time.

    `before_call` runs ahead of each call of the user's code, which a row makes dozens of, and may raise Cancelled.
    """

    def __init__(self, job: Job, device: torch.device, before_call: Callable[[], None]) -> None:
        self._job, self._op, self._device, self._before_call = job, job.parcel.open(), device, before_call
        self._point: tuple[Sequence[Any], Judge, Found] | None = None
        self.spoiled = False
        if error := faults.sticky_error(device):
            raise faults.SpoiledContextError(
                f"An earlier kernel spoiled this process's CUDA context ({error}). {faults.SPOILED}"
            )
        found, notice = None, ""
        if device.type == "cuda":
            try:
                with TURN:
                    found = limits(device, cache=job.cache)
            except KernelError as error:
                notice = f"No share of the limit is shown. {error}"
        self.site = Site(describe(device), gpu_id(device), found, notice)

    def findings(self, case: Case, dtype: str, names: Sequence[str]) -> Iterator[tuple[str, Found]]:
        """Raises SpoiledContextError, after the rows that did it."""
        try:
            failure = self.prepare(case, dtype)
            for name in names:
                found = failure or self.examine(name)
                yield name, found
                if self.spoiled and (not failure or name == names[-1]):
                    culprit = "The inputs or the reference" if failure else name
                    raise faults.SpoiledContextError(f"{culprit} spoiled this process's CUDA context.")
        finally:
            self.release()

    def prepare(self, case: Case, dtype: str) -> Found:
        """Make a point's inputs and truth. If that fails, return what each of its rows says."""
        self.release()

        def make(_: Found) -> None:
            op = self._op
            with SizeGuard():
                args = self._watched(op.make)(case, dtype, self._device)
            _require_dtype(args, dtype)
            judge = Judge(self._watched(op.reference), args, op.inplace, op.budget)
            work: dict[str, Traffic] = {}
            limit_us = {}
            if roof := self.site.limits:
                self._before_call()
                work = traffic(op, args)
                limit_us = {phase: roof.floor_us(each, dtype) for phase, each in work.items()}
            self._point = args, judge, {"limit_us": limit_us, "traffic": work}

        failure = self._attempt(make)
        return failure and not_set_up(failure)

    def examine(self, name: str) -> Found:
        """Check and time one function on the point that is prepared, and then check it again."""
        assert self._point is not None
        args, judge, shared = self._point
        fn = self._watched(self._op.functions[name])

        def check_and_time(found: Found) -> None:
            # A peer's calling convention is not ours to judge, and trying it would recompile torch.compile.
            conventions = name in self._op.variants
            try:
                found |= _verdict(judge.check(fn, conventions))
            except NoGPUError:
                if self._job.device or self._device.type == "cuda":
                    raise
                with emulate():
                    found |= _verdict(judge.check(fn, conventions))
                found["message"] = f"{found['message']} It ran in the emulator, which is never timed.".strip()
                return
            if emulating() or found["status"] == "skipped":
                return
            found["timings"] = time_passes(fn, args, self._op, self._job.cache, self._device)
            if found["status"] == "ok" and not (again := judge.check(fn, conventions=False)):
                found |= _verdict(again) | {"cause": "wrong after timing"}
                found["message"] = f"It was right at first, and wrong after it was timed. {found['message']}"

        return shared | self._attempt(check_and_time)

    def release(self) -> None:
        """Give the point's memory back, or else torch's cache would keep a block of each size in the sweep."""
        held, self._point = self._point is not None, None
        if held and self._device.type == "cuda" and not self.spoiled:
            with TURN:
                torch.cuda.empty_cache()

    def _attempt(self, step: Callable[[Found], None]) -> Found:
        """What `step` found, and what became of it. No exception is kept, since its frames hold tensors."""
        found: Found = {}
        starved = False
        with TURN:
            try:
                with self._same_state():
                    step(found)
            except faults.TooLargeError as error:
                found = crashed("too large", str(error))
            except (Exception, SystemExit) as error:
                starved = faults.out_of_memory(error)
                if self._device.type == "cpu" and (reason := faults.needs_gpu(error)):
                    found = {"status": "skipped", "cause": "needs gpu", "message": reason}
                elif found.get("status") != "wrong":
                    found |= crashed("out of memory" if starved else "exception", faults.explain(error))
            if error_text := faults.sticky_error(self._device):
                self.spoiled = True
                return crashed("gpu fault", f"A kernel faulted on the GPU ({error_text}).")
            if starved:
                gc.collect()  # so that the next row does not lack what this one held
        return found

    def _watched(self, fn: Function) -> Function:
        @functools.wraps(fn, updated=())
        def watched(*args: Any, **keys: Any) -> Any:
            self._before_call()
            return fn(*args, **keys)

        return watched

    @contextlib.contextmanager
    def _same_state(self) -> Iterator[None]:
        """The same random numbers for every step, with the caller's left alone. Never held across a yield."""
        on_device = (
            torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()
        )
        emulator = self._job.settings.emulated()
        with recording(), seeded(self._device, 0), on_device, emulator, warnings.catch_warnings():
            warnings.simplefilter("ignore", TimingWarning)  # the rows carry these
            yield


def _verdict(check: Check) -> Found:
    found: Found = {
        "status": "ok" if check else "wrong",
        "error_over_budget": check.worst,
        "errors": dict(zip(check.df.tensor, check.df.error, strict=True)),
        "message": " ".join(check.failures + check.warnings),
    }
    if not check.tested:
        found |= {"cause": "nothing tested"} | (
            {} if check else {"status": "skipped", "error_over_budget": None}
        )
    return found


def _require_dtype(args: Sequence[Any], dtype: str) -> None:
    """A row must not be labelled with a dtype that it did not run in."""
    found = {dtype_name(x.dtype) for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)}
    if found & set(FLOAT_DTYPES) and dtype not in found:
        raise ValueError(
            f"inputs was asked for {dtype}, but made only {', '.join(sorted(found))}. "
            "Use its dtype argument, or set the Op's dtypes."
        )
