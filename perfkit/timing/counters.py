"""Read the GPU's hardware counters for each kernel of a call, with CUPTI's range profiler.

A GPU counts only a few things at once, so the whole call runs once for each pass. CUPTI could replay each kernel
itself, but it would copy all of the GPU's memory to do so, and would leave the cache in another state than the timer's.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_uint8, c_uint16, c_uint32, c_void_p
from typing import Any

import torch

from perfkit.device.driver import driver
from perfkit.plumbing.progress import progress_bar
from perfkit.timing.bench import Bench
from perfkit.timing.cupti import CuptiError, call, strings

_RANGE_PROFILER, _AUTO_RANGE, _USER_REPLAY = c_int(0), c_int(1), c_int(3)  # an auto range is one kernel


def read(
    fn: Callable[[], object], bench: Bench, metrics: Sequence[str], kernels: int
) -> list[dict[str, float]]:
    """Return the metrics of the first `kernels` kernels that `fn` launches. Those that this GPU lacks are left out.

    Raises CuptiError if counters cannot be read here.
    """
    with torch.cuda.device(bench.device):
        bench.synchronize()  # which gives this thread a context
        host, known, config = _configuration(bench.device.index, tuple(metrics))
        names = strings(known)
        with _enabled() as profiler:
            image = _counter_image(profiler, names, kernels)
            call(
                "cuptiRangeProfilerSetConfig",
                pRangeProfilerObject=profiler,
                configSize=len(config),
                pConfig=config,
                counterDataImageSize=len(image),
                pCounterDataImage=image,
                range=_AUTO_RANGE,
                replayMode=_USER_REPLAY,
                maxRangesPerPass=kernels,
                numNestingLevels=c_uint16(1),
                minNestingLevel=c_uint16(1),
                passIndex=0,
                targetNestingLevel=c_uint16(1),
            )
            passes = call(
                "cuptiProfilerHostGetNumOfPasses",
                configImageSize=len(config),
                pConfigImage=config,
                numOfPasses=0,
            ).numOfPasses
            with progress_bar(range(passes), "Reading counters", delay=2) as bar:
                if not any(_run_pass(fn, bench, profiler) for _ in bar):
                    raise CuptiError("The range profiler", "no result, since the call's launches changed")
    stored = {"pCounterDataImage": image, "counterDataImageSize": len(image)}
    count = call("cuptiRangeProfilerGetCounterDataInfo", **stored, numTotalRanges=0).numTotalRanges
    found = []
    for index in range(count):
        values = (ctypes.c_double * len(known))()
        call(
            "cuptiProfilerHostEvaluateToGpuValues",
            pHostObject=host,
            **stored,
            rangeIndex=index,
            ppMetricNames=names,
            numMetrics=len(known),
            pMetricValues=values,
        )
        found.append({name: value for name, value in zip(known, values, strict=True) if math.isfinite(value)})
    return found


def _run_pass(fn: Callable[[], object], bench: Bench, profiler: int) -> bool:
    """Return whether that was the last pass."""
    bench.prepare()
    bench.synchronize()
    call("cuptiRangeProfilerStart", pRangeProfilerObject=profiler)
    try:
        fn()
        bench.synchronize()
    finally:
        stopped = call(
            "cuptiRangeProfilerStop",
            pRangeProfilerObject=profiler,
            passIndex=0,
            targetNestingLevel=0,
            isAllPassSubmitted=c_uint8(),
        )
    call("cuptiRangeProfilerDecodeData", pRangeProfilerObject=profiler, numOfRangeDropped=0)
    return bool(stopped.isAllPassSubmitted)


@contextlib.contextmanager
def _enabled() -> Iterator[int]:
    profiler = call("cuptiRangeProfilerEnable", ctx=_context(), pRangeProfilerObject=0).pRangeProfilerObject
    try:
        yield profiler
    finally:
        call("cuptiRangeProfilerDisable", pRangeProfilerObject=profiler)


def _counter_image(profiler: int, names: Any, kernels: int) -> Any:
    size = call(
        "cuptiRangeProfilerGetCounterDataSize",
        pRangeProfilerObject=profiler,
        pMetricNames=names,
        numMetrics=len(names),
        maxNumOfRanges=kernels,
        maxNumRangeTreeNodes=c_uint32(kernels),
        counterDataSize=0,
    ).counterDataSize
    image = ctypes.create_string_buffer(size)
    call(
        "cuptiRangeProfilerCounterDataImageInitialize",
        pRangeProfilerObject=profiler,
        counterDataSize=size,
        pCounterData=image,
    )
    return image


@functools.lru_cache(maxsize=16)
def _configuration(index: int, metrics: tuple[str, ...]) -> tuple[int, list[str], Any]:
    call("cuptiProfilerInitialize")
    chip = call("cuptiDeviceGetChipName", deviceIndex=index, pChipName=c_char_p()).pChipName
    asking = functools.partial(call, "cuptiProfilerGetCounterAvailability", ctx=_context())
    size = asking(counterAvailabilityImageSize=0, pCounterAvailabilityImage=0).counterAvailabilityImageSize
    available = ctypes.create_string_buffer(size)
    asking(counterAvailabilityImageSize=size, pCounterAvailabilityImage=available)
    return schedule(chip.decode(), metrics, available)


def schedule(chip: str, metrics: Sequence[str], available: Any = 0) -> tuple[int, list[str], Any]:
    """Plan the passes for a chip, such as GH100. This needs no GPU.

    Returns CUPTI's object that evaluates metrics, the metrics that the chip has, and the configuration that reads them.
    """
    known = list(dict.fromkeys(metrics))
    if not (host := _planner(chip, known, available)):
        # One unknown name spoils the planner, so each is tried on one of its own.
        known = [metric for metric in known if _planner(chip, [metric], available, keep=False)]
        host = _planner(chip, known, available)
    size = call("cuptiProfilerHostGetConfigImageSize", pHostObject=host, configImageSize=0).configImageSize
    config = ctypes.create_string_buffer(size)
    call("cuptiProfilerHostGetConfigImage", pHostObject=host, configImageSize=size, pConfigImage=config)
    return host, known, config


def _planner(chip: str, metrics: list[str], available: Any, keep: bool = True) -> int:
    """Return the address of CUPTI's object with `metrics` added, or 0 if it refuses one."""
    host: int = call(
        "cuptiProfilerHostInitialize",
        profilerType=_RANGE_PROFILER,
        pChipName=c_char_p(chip.encode()),
        pCounterAvailabilityImage=available,
        pHostObject=0,
    ).pHostObject
    names, accepted = strings(metrics), 0
    with contextlib.suppress(CuptiError):
        # All at once, since each call starts passes of its own.
        call(
            "cuptiProfilerHostConfigAddMetrics", pHostObject=host, ppMetricNames=names, numMetrics=len(names)
        )
        accepted = host
    if not (accepted and keep):
        call("cuptiProfilerHostDeinitialize", pHostObject=host)
    return accepted


def _context() -> c_void_p:
    context = c_void_p()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    return context
