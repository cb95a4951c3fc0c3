"""`Kernel`: CUDA C that is called with torch tensors."""

import contextlib
import functools
import math
import operator
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perfkit.kernel import cuda, emulator, signature, source
from perfkit.kernel.errors import NoGPUError
from perfkit.kernel.resources import Resources, read_resources

_PACKAGE = Path(__file__).resolve().parents[1]
# perfkit's own kernels run inside models, where asking the disk at each launch would double the host's cost.
_OWN_FILES_RECHECK_S = 0.2
_MAX_SHARED_BYTES = 227 * 1024  # on any GPU; the driver refuses less on most


class Target(NamedTuple):
    """The facts about a GPU that a choice of grid and block may depend on."""

    arch: int  # 90 for compute capability 9.0
    multiprocessors: int  # the number of SMs


def target(device: torch.device) -> Target:
    """Return the GPU, real or emulated, that kernels on `device` run on."""
    if device.type == "cuda":
        return _real_target(device.index)
    settings = emulator.current() or emulator.Settings()
    return Target(settings.arch, settings.multiprocessors)


@functools.cache
def _real_target(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    return Target(10 * gpu.major + gpu.minor, gpu.multi_processor_count)


@dataclass(frozen=True)
class NotedLaunch:
    """One launch's configuration, and the resources of the compiled kernel."""

    name: str
    instance: str  # as C++ names it, such as `scale<float>`
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    resources: Resources


# Shared by all threads, since autograd launches a backward pass from one of its own.
_launch_logs: dict[object, list[NotedLaunch]] = {}


@contextlib.contextmanager
def noting_launches() -> Iterator[list[NotedLaunch]]:
    """Yield a list that collects every launch of a Kernel, from any thread. In the emulator this needs CuPy."""
    _launch_logs[key := object()] = []
    try:
        yield _launch_logs[key]
    finally:
        del _launch_logs[key]


class Kernel:
    """The `__global__` function `name`, from CUDA C in a string or a file.

    Template types are deduced from the tensors, so one source serves every dtype. It is compiled at the
    first call with each set of types, and again when its file or one of its headers is edited.
    """

    def __init__(self, source_or_path: str | os.PathLike[str], name: str) -> None:
        self.name = name
        self._origin: str | Path
        if isinstance(source_or_path, str) and re.search(r"[{\n]|__global__", source_or_path):
            self._origin = source_or_path
        else:
            self._origin = Path(source_or_path).expanduser().resolve()
        own = isinstance(self._origin, Path) and self._origin.is_relative_to(_PACKAGE)
        self._recheck_s = _OWN_FILES_RECHECK_S if own else 0.0
        self._recheck_at = 0.0
        self._read()

    def __repr__(self) -> str:
        return f"Kernel {self.name}({self._signature.declarations})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the loaded code and the clock's reading, which mean nothing in another process."""
        return vars(self) | {"_built": {}, "_recheck_at": 0.0}

    def text(self) -> str:
        """Return the CUDA C that a launch would compile now, followed by its headers."""
        if self._source.edited():
            self._read()
        return "\n".join([self._source.text, *self._source.headers])

    def __call__(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        defines: Mapping[str, Any] | None = None,
    ) -> None:
        """Launch on the tensors' device, on torch's current stream. An empty grid launches nothing.

        A pointer takes a tensor or None, a number takes a Python number, and a struct takes its bytes.
        `defines` gives macros and the template parameters that no tensor determines.
        """
        if (now := time.monotonic()) >= self._recheck_at:
            if self._source.edited():
                self._read()
            self._recheck_at = now + self._recheck_s
        grid, block = _dim3("grid", grid), _dim3("block", block)
        if not isinstance(shared_bytes, int) or not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise ValueError(
                f"shared_bytes is an integer from 0 to {_MAX_SHARED_BYTES:,}, not {shared_bytes!r}."
            )

        arg_types: list[tuple[object, ...]] = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                arg_types.append((type(arg), arg.dtype, arg.device, arg.is_neg()))
            else:
                arg_types.append((type(arg), len(arg) if isinstance(arg, bytes) else 0))
        defines = defines or {}
        key = (*arg_types, *defines.items(), *map(type, defines.values()))  # 1 equals 1.0, but not in C
        if key not in self._built:
            self._built[key] = self._build(args, defines)
        binding, function = self._built[key]

        if 0 in grid:
            return
        try:
            if function is None:
                writable = [parameter.writable for parameter in self._signature.parameters]
                self._emulate(
                    binding, emulator.Launch(args, binding.codes, writable, grid, block, shared_bytes)
                )
            else:
                values = [
                    x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in args
                ]
                function(values, grid, block, shared_bytes)
        except (struct.error, OverflowError):
            raise self._signature.out_of_range(args, binding.codes) from None
        if _launch_logs:
            resources = self._resources(binding, args)
            for log in list(_launch_logs.values()):
                log.append(NotedLaunch(self.name, binding.instance, grid, block, shared_bytes, resources))

    def _resources(self, binding: signature.Binding, args: Sequence[Any]) -> Resources:
        arch = target(next(x.device for x in args if isinstance(x, torch.Tensor))).arch
        unit = self._source.unit(binding.macros, binding.checks)
        # On a GPU, this is the cubin that was launched, out of the cache.
        cubin, symbol = cuda.compile_cubin(unit, binding.instance, self._source.folder, arch)
        return read_resources(cubin, symbol, arch)

    def _read(self) -> None:
        found = source.read(self._origin, self.name)
        self._signature = signature.parse([found.text, *found.headers], self.name, found.filename)
        self._source = found
        self._built: dict[tuple[Any, ...], tuple[signature.Binding, cuda.Function | None]] = {}

    def _build(
        self, args: Sequence[Any], defines: Mapping[str, Any]
    ) -> tuple[signature.Binding, cuda.Function | None]:
        """Check the arguments, and compile for their GPU. CPU tensors get no function: they are emulated."""
        binding = self._signature.bind(args, defines)
        device = self._device_of(args)
        if device.type == "cpu":
            return binding, None
        unit = self._source.unit(binding.macros, binding.checks)
        return binding, cuda.Function(
            unit, binding.instance, self._source.folder, binding.codes, device.index, target(device).arch
        )

    def _device_of(self, args: Sequence[Any]) -> torch.device:
        device_by_parameter = {}
        for parameter, arg in zip(self._signature.parameters, args, strict=True):
            if isinstance(arg, torch.Tensor):
                if arg.is_neg() or type(arg).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                    raise TypeError(
                        f"{self.name}: the memory of `{parameter.declaration}` does not hold its values. "
                        "It is a fake or wrapped tensor, or is lazily negated and needs .resolve_neg()."
                    )
                device_by_parameter[parameter.declaration] = arg.device
        devices = set(device_by_parameter.values())
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            listed = ", ".join(f"`{name}` is on {device}" for name, device in device_by_parameter.items())
            raise ValueError(f"{self.name} needs all of its tensors on one GPU, but {listed}.")
        if not devices:
            raise ValueError(f"{self.name} runs on the device of its tensors, so it needs at least one.")
        return devices.pop()

    def _emulate(self, binding: signature.Binding, launch: emulator.Launch) -> None:
        settings = emulator.current()
        if settings is None:
            raise NoGPUError(
                f"{self.name} was given CPU tensors. Move them to a GPU with .cuda(), "
                "or run it on the CPU inside `with pk.emulate():`."
            )
        unit = self._source.unit(binding.macros, binding.checks)
        if settings.nvrtc:
            cuda.compile_cubin(unit, binding.instance, self._source.folder, settings.arch)
        emulator.run(unit, binding.instance, self._source.folder, launch, settings)


def _dim3(what: str, sizes: int | Sequence[int]) -> tuple[int, ...]:
    return _checked_dim3(what, *(sizes if isinstance(sizes, Iterable) else (sizes,)))


@functools.lru_cache(maxsize=4096, typed=True)
def _checked_dim3(what: str, *sizes: int) -> tuple[int, ...]:
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"{what} must be one to three integers, not {sizes}. Round a division with //.")
    dim3 = (*map(operator.index, sizes), 1, 1)[:3]
    if what == "block" and not (min(dim3) >= 1 and math.prod(dim3) <= 1024 and dim3[2] <= 64):
        raise ValueError(f"A block holds 1 to 1024 threads, at most 64 along z, not {dim3}.")
    if what == "grid" and not (min(dim3) >= 0 and dim3[0] < 2**31 and max(dim3[1:]) < 2**16):
        raise ValueError(f"A grid has up to 2³¹ − 1 blocks along x, and 65,535 along y and z, not {dim3}.")
    return dim3
