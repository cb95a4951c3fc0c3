"""The three ways to time repeats of a call: CUPTI's records, CUDA events and the host's clock."""

import functools
import time
import warnings
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from perfkit.plumbing import torch_internals
from perfkit.plumbing.progress import progress_bar
from perfkit.timing.bench import Bench
from perfkit.timing.records import LostRecordsError, Record, is_launch, split

# A device-wide wait that outlasts the current stream by more than this was waiting for another stream.
_OTHER_STREAM_US = 40.0


def cupti(fn: Callable[[], object], bench: Bench, repeats: int) -> list[list[Record]]:
    """What the GPU ran in each repeat, whatever the stream or the thread that launched it."""
    return samples_in(profiled(fn, bench, repeats), repeats)


def profiled(fn: Callable[[], object], bench: Bench, repeats: int) -> profile:
    """Return a finished profile of the repeats, each between two marker kernels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            # Some CUPTI versions drop a profile's first kernels, so those are spares.
            for _ in range(4):
                torch.ones(1, device=bench.device)
            for _ in range(repeats):
                bench.prepare()
                bench.mark()
                bench.synchronize()
                fn()
                bench.synchronize()
                bench.mark()
            bench.synchronize()
    return profiler


def samples_in(profiler: profile, repeats: int) -> list[list[Record]]:
    records, launches = [], []
    # The raw events, since building torch's event tree takes longer than the measurement.
    for event in torch_internals.raw_events(profiler):
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            records.append(Record.of(event))
        elif is_launch(event.name()):
            launches.append(event.correlation_id())
    return split(records, launches, repeats)


def require_cupti(device: torch.device) -> None:
    """Raise LostRecordsError if a profile cannot be taken now. Otherwise pay for the profiler's start."""
    if torch_internals.is_profiling():
        raise LostRecordsError("torch's profiler is already running, and a second would empty it")
    _start_cupti(device)


@functools.cache
def _start_cupti(device: torch.device) -> None:
    with progress_bar(bar_format="Starting the GPU profiler, once (about 5 s)"):
        cupti(lambda: None, Bench(device, "warm", None), repeats=1)


def events(fn: Callable[[], object], bench: Bench, repeats: int) -> list[float]:
    """From before the first launch to after the last, in µs. The gaps between launches count."""
    stream = torch.cuda.current_stream(bench.device)
    start, end, drained = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    samples = []
    for _ in range(repeats):
        bench.prepare()
        bench.synchronize()
        start.record(stream)
        fn()
        end.record(stream)
        bench.synchronize()
        drained.record(stream)
        drained.synchronize()
        elsewhere = 1000 * end.elapsed_time(drained) > _OTHER_STREAM_US
        samples.append(1000 * start.elapsed_time(drained if elsewhere else end))
    return samples


def host(
    fn: Callable[[], object], bench: Bench, repeats: int, ready: Callable[[], object] = lambda: None
) -> list[tuple[float, float]]:
    """For each repeat, the µs until the call returned and until the device was idle. `ready` runs just before."""
    samples = []
    for _ in range(repeats):
        bench.prepare()
        bench.synchronize()
        ready()
        start = time.perf_counter()
        fn()
        returned = time.perf_counter()
        bench.synchronize()
        samples.append((1e6 * (returned - start), 1e6 * (time.perf_counter() - start)))
    return samples
