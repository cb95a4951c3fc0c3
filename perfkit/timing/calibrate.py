"""Measure this GPU's limits, once, and keep them in the cache folder."""

import contextlib
import functools
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import pydantic
import torch

from perfkit.device import Limits, default_device, describe
from perfkit.device.limits import MIXES
from perfkit.device.tf32 import float32_as
from perfkit.kernel import Kernel, NoGPUError, target
from perfkit.plumbing.files import cache_folder, write_atomically
from perfkit.plumbing.progress import progress_bar
from perfkit.plumbing.torch_internals import float8_product, int8_product
from perfkit.timing.bench import Bench
from perfkit.timing.result import Cache, TimingWarning
from perfkit.timing.timer import measure

_SOURCE = Path(__file__).with_name("stream.cu")
_STREAM = Kernel(_SOURCE, "stream")
_SIZES = [3 * 2**power for power in (9, 13, 15, 17)]
_SIZES += [int(3 * 2**18 * 2 ** (step / 2)) // 1536 * 1536 for step in range(21)]
# No one launch is best at every size: threads in a block, vectors per thread, and blocks per SM.
_LAUNCHES = ((128, 1, None), (256, 2, None), (256, 4, None), (512, 1, None), (512, 4, 2))
_EIGHT_BIT = {"float8": 89, "int8": 75}  # the first architecture whose tensor cores have each

_known: dict[tuple[torch.device, Cache], Limits] = {}


def limits(
    device: torch.device | str | None = None, *, cache: Cache = "cold", refresh: bool = False
) -> Limits:
    """Return this GPU's speed of light: its time to read, write and copy, by size, and its matmul rates.

    They are measured at the first call on a machine, in about 20 seconds, or again with `refresh`.
    """
    device = default_device(device)
    if device.type != "cuda":
        raise NoGPUError(
            "Limits are measured on a GPU, and there is none here. Recorded results hold theirs."
        )
    if refresh or (device, cache) not in _known:
        environment = describe(device)
        identity = (
            environment.gpu,
            environment.multiprocessors,
            environment.driver,
            torch.version.cuda,
            cache,
        )
        method = repr((identity, _SIZES, _LAUNCHES, _EIGHT_BIT))
        key = hashlib.sha256(method.encode() + _SOURCE.read_bytes()).hexdigest()
        path = cache_folder() / "limits" / f"{key[:16]}.json"
        _known[device, cache] = (None if refresh else _read_saved(path)) or _calibrate(device, cache, path)
    return _known[device, cache]


def _read_saved(path: Path) -> Limits | None:
    try:
        return Limits.model_validate_json(path.read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):
        return None


def _calibrate(device: torch.device, cache: Cache, path: Path) -> Limits:
    sizes = [size for size in _SIZES if size < torch.cuda.mem_get_info(device)[0] / 4]
    # A generator of its own, so that the caller's random numbers do not depend on whether this ran.
    generator = torch.Generator(device).manual_seed(0)
    stream_us: dict[str, list[float]] = {mix: [] for mix in MIXES}
    methods = set()
    with warnings.catch_warnings():
        # A large matrix product runs into the power cap by its nature, and that is part of the limit.
        warnings.simplefilter("ignore", TimingWarning)
        tflops = _matrix_rates(device, generator)  # first, so that the GPU has recovered by the end
        for size in progress_bar(sizes, "Measuring this GPU's limits, once"):
            # Of just this size, since small tensors share a page, and so an address translation, with others.
            words = torch.randint(2**31, [size // 4], dtype=torch.int32, device=device, generator=generator)
            tensors = words.view(torch.uint32), torch.empty_like(words, dtype=torch.uint32)
            for mix, streams in MIXES.items():
                calls = [functools.partial(_stream, *tensors, size, *streams, *shape) for shape in _LAUNCHES]
                timings = [measure(call, cache=cache, device=device, budget_s=0.02) for call in calls]
                methods |= {timing.method for timing in timings}
                # The best sample and not the median, because nothing should beat a limit.
                stream_us[mix].append(min(min(timing.samples) for timing in timings))

    # Fewer bytes never need more time than more bytes took.
    stream_us = {mix: list(itertools.accumulate(times[::-1], min))[::-1] for mix, times in stream_us.items()}
    found = Limits(
        gpu=torch.cuda.get_device_name(device), total_bytes=sizes, stream_us=stream_us, tflops=tflops
    )
    if methods == {"cupti"} and not Bench(device, cache, None).is_busy():
        write_atomically(path, found.model_dump_json())
    else:
        warnings.warn(
            "The limits were measured on a busy GPU or without CUPTI, so they are loose and were not saved.",
            TimingWarning,
            stacklevel=3,
        )
    return found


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


def _matrix_rates(device: torch.device, generator: torch.Generator) -> dict[str, float]:
    kinds = {"float64": torch.float64, "float32": torch.float32, "float16": torch.float16}
    if target(device).arch >= 80:
        kinds |= {"tf32": torch.float32, "bfloat16": torch.bfloat16}
    rates = {}
    for name, dtype in kinds.items():
        side = 8192 if dtype.itemsize == 2 or name == "tf32" else 4096
        # Random values, because zeros draw less power and so run faster than real data.
        a, b = torch.randn(2, side, side, dtype=dtype, device=device, generator=generator)
        with torch.autocast("cuda", enabled=False), float32_as("tf32" if name == "tf32" else "ieee"):
            rates[name] = _tflops(torch.mm, a, b)
    for name, arch in _EIGHT_BIT.items():
        if target(device).arch >= arch:
            # torch may lack the kernel for this GPU, or have changed its private API. The rate is then unknown.
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):
                rates[name] = _eight_bit_rate(name, device, generator)
    return rates


def _eight_bit_rate(name: str, device: torch.device, generator: torch.Generator) -> float:
    values = torch.randn(2, 8192, 8192, dtype=torch.float16, device=device, generator=generator)
    if name == "int8":
        return _tflops(int8_product, *values.mul_(16).to(torch.int8))
    product = functools.partial(float8_product, scale=torch.ones((), dtype=torch.float32, device=device))
    return _tflops(product, *values.to(torch.float8_e4m3fn))


def _tflops(product: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> float:
    timing = measure(functools.partial(product, a, b.T), device=a.device, budget_s=0.05)
    return 2 * len(a) ** 3 / min(timing.samples) / 1e6
