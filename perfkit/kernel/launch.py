"""`Kernel`: CUDA C that is called with torch tensors."""

import contextlib
import functools
import itertools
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

from perfkit.device import default_device
from perfkit.kernel import compilers, cuda, emulator, signature, source
from perfkit.kernel.arguments import Arguments
from perfkit.kernel.compiled import Compiled, Resources
from perfkit.kernel.errors import NoGPUError
from perfkit.kernel.options import for_compiler, normalized
from perfkit.kernel.tma import TensorMap

_PACKAGE = Path(__file__).resolve().parents[1]
# Asking the disk at each launch would cost too much for perfkit's own kernels, which run inside models, and for
# those with a library of headers.
_RECHECK_S, _MANY_FILES = 0.2, 16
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


class _Built(NamedTuple):
    """A kernel that is ready for calls with one set of types and defines."""

    unit: str
    instance: str  # as C++ names it, such as `scale<float>`
    constants: tuple[str, ...]
    device: torch.device
    arguments: Arguments
    function: cuda.Function | None  # None in the emulator


class Kernel:
    """The `__global__` function `name`, from CUDA C in a string or a file. Host code in it is left alone.

    Template types are deduced from the tensors, so one source serves every dtype. It is compiled at the
    first call with each set of types, and again when its file or one of its headers is edited.
    `options` are for the compiler, as in `["--use_fast_math", "-Iinclude"]`.
    """

    _last: _Built | None
    _recheck_s: float

    def __init__(
        self, source_or_path: str | os.PathLike[str], name: str, options: str | Iterable[str] = ()
    ) -> None:
        self.name, self.options = name, normalized(options)
        self._flags = for_compiler(self.options)
        self._origin: str | Path
        if isinstance(source_or_path, str) and re.search(r"[{\n]|__global__", source_or_path):
            self._origin = source_or_path
        else:
            self._origin = Path(source_or_path).expanduser().resolve()
        self._recheck_at = 0.0
        self._read()

    def __repr__(self) -> str:
        return f"Kernel {self.name}({', '.join(self._signature.parameters)})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the loaded code and the clock's reading, which mean nothing in another process."""
        return vars(self) | {"_built": {}, "_last": None, "_recheck_at": 0.0}

    def text(self) -> str:
        """Return the CUDA C that a launch would compile now, followed by its headers."""
        if self._source.edited():
            self._read()
        return "\n".join([self._source.text, *self._source.headers])

    def compile(self, defines: Mapping[str, Any] | None = None, arch: int | None = None) -> Compiled:
        """Return the compiled kernel, with its `.ptx`, `.sass`, `.registers` and `.spill_bytes`. This needs no GPU.

        Args:
            defines: macros and template parameters, as in `{"T": torch.float16}`. By default, the last launch's.
            arch: the compute capability, as in 90 for 9.0. By default, that of the GPU or the emulator.
        """
        if self._source.edited():
            self._read()
        if defines is None and (last := self._last):
            return self._compile(last.unit, last.instance, last.constants, arch or target(last.device).arch)
        instance, macros = self._signature.instantiate((), defines or {})
        unit = self._source.unit(instance, macros)
        return self._compile(unit, instance, (), arch or target(default_device()).arch)

    def __call__(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        defines: Mapping[str, Any] | None = None,
        constants: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Launch on the tensors' device, on torch's current stream. An empty grid launches nothing.

        A pointer takes a tensor or None, a number takes a Python number, and a struct takes its bytes.
        `defines` gives macros and the template parameters that no tensor determines.
        `constants` gives a tensor for each `__constant__` variable, which is copied to it before the launch.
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
            elif isinstance(arg, bytes):
                arg_types.append((len(arg), arg.tensor.device if isinstance(arg, TensorMap) else None))
            else:
                arg_types.append((type(arg),))
        defines, constants = defines or {}, constants or {}
        # The defines' types count too, since 1 equals 1.0 here and not in C.
        key = (*arg_types, *defines.items(), *map(type, defines.values()), *constants)
        if not (built := self._built.get(key)):
            built = self._built[key] = self._build(args, defines, tuple(constants))
        self._last, arguments = built, built.arguments

        if 0 in grid:
            return
        values = arguments.converted(args) if arguments.to_convert else args
        data = arguments.checked_constants(constants) if constants else ()
        try:
            if built.function is None:
                writable = [parameter.writable for parameter in arguments.parameters]
                on_cpu = [tensor.cpu() for tensor in data]
                launch = emulator.Launch(
                    values, arguments.codes, writable, grid, block, shared_bytes, on_cpu, self.name
                )
                self._emulate(built, launch)
            else:
                raw = [x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in values]
                built.function(raw, grid, block, shared_bytes, data)
        except (struct.error, OverflowError):
            raise arguments.out_of_range(values) from None
        if _launch_logs:
            # On a GPU, this is the cubin that was launched, out of the cache.
            used = self._compile(
                built.unit, built.instance, built.constants, target(built.device).arch
            ).resources
            for log in list(_launch_logs.values()):
                log.append(NotedLaunch(self.name, built.instance, grid, block, shared_bytes, used))

    def _read(self) -> None:
        found = source.read(self._origin, self.name, self.options)
        self._signature = signature.find([found.text, *found.headers], self.name, found.filename)
        self._source = found
        self._built: dict[tuple[Any, ...], _Built] = {}
        self._last = None
        own = isinstance(self._origin, Path) and self._origin.is_relative_to(_PACKAGE)
        self._recheck_s = _RECHECK_S if own or len(found.stamps) > _MANY_FILES else 0.0

    def _compile(self, unit: str, instance: str, constants: tuple[str, ...], arch: int) -> Compiled:
        return compilers.compile_cubin(unit, instance, self._source.folder, arch, self._flags, constants)

    def _build(self, args: Sequence[Any], defines: Mapping[str, Any], constants: tuple[str, ...]) -> _Built:
        """Compile for the tensors' GPU or for the emulator, and check the arguments against the result."""
        declarations = self._signature.parameters
        instance, macros = self._signature.instantiate(args, defines)
        unit, device = self._source.unit(instance, macros, constants), self._device_of(args)
        if device.type == "cpu":
            settings = self._emulator_settings(unit, instance, constants)
            program = emulator.program(unit, instance, self._source.folder, settings, self._flags)
            arguments = Arguments(self.name, declarations, program.read_bytes(), args, constants)
            return _Built(unit, instance, constants, device, arguments, None)
        compiled = self._compile(unit, instance, constants, target(device).arch)
        arguments = Arguments(self.name, declarations, compiled.cubin, args, constants)
        function = cuda.Function(compiled, arguments.codes, device.index)
        return _Built(unit, instance, constants, device, arguments, function)

    def _device_of(self, args: Sequence[Any]) -> torch.device:
        names = itertools.chain(
            self._signature.parameters,
            (f"argument {n + 1}" for n in range(len(self._signature.parameters), len(args))),
        )
        device_by_parameter = {}
        for name, arg in zip(names, args, strict=False):
            if isinstance(tensor := arg.tensor if isinstance(arg, TensorMap) else arg, torch.Tensor):
                if tensor.is_neg() or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                    raise TypeError(
                        f"{self.name}: the memory of `{name}` does not hold its values. "
                        "It is a fake or wrapped tensor, or is lazily negated and needs .resolve_neg()."
                    )
                device_by_parameter[name] = tensor.device
        devices = set(device_by_parameter.values())
        if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
            listed = ", ".join(f"`{name}` is on {device}" for name, device in device_by_parameter.items())
            raise ValueError(f"{self.name} needs all of its tensors on one GPU, but {listed}.")
        if not devices:
            raise ValueError(f"{self.name} runs on the device of its tensors, so it needs at least one.")
        return devices.pop()

    def _emulator_settings(self, unit: str, instance: str, constants: tuple[str, ...]) -> emulator.Settings:
        """Return the emulator's settings, after compiling for a GPU too if they ask for that."""
        if (settings := emulator.current()) is None:
            raise NoGPUError(
                f"{self.name} was given CPU tensors. Move them to a GPU with .cuda(), "
                "or run it on the CPU inside `with pk.emulate():`."
            )
        if settings.nvrtc:
            self._compile(unit, instance, constants, settings.arch)
        return settings

    def _emulate(self, built: _Built, launch: emulator.Launch) -> None:
        settings = self._emulator_settings(built.unit, built.instance, built.constants)
        emulator.run(built.unit, built.instance, self._source.folder, launch, settings, self._flags)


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
