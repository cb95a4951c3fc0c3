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

Outcome = dict[str, Any]  # the fields of a row, beyond those that say which row it is

# The profiler, the random generators and the TF32 switches belong to the process, so its threads take turns.
PROCESS_LOCK = threading.RLock()


@dataclass(frozen=True)
class Machine:
    """The GPU or CPU that rows are measured on."""

    environment: Environment
    gpu_id: str | None = None
    limits: Limits | None = None
    notice: str = ""


def crashed(cause: Cause, message: str) -> Outcome:
    return {"status": "crashed", "cause": cause, "message": message}


def not_set_up(failure: Outcome) -> Outcome:
    """Return the outcome for every row of a case whose inputs or reference failed."""
    if failure["status"] != "crashed" or failure["cause"] == "too large":
        return failure
    lead = "The inputs, or the reference (which is also run in float64), failed."
    return crashed("setup", f"{lead} {failure['message']}")


def gpu_id(device: torch.device) -> str | None:
    """Return an id that tells two cards of one model apart. It is a hash, since a UUID would identify the machine."""
    if device.type != "cuda":
        return None
    return hashlib.sha256(str(torch.cuda.get_device_properties(device).uuid).encode()).hexdigest()[:8]


class Runner:
    """Checks and times functions on one case at a time, and holds that case's inputs and float64 results.

    `before_call` runs before each of a row's dozens of calls of the user's code, and may raise Cancelled.
    """

    def __init__(self, job: Job, device: torch.device, before_call: Callable[[], None]) -> None:
        self._job, self._op, self._device, self._before_call = job, job.op_pickle.open(), device, before_call
        self._point: tuple[Sequence[Any], Judge, Outcome] | None = None
        self.has_sticky_error = False
        if error := faults.sticky_error(device):
            raise faults.StickyCudaError(
                f"An earlier kernel left a sticky CUDA error in this process ({error}). {faults.RESTART_ADVICE}"
            )
        gpu_limits, notice = None, ""
        if device.type == "cuda" and job.timed:
            try:
                with PROCESS_LOCK:
                    gpu_limits = limits(device, cache=job.cache)
            except KernelError as error:
                notice = f"No share of the limit is shown. {error}"
        self.machine = Machine(describe(device), gpu_id(device), gpu_limits, notice)

    def run_case(self, case: Case, dtype: str, names: Sequence[str]) -> Iterator[tuple[str, Outcome]]:
        """Yield the outcome of each named function. After a row that causes a sticky CUDA error, raise that."""
        try:
            failure = self.prepare(case, dtype)
            for name in names:
                outcome = failure or self.run_row(name)
                yield name, outcome
                if self.has_sticky_error and (not failure or name == names[-1]):
                    culprit = "The inputs or the reference" if failure else name
                    raise faults.StickyCudaError(f"{culprit} caused a sticky CUDA error.")
        finally:
            self.release()

    def prepare(self, case: Case, dtype: str) -> Outcome:
        """Make a case's inputs and float64 results. If that fails, return the outcome for all of its rows."""
        self.release()

        def make(_: Outcome) -> None:
            op = self._op
            with SizeGuard():
                args = self._cancellable(op.make)(case, dtype, self._device)
            _require_dtype(args, dtype)
            judge = Judge(self._cancellable(op.reference), args, op.inplace, op.budget, contract=op.contract)
            work: dict[str, Traffic] = {}
            limit_us = {}
            if gpu_limits := self.machine.limits:
                self._before_call()
                work = traffic(op, args)
                limit_us = {phase: gpu_limits.floor_us(counts, dtype) for phase, counts in work.items()}
            self._point = args, judge, {"limit_us": limit_us, "traffic": work}

        failure = self._attempt(make)
        return failure and not_set_up(failure)

    def run_row(self, name: str) -> Outcome:
        """Check and time one function on the point that is prepared, and then check it again."""
        assert self._point is not None
        args, judge, shared = self._point
        fn = self._cancellable(self._op.functions[name])

        def check_and_time(outcome: Outcome) -> None:
            # A peer's calling convention is not ours to judge, and trying it would recompile torch.compile.
            conventions = name in self._op.variants
            try:
                outcome |= _verdict(judge.check(fn, conventions))
            except NoGPUError:
                if self._job.device or self._device.type == "cuda":
                    raise
                with emulate():
                    outcome |= _verdict(judge.check(fn, conventions))
                outcome["message"] = (
                    f"{outcome['message']} It ran in the emulator, which is never timed.".strip()
                )
                return
            if emulating() or not self._job.timed or outcome["status"] == "skipped":
                return
            outcome["timings"] = time_passes(fn, args, self._op, self._job.cache, self._device)
            if outcome["status"] == "ok" and not (again := judge.check(fn, conventions=False)):
                outcome |= _verdict(again) | {"cause": "wrong after timing"}
                outcome["message"] = (
                    f"It was right at first, and wrong after it was timed. {outcome['message']}"
                )

        return shared | self._attempt(check_and_time)

    def release(self) -> None:
        """Give the point's memory back, or else torch's cache would keep a block of each size in the sweep."""
        held, self._point = self._point is not None, None
        if held and self._device.type == "cuda" and not self.has_sticky_error:
            with PROCESS_LOCK:
                torch.cuda.empty_cache()

    def _attempt(self, step: Callable[[Outcome], None]) -> Outcome:
        """Run `step`, which fills in an outcome, and add any crash. No exception is kept, since it holds tensors."""
        outcome: Outcome = {}
        out_of_memory = False
        with PROCESS_LOCK:
            try:
                with self._same_state():
                    step(outcome)
            except faults.TooLargeError as error:
                outcome = crashed("too large", str(error))
            except (Exception, SystemExit) as error:
                out_of_memory = faults.out_of_memory(error)
                if self._device.type == "cpu" and (reason := faults.needs_gpu(error)):
                    outcome = {"status": "skipped", "cause": "needs gpu", "message": reason}
                elif outcome.get("status") != "wrong":
                    outcome |= crashed(
                        "out of memory" if out_of_memory else "exception", faults.explain(error)
                    )
            if error_text := faults.sticky_error(self._device):
                self.has_sticky_error = True
                return crashed("gpu fault", f"A kernel faulted on the GPU ({error_text}).")
            if out_of_memory:
                gc.collect()  # so that the next row does not lack what this one held
        return outcome

    def _cancellable(self, fn: Function) -> Function:
        @functools.wraps(fn, updated=())
        def watched(*args: Any, **keys: Any) -> Any:
            self._before_call()
            return fn(*args, **keys)

        return watched

    @contextlib.contextmanager
    def _same_state(self) -> Iterator[None]:
        """Give every step the same random numbers, and restore the caller's afterwards."""
        on_device = (
            torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()
        )
        emulator = self._job.settings.emulated()
        with recording(), seeded(self._device, 0), on_device, emulator, warnings.catch_warnings():
            warnings.simplefilter("ignore", TimingWarning)  # the rows carry these
            yield


def _verdict(check: Check) -> Outcome:
    outcome: Outcome = {
        "status": "ok" if check else "wrong",
        "error_over_budget": check.worst,
        "errors": dict(zip(check.df.tensor, check.df.error, strict=True)),
        "message": " ".join(check.failures + check.warnings),
    }
    if not check.tested:
        outcome["cause"] = "nothing tested"
        if not check.passed:
            outcome |= {"status": "skipped", "error_over_budget": None}
    return outcome


def _require_dtype(args: Sequence[Any], dtype: str) -> None:
    """Refuse inputs of another dtype, since the row would be labelled with one that it did not run in."""
    made = {dtype_name(x.dtype) for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)}
    if made & set(FLOAT_DTYPES) and dtype not in made:
        raise ValueError(
            f"inputs was asked for {dtype}, but made only {', '.join(sorted(made))}. "
            "Use its dtype argument, or set the Op's dtypes."
        )
