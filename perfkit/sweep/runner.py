"""Check and time variants in this process. The caller, a worker and an executor's task all do it here."""

import contextlib
import functools
import gc
import hashlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from perfkit.cases import Case, dtype_name
from perfkit.checking.primitives import is_float8
from perfkit.checking.settings import poisoned_memory, recording, seeded
from perfkit.device import Environment, Limits, describe
from perfkit.device.memory import give_back, no_room_for_tensor, out_of_memory
from perfkit.kernel import KernelError, NoGPUError, emulate, emulated_launches, emulating
from perfkit.kernel.emulator.shared_memory import shared_memory_fault
from perfkit.op import Function
from perfkit.plumbing.torch_internals import pytree
from perfkit.sweep import faults
from perfkit.sweep.checker import Checker
from perfkit.sweep.job import Job
from perfkit.sweep.limit import case_limit
from perfkit.sweep.modules import placed
from perfkit.sweep.outcome import Outcome, crashed, left_out, not_set_up, raised, unchecked, with_explanations
from perfkit.sweep.passes import explain_passes, named_results, tensors_in, time_passes, weights_of
from perfkit.sweep.size import SizeGuard, require_room_to_run
from perfkit.timing import TimingWarning, limits
from perfkit.work.stated import stated_work

# The profiler, the random generators and the TF32 switches belong to the process, so its threads take turns.
PROCESS_LOCK = threading.RLock()
_MOST_THREADS = 16  # that compile at once. Each holds a copy of the inputs
# A screened row is timed for as long as this many of its case's quickest check take. So a fast function gets
# several samples, and a much slower one gets a single sample.
_SCREEN_CHECKS = 6
_MOST_TRACED_BYTES = 2**21  # of inputs. The emulator keeps about 130 bytes of history for each


@dataclass(frozen=True)
class Machine:
    """The GPU or CPU that rows are measured on."""

    environment: Environment
    gpu_id: str | None = None
    limits: Limits | None = None
    notice: str = ""


