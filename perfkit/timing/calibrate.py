"""Measure this GPU's limits, once, and say if they are in doubt."""

import functools
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from perfkit.device import Limits, default_device, describe
from perfkit.device.limits import MIXES
from perfkit.device.memory import free_bytes, out_of_memory
from perfkit.device.state import POWER_CAP
from perfkit.device.tf32 import float32_as
from perfkit.kernel import Kernel, KernelError, NoGPUError, target
from perfkit.plumbing.progress import progress_bar
from perfkit.plumbing.torch_internals import float8_product, int8_product
from perfkit.timing import kept_limits
from perfkit.timing.bench import Bench
from perfkit.timing.result import BUSY, THROTTLED, Cache, Timing, TimingWarning
from perfkit.timing.timer import measure

_SOURCE = Path(__file__).with_name("stream.cu")
_STREAM = Kernel(_SOURCE, "stream")
_SIZES = [3 * 2**power for power in (9, 13, 15, 17)]
_SIZES += [int(3 * 2**18 * 2 ** (step / 2)) // 1536 * 1536 for step in range(21)]
# No one launch is best at every size: threads in a block, vectors per thread, and blocks per SM.
_LAUNCHES = ((128, 1, None), (256, 2, None), (256, 4, None), (512, 1, None), (512, 4, 2))
_EIGHT_BIT = {"float8": 89, "int8": 75}  # the first architecture whose tensor cores have each
# The largest side of a matrix, by the rate that it measures. Sides double from 1024 while a product is quick.
_SIDES = {"float64": 4096, "float32": 4096} | dict.fromkeys(
    ["float16", "tf32", "bfloat16", *_EIGHT_BIT], 8192
)
_QUICK_US = 5000
_USABLE = 0.8  # of the free memory
_LEAST_BYTES = 2**25  # a curve that ends before this says nothing of the bandwidth
_DISTURBED = 0.1  # the share of timings that makes the GPU count as throttled or busy

_known: dict[tuple[torch.device, Cache], Limits] = {}


def limits(
    device: torch.device | str | None = None, *, cache: Cache = "cold", refresh: bool = False
) -> Limits:
    """Return this GPU's speed of light: its time to read, write and copy, by size, and its matmul rates.

    They are measured at the first call on a machine, in about 20 seconds, or again with `refresh`. Limits that have
    a `caveat`, such as those of a throttled GPU, are kept only until this process ends.
    """
    device = default_device(device)
    if device.type != "cuda":
        raise NoGPUError(
            "Limits are measured on a GPU, and there is none here. Recorded results hold theirs."
        )
    found = None if refresh else _known.get((device, cache)) or kept_limits.read(_key(device, cache))
    if found is None or _can_be_completed(found, device):
        found = _calibrate(device, cache)
        kept_limits.keep(_key(device, cache), found)
        if found.caveat:
            warnings.warn(f"{found.caveat} They are not saved.", TimingWarning, stacklevel=2)
    _known[device, cache] = found
    return found


def _key(device: torch.device, cache: Cache) -> str:
    environment = describe(device)
    identity = (environment.gpu, environment.multiprocessors, environment.driver, torch.version.cuda, cache)
    method = repr((identity, _SIZES, _LAUNCHES, _EIGHT_BIT, _SIDES))
    return hashlib.sha256(method.encode() + _SOURCE.read_bytes()).hexdigest()[:16]


def _sizes(device: torch.device) -> list[int]:
    """Return the sizes of a whole curve, which is shorter on a small card."""
    return [size for size in _SIZES if size <= torch.cuda.get_device_properties(device).total_memory / 8]


def _fits(needed_bytes: int, device: torch.device) -> bool:
    return needed_bytes <= _USABLE * free_bytes(device)


def _can_be_completed(found: Limits, device: torch.device) -> bool:
    """Say whether a shortage of memory cut the curve short, and has passed by a clear margin."""
    largest = _sizes(device)[-1]
    return found.total_bytes[-1] < largest and _fits(3 * largest, device)


def _calibrate(device: torch.device, cache: Cache) -> Limits:
    try:
        with warnings.catch_warnings(action="ignore", category=TimingWarning):  # they become the caveat
            found = _measure_limits(device, cache)
    except Exception as error:
        if not out_of_memory(error):
            raise
        found = None  # the error is raised below, once this one no longer holds the tensors
    finally:
        torch.cuda.empty_cache()
    if found is None:
        raise KernelError(
            f"There is too little GPU memory to measure the limits: {free_bytes(device) / 2**20:,.0f} MiB are free. "
            "Free 2.5 GiB, and try again."
        )
    return found


def _measure_limits(device: torch.device, cache: Cache) -> Limits | None:
    # The timer keeps its buffer for the flush. Made later, that could hold on to a larger block of torch's cache.
    torch.cuda.empty_cache()
    Bench(device, "cold", None).prepare()
    if not _fits(4 * _LEAST_BYTES, device):
        return None
    # A generator of its own, so that the caller's random numbers do not depend on whether this ran.
    generator = torch.Generator(device).manual_seed(0)
    tflops, products = _matrix_rates(device, generator)  # first, so that the GPU has recovered by the end
    points: dict[int, dict[str, list[Timing]]] = {}
    for size in progress_bar(_sizes(device), "Measuring this GPU's limits, once"):
        torch.cuda.empty_cache()  # no later size can use the blocks of an earlier one
        if _fits(2 * size, device):
            points[size] = _time_streams(size, device, cache, generator)
    if max(points, default=0) < _LEAST_BYTES:
        return None

    stream_us = {}
    for mix in MIXES:
        # The best sample and not the median, because nothing should beat a limit.
        times = [min(min(timing.samples) for timing in point[mix]) for point in points.values()]
        # Fewer bytes never need more time than more bytes took.
        stream_us[mix] = list(itertools.accumulate(times[::-1], min))[::-1]
    streams = [timing for point in points.values() for timings in point.values() for timing in timings]
    return Limits(
        gpu=torch.cuda.get_device_name(device),
        total_bytes=list(points),
        stream_us=stream_us,
        tflops=tflops,
        caveat=_caveat(streams, products, is_short=list(points) != _sizes(device)),
    )


def _caveat(streams: Sequence[Timing], products: Sequence[Timing], is_short: bool) -> str:
    def often(timings: Sequence[Timing], start: str, ignored: str | None = None) -> bool:
        causes = [[text.partition(",")[0] for text in timing.disturbances] for timing in timings]
        count = sum(any(text.startswith(start) and text != ignored for text in own) for own in causes)
        return count > _DISTURBED * len(timings)

    doubts = {
        # A large matrix product runs into the power cap by its nature, and that is part of the limit.
        "while the GPU was throttled": often(streams, THROTTLED)
        or often(products, THROTTLED, ignored=f"{THROTTLED} {POWER_CAP}"),
        "while the GPU was busy with other work": often([*streams, *products], BUSY),
        "without CUPTI": any(timing.method != "cupti" for timing in (*streams, *products)),
        "with too little free memory for the largest sizes": is_short,
    }
    how = " and ".join(words for words, holds in doubts.items() if holds)
    return f"The limits were measured {how}, so a share of them may be too high." if how else ""


def _time_streams(
    size: int, device: torch.device, cache: Cache, generator: torch.Generator
) -> dict[str, list[Timing]]:
    """Time each mix with each launch."""
    # Of just this size, since small tensors share a page, and so an address translation, with others.
    words = torch.randint(2**31, [size // 4], dtype=torch.int32, device=device, generator=generator)
    tensors = words.view(torch.uint32), torch.empty_like(words, dtype=torch.uint32)
    timed = functools.partial(measure, cache=cache, device=device, budget_s=0.02)
    return {
        mix: [timed(functools.partial(_stream, *tensors, size, *streams, *shape)) for shape in _LAUNCHES]
        for mix, streams in MIXES.items()
    }


def _stream(
    source: torch.Tensor,
    sink: torch.Tensor,
    total_bytes: int,
    reads: int,
    writes: int,
    threads: int,
    unroll: int,
    blocks_per_sm: int | None,
) -> None:
    count = total_bytes // (16 * (reads + writes))
    blocks = math.ceil(count / (threads * unroll))
    if blocks_per_sm:
        blocks = min(blocks, blocks_per_sm * target(source.device).multiprocessors)
    defines = {
        "READS": reads,
        "WRITES": writes,
        "THREADS": threads,
        "UNROLL": unroll,
        "LOOP": bool(blocks_per_sm),
    }
    _STREAM(source, sink, count, 0x9E3779B9, grid=blocks, block=threads, defines=defines)


def _matrix_rates(device: torch.device, generator: torch.Generator) -> tuple[dict[str, float], list[Timing]]:
    """Return the TFLOP/s of each kind of product that this GPU has, and the timings behind them."""
    first_arch = {"tf32": 80, "bfloat16": 80} | _EIGHT_BIT
    rates: dict[str, float] = {}
    timings = []
    for name in (name for name in _SIDES if target(device).arch >= first_arch.get(name, 0)):
        side = 1024
        while side <= _SIDES[name] and _fits(_product_bytes(name, side), device):
            torch.cuda.empty_cache()
            if (timing := _time_product(name, side, device, generator)) is None:
                break
            timings.append(timing)
            rates[name] = max(rates.get(name, 0.0), 2 * side**3 / min(timing.samples) / 1e6)
            if timing.device_us > _QUICK_US:
                break
            side *= 2
    return rates, timings


def _product_bytes(name: str, side: int) -> int:
    return 3 * side**2 * (8 if name == "float64" else 4)


def _time_product(name: str, side: int, device: torch.device, generator: torch.Generator) -> Timing | None:
    """Return None if torch has no such product for this GPU."""

    def timed(product: Callable[..., torch.Tensor], factors: torch.Tensor) -> Timing:
        return measure(functools.partial(product, factors[0], factors[1].T), device=device, budget_s=0.05)

    dtype = getattr(torch, "float16" if name in _EIGHT_BIT else "float32" if name == "tf32" else name)
    # Random values, because zeros draw less power and so run faster than real data.
    values = torch.randn(2, side, side, dtype=dtype, device=device, generator=generator)
    if name not in _EIGHT_BIT:
        with torch.autocast("cuda", enabled=False), float32_as("tf32" if name == "tf32" else "ieee"):
            return timed(torch.mm, values)
    try:
        if name == "int8":
            return timed(int8_product, values.mul_(16).to(torch.int8))
        scale = torch.ones((), dtype=torch.float32, device=device)
        return timed(functools.partial(float8_product, scale=scale), values.to(torch.float8_e4m3fn))
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        if out_of_memory(error):
            raise
        return None  # torch lacks the kernel for this GPU, or has changed its private API
