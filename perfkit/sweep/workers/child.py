"""What runs inside the worker process: the steps of a sweep, and a pulse by which its parent sees progress."""

import contextlib
import ctypes
import importlib
import mmap
import os
import re
import sys
import threading
import time
import traceback
import warnings

import torch
from tqdm import tqdm

from perfkit.cases import Case
from perfkit.checking import check
from perfkit.sweep.job import Cancelled, Job
from perfkit.sweep.runner import Examiner, Found, Site
from perfkit.sweep.workers.edited_modules import note_modules
from perfkit.timing import measure

TICK_S = 0.05
_KEPT_BYTES = 2**28  # that a crashed row may leave allocated, before the worker is replaced
# Frames, as file:function, that are on a stack while code is compiled or imported, and never while it is run.
_COMPILERS = re.compile(
    r"""<frozen\ importlib | torch/_dynamo/convert_frame | torch/_inductor/(compile_fx|async_compile)
    | torch/utils/cpp_extension | triton/compiler/compiler\.py:compile | triton/runtime/build
    | cupy/cuda/compiler | numba/core/compiler | perfkit/kernel/(emulator/build|cuda\.py:compile_cubin)""",
    re.VERBOSE,
)


class Pulse(ctypes.Structure):
    """In memory that both processes share."""

    _fields_ = [("calls", ctypes.c_uint64), ("compiling", ctypes.c_bool), ("cancelled", ctypes.c_bool)]

    @classmethod
    def in_file(cls, descriptor: int) -> "Pulse":
        return cls.from_buffer(mmap.mmap(descriptor, 0))


_pulse = Pulse()
_examiner: Examiner
_settings = contextlib.ExitStack()


def move_in(descriptor: int) -> None:
    global _pulse
    _pulse = Pulse.in_file(descriptor)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    threading.Thread(target=_watch_for_compilers, daemon=True).start()


def start(job: Job, place: str, environment: dict[str, str]) -> Site:
    """Everything that is slow only once, and so must not count against a time limit."""
    global _examiner
    os.environ.update(environment)
    importlib.invalidate_caches()  # a module may have been written since the last sweep
    _settings.close()
    _settings.enter_context(job.settings.applied())
    device = torch.device(place)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        with warnings.catch_warnings(action="ignore"):
            measure(torch.ones(1, device=device).neg, device=device, budget_s=0.01)  # starts the profiler
            x = torch.ones(8, device=device, requires_grad=True)
            check(torch.neg, torch.neg, (x,))  # loads its kernels
    _examiner = Examiner(job, device, _beat)
    return _examiner.site


def prepare(case: Case, dtype: str) -> tuple[Found, bool]:
    """As `Examiner.prepare`, and whether this process is still fit to use."""
    return _examiner.prepare(case, dtype), not _examiner.spoiled


def examine(name: str) -> tuple[Found, bool]:
    before = torch.cuda.memory_allocated()
    found = _examiner.examine(name)
    hoards = found["status"] == "crashed" and torch.cuda.memory_allocated() - before > _KEPT_BYTES
    return found, not (_examiner.spoiled or hoards)


def release() -> None:
    _examiner.release()
    note_modules()  # which a variant may have imported


def _beat() -> None:
    _pulse.calls += 1
    _pulse.compiling = False
    if _pulse.cancelled:
        raise Cancelled


def _watch_for_compilers() -> None:
    """Stacks are read only while one call goes on, so that this hardly touches a timing."""
    parent = os.getppid()
    while os.getppid() == parent:
        calls = _pulse.calls
        time.sleep(TICK_S)
        if calls == _pulse.calls:
            _pulse.compiling = _compiling()
    os._exit(1)  # on macOS, where the lifeline's signal is ignored


def _compiling() -> bool:
    stacks = sys._current_frames()
    # This frame would hold itself, and through `stacks` the others' tensors.
    del stacks[threading.get_ident()]
    codes = (frame.f_code for top in stacks.values() for frame, _ in traceback.walk_stack(top))
    return any(_COMPILERS.search(f"{code.co_filename}:{code.co_name}") for code in codes)