@dataclass(frozen=True)
class _Point:
    """What all rows of one case in one dtype share."""

    args: Sequence[Any]
    dtype: str
    checker: Checker
    limit: Outcome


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
        self._point: _Point | None = None
        self._screen_s = 1.0
        self.has_sticky_error = False
        if sticky := faults.sticky_error(device):
            raise faults.StickyCudaError(
                f"An earlier kernel left a sticky CUDA error in this process ({sticky}). {faults.RESTART_ADVICE}"
            )
        gpu_limits, notice = None, ""
        if device.type == "cuda" and job.timed:
            try:
                with PROCESS_LOCK:
                    gpu_limits = limits(device, cache=job.cache)
            except Exception as error:
                if not (isinstance(error, KernelError) or out_of_memory(error)):
                    raise
                reason = "There was not enough memory to measure it." if out_of_memory(error) else error
                notice = f"No share of the limit is shown. {reason}"
        self.machine = Machine(describe(device), gpu_id(device), gpu_limits, notice)

    def run_case(
        self, case: Case, dtype: str, names: Sequence[str], screen: bool = False
    ) -> Iterator[tuple[str, Outcome]]:
        """Yield the outcome of each named function. After a row that causes a sticky CUDA error, raise that."""
        try:
            failure = self.prepare(case, dtype)
            for name in names:
                outcome = failure or self.run_row(name, screen)
                if self._job.wants_explained(outcome):
                    outcome = with_explanations(outcome, self.explain_row(name, outcome))
                yield name, outcome
                if self.has_sticky_error and (not failure or name == names[-1]):
                    culprit = "The inputs or the reference" if failure else name
                    raise faults.StickyCudaError(f"{culprit} caused a sticky CUDA error.")
        finally:
            self.release()

    def prepare(self, case: Case, dtype: str) -> Outcome:
        """Make a case's inputs and float64 results. If that fails, return the outcome for all of its rows."""
        self.release()
        op, device, self._screen_s = self._op, self._device, 1.0
        make = functools.partial(self._make, dtype=dtype)

        def set_up(_: Outcome) -> None:
            args, reference = make(case), self._cancellable(placed(op.reference, dtype, device))
            _require_dtype(args, dtype)
            checker = Checker(op, reference, case, args, make)
            if self._job.check and (judge := checker.judge()):
                _require_dtype(args, dtype, [want.dtype for want in judge.expected.values()])
            limit = {}
            if self._job.timed:  # so that a mistake in it shows with no GPU, and with no check
                stated_work(op.work, args)
            if gpu_limits := self.machine.limits:
                try:
                    limit = case_limit(op, reference, args, dtype, gpu_limits)
                except Exception:  # times alone need no reference
                    if self._job.check:
                        raise
            self._point = _Point(args, dtype, checker, limit)

        if self._job.settings.emulator and not self._job.check:
            return {"status": "skipped", "cause": "needs gpu", "message": "Timing it needs a GPU."}
        failure = self._attempt(set_up)
        return failure and not_set_up(failure)

    def compile_in_parallel(self, case: Case, dtype: str, names: Sequence[str]) -> None:
        """Call each function once, from several threads, so that its row finds its kernels compiled.

        Results and errors are dropped, since the rows will see them again.
        """

        def call(fn: Function, args: Sequence[Any]) -> None:
            # Autograd has one thread for each GPU, which would compile the backward kernels one by one.
            own_thread = torch.autograd.set_multithreading_enabled(False)
            with contextlib.suppress(Exception, SystemExit), self._on_device(), own_thread:
                if not weights_of(fn, args):  # a call swaps a module's buffers, so threads cannot share one
                    named_results(self._op, self._cancellable(fn), args)

        def call_all(_: Outcome) -> None:
            args = self._make(case, dtype)
            first, *others = (self._op.functions[name] for name in names)
            call(first, args)  # alone, since a first call imports modules and sets up the compiler
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
                list(pool.map(functools.partial(call, args=args), others))

        self.release()
        self._attempt(call_all)

    def run_row(self, name: str, screen: bool = False) -> Outcome:
        """Check and time one function on the point that is prepared, and then check it again.

        With `screen`, a variant that can be timed is only checked in one call, and timed briefly.
        """
        assert self._point is not None
        point = self._point
        step = self._screen if screen and name in self._op.variants else self._check_and_time
        launches = emulated_launches()
        outcome = self._attempt(functools.partial(step, point, name))
        if outcome["status"] == "wrong" and emulated_launches() > launches:
            outcome["message"] = f"{self._traced_fault(point, name, outcome)} {outcome['message']}".strip()
        if (outcome["status"], outcome.get("cause")) == ("skipped", "out of memory"):
            alone = self._attempt(functools.partial(self._run_alone, point, name))
            outcome |= alone if alone.get("status") == "crashed" else {}
        return point.limit | outcome

    def explain_row(self, name: str, row: Outcome) -> Outcome:
        """Explain the function for which `run_row` gave `row`, and then check it once more.

        It is a step of its own, so that a worker which dies in it has already delivered the verdict and the times.
        """
        assert self._point is not None
        point, op, device, timings = self._point, self._op, self._device, row.get("timings", {})

        def step(outcome: Outcome) -> None:
            fn = self._cancellable(placed(op.functions[name], point.dtype, device))
            explained = functools.partial(
                explain_passes, fn, point.args, op, self._job.cache, device, timings
            )
            fell_back = not (timings or emulating() or device.type == "cuda")  # as `_check_and_time` may have
            with emulate() if fell_back else contextlib.nullcontext():
                try:
                    outcome["explanations"] = point.checker.with_room(explained)
                except Exception as error:
                    outcome["unexplained"] = faults.explain(error)
                if row["status"] == "ok":
                    outcome |= _check_again(point.checker, fn, "explained")

        return self._attempt(step)

    def _make(self, case: Case, dtype: str) -> Sequence[Any]:
        device = self._device
        with seeded(device, 0), SizeGuard():
            args = self._cancellable(self._op.make)(case, dtype, device)
        return tuple(pytree.tree_map_only(torch.nn.Module, lambda arg: placed(arg, dtype, device), args))

    def _screen(self, point: _Point, name: str, outcome: Outcome) -> None:
        op, checker, started = self._op, point.checker, time.perf_counter()
        fn = self._cancellable(placed(op.functions[name], point.dtype, self._device))
        # The output's memory may still hold the last variant's result, which would hide unwritten elements.
        with contextlib.suppress(NoGPUError), poisoned_memory():
            outcome |= {} if emulating() else checker.check_whole(fn, conventions=False) or {}
        if outcome.get("status") == "ok":
            self._screen_s = min(self._screen_s, _SCREEN_CHECKS * (time.perf_counter() - started))
        elif outcome.get("status") != "wrong":
            outcome.clear()
            return self._check_and_time(point, name, outcome)
        elif (explained := checker.check(fn, conventions=True))["status"] == "wrong":
            outcome |= explained
        timed = functools.partial(
            time_passes, fn, point.args, op, self._job.cache, self._device, self._screen_s
        )
        outcome |= {"timings": checker.with_room(timed), "screened": outcome["status"] == "ok"}

    def _check_and_time(self, point: _Point, name: str, outcome: Outcome) -> None:
        op, job, checker, args = self._op, self._job, point.checker, point.args
        fn = self._cancellable(placed(op.functions[name], point.dtype, self._device))
        # A peer's calling convention is not ours to judge, and trying it would recompile torch.compile.
        conventions = name in op.variants
        try:
            outcome |= (checker.check_whole(fn, conventions) or {}) if job.check else unchecked()
        except NoGPUError:
            if job.device or self._device.type == "cuda":
                raise
            with emulate():
                outcome |= checker.check(fn, conventions)
            outcome["message"] = f"{outcome['message']} It ran in the emulator, which is never timed.".strip()
            return
        status = outcome.get("status")
        timed = job.timed and not emulating() and status != "skipped"
        if status in (None, "unchecked") and op.functions[name] is op.reference:
            checker.with_room(lambda: require_room_to_run(op, fn, args))
        if timed:
            outcome["timings"] = checker.with_room(lambda: time_passes(fn, args, op, job.cache, self._device))
        elif not status:
            checker.with_room(lambda: named_results(op, fn, args))
        if not status:
            # The whole case ran first, since at a second shape torch.compile makes slower code for any shape.
            outcome |= checker.check(fn, conventions)
        elif timed and status == "ok":
            outcome |= _check_again(checker, fn, "timed")

    def _traced_fault(self, point: _Point, name: str, row: Outcome) -> str:
        """Return what the emulator's trace of accesses says of a function that it found wrong, or ""."""

        def trace(outcome: Outcome) -> None:
            fn = self._cancellable(placed(self._op.functions[name], point.dtype, self._device))
            gave_nan = not math.isfinite(row["error_over_budget"] or 0)
            outcome["fault"] = shared_memory_fault(lambda: named_results(self._op, fn, point.args), gave_nan)

        is_small = sum(x.numel() * x.itemsize for x in tensors_in(point.args)) <= _MOST_TRACED_BYTES
        return str(self._attempt(trace).get("fault", "")) if is_small else ""

    def _run_alone(self, point: _Point, name: str, outcome: Outcome) -> None:
        """Hold a lack of memory against a function only if one call of it needs more than the whole check did."""
        if not point.checker.whole_case_fitted:
            return
        fn = self._cancellable(placed(self._op.functions[name], point.dtype, self._device))
        try:
            point.checker.with_room(lambda: named_results(self._op, fn, point.args))
        except Exception as error:
            if no_room_for_tensor(error):
                evidence = "One call of it does not fit where the reference does, even in float64."
                outcome |= crashed("out of memory", f"{evidence} {faults.explain(error)}")

    def release(self) -> None:
        """Give the point's memory back, or else torch's cache would keep a block of each size in the sweep."""
        self._point = None
        with PROCESS_LOCK:
            give_back()

    def _attempt(self, step: Callable[[Outcome], None]) -> Outcome:
        """Run `step`, which fills in an outcome, and add any crash. No exception is kept, since it holds tensors."""
        outcome: Outcome = {}
        ran_out = False
        with PROCESS_LOCK:
            try:
                with self._same_state():
                    step(outcome)
            except faults.TooLargeError as error:
                outcome = crashed("too large", str(error))
            except (Exception, SystemExit) as error:
                ran_out = out_of_memory(error)
                if self._device.type == "cpu" and (reason := faults.needs_gpu(error)):
                    outcome = {"status": "skipped", "cause": "needs gpu", "message": reason}
                elif outcome.get("status") != "wrong":
                    outcome |= left_out(error) if ran_out else raised(error)
            if error_text := faults.sticky_error(self._device):
                self.has_sticky_error = True
                return crashed("gpu fault", f"A kernel faulted on the GPU ({error_text}).")
            if ran_out:
                gc.collect()  # so that the next row does not lack what this one held
                give_back()
        return outcome

    def _cancellable(self, fn: Function) -> Function:
        @functools.wraps(fn, updated=())
        def watched(*args: Any, **keys: Any) -> Any:
            self._before_call()
            return fn(*args, **keys)

        return watched

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _same_state(self) -> Iterator[None]:
        """Give every step the same random numbers, and restore the caller's afterwards."""
        emulator = self._job.settings.emulated()
        with recording(), seeded(self._device, 0), self._on_device(), emulator, warnings.catch_warnings():
            warnings.simplefilter("ignore", TimingWarning)  # the rows carry these
            yield


def _check_again(checker: Checker, fn: Function, after: str) -> Outcome:
    """Return the outcome of a function that has become wrong, or else an empty one."""
    if (again := checker.check(fn, conventions=False))["status"] != "wrong":
        return {}
    message = f"It was right at first, and wrong after it was {after}. {again['message']}"
    return again | {"cause": "wrong after timing", "message": message}


def _require_dtype(args: Sequence[Any], dtype: str, results: Sequence[torch.dtype] | None = None) -> None:
    """Refuse inputs of another dtype, since the row would be labelled with one that it did not run in.

    A complex tensor is also in the dtype of its parts. Beside float8 inputs, `dtype` may be that of `results`.
    """
    made = {x.dtype for x in tensors_in(args)}
    allowed = made | {kind.to_real() for kind in made}
    if any(map(is_float8, made)):
        if results is None:
            return
        allowed.update(results)
    if any(kind.to_real().is_floating_point for kind in made) and getattr(torch, dtype) not in allowed:
        raise ValueError(
            f"inputs was asked for {dtype}, but made only {', '.join(sorted(map(dtype_name, made)))}. "
            "Use its dtype argument, or set the Op's dtypes."
        )
