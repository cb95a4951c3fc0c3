"""`Kernel`: CUDA C that is called with torch tensors."""

import functools
import itertools
import os
import re
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perfkit.device import default_device
from perfkit.kernel import compilers, cuda, emulator, signature, source
from perfkit.kernel.arguments import Arguments, raw
from perfkit.kernel.compiled import Compiled
from perfkit.kernel.configuration import Configuration, configure
from perfkit.kernel.errors import NoGPUError
from perfkit.kernel.noted import NotedLaunch, launch_logs
from perfkit.kernel.options import for_compiler, normalized
from perfkit.kernel.tma import TensorMap

_PACKAGE = Path(__file__).resolve().parents[1]
# Asking the disk at each launch would cost too much for perfkit's own kernels, which run inside models, and for
# those with a library of headers.
_RECHECK_S, _MANY_FILES = 0.2, 16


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


@dataclass(frozen=True, slots=True)
class Built:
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

    _last: Built | None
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
        return vars(self) | {"_built": {}, "_recent": {}, "_last": None, "_recheck_at": 0.0}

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
        if time.monotonic() >= self._recheck_at:
            self._recheck()
        configuration = configure(grid, block, shared_bytes)
        # Most calls on a GPU repeat an earlier one's types, and confirming that costs less than describing them.
        variant = (*defines.items(), *map(type, defines.values())) if defines else None
        built = None if constants else self._recent.get(variant)
        if built and configuration and (values := built.arguments.raw_if_alike(args)):
            self._last = built
            try:
                built.function.launch(configuration, values)  # type: ignore[union-attr]
            except (struct.error, OverflowError):
                raise built.arguments.out_of_range(args) from None
        else:
            built = self._last = self._built_for(args, defines or {}, tuple(constants or ()))
            if not configuration:
                return
            self._launch(built, configuration, args, constants)
            if built.function:
                self._recent[variant] = built
        if launch_logs:
            self._note(built, configuration)

    def _launch(
        self,
        built: Built,
        configuration: Configuration,
        args: Sequence[Any],
        constants: Mapping[str, torch.Tensor] | None,
    ) -> None:
        values = built.arguments.converted(args)
        data = built.arguments.checked_constants(constants) if constants else ()
        try:
            if built.function is None:
                self._emulate(built, configuration, values, data)
            elif data:
                built.function.launch_with_constants(configuration, map(raw, values), data)
            else:
                built.function.launch(configuration, map(raw, values))
        except (struct.error, OverflowError):
            raise built.arguments.out_of_range(values) from None

    def _recheck(self) -> None:
        if self._source.edited():
            self._read()
        self._recheck_at = time.monotonic() + self._recheck_s

    def _built_for(
        self, args: Sequence[Any], defines: Mapping[str, Any], constants: tuple[str, ...]
    ) -> Built:
        arg_types: list[tuple[object, ...]] = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                arg_types.append((type(arg), arg.dtype, arg.device, arg.is_neg()))
            elif isinstance(arg, bytes):
                arg_types.append((len(arg), arg.tensor.device if isinstance(arg, TensorMap) else None))
            else:
                arg_types.append((type(arg),))
        # The defines' types count too, since 1 equals 1.0 here and not in C.
        key = (*arg_types, *defines.items(), *map(type, defines.values()), *constants)
        if not (built := self._built.get(key)):
            built = self._built[key] = self._build(args, defines, constants)
        return built

    def _note(self, built: Built, configuration: Configuration) -> None:
        # On a GPU, this is the cubin that was launched, out of the cache.
        used = self._compile(built.unit, built.instance, built.constants, target(built.device).arch).resources
        grid, block, shared_bytes = configuration[:3], configuration[3:6], configuration[6]
        for log in list(launch_logs.values()):
            log.append(NotedLaunch(self.name, built.instance, grid, block, shared_bytes, used))

    def _read(self) -> None:
        found = source.read(self._origin, self.name, self.options)
        self._signature = signature.find([found.text, *found.headers], self.name, found.filename)
        self._source = found
        self._built: dict[tuple[Any, ...], Built] = {}
        # For each set of defines, what the last call on a GPU launched.
        self._recent: dict[tuple[Any, ...] | None, Built] = {}
        self._last = None
        own = all(Path(path).is_relative_to(_PACKAGE) for path, _ in found.stamps)
        self._recheck_s = _RECHECK_S if own or len(found.stamps) > _MANY_FILES else 0.0

    def _compile(self, unit: str, instance: str, constants: tuple[str, ...], arch: int) -> Compiled:
        return compilers.compile_cubin(unit, instance, self._source.folder, arch, self._flags, constants)

    def _build(self, args: Sequence[Any], defines: Mapping[str, Any], constants: tuple[str, ...]) -> Built:
        """Compile for the tensors' GPU or for the emulator, and check the arguments against the result."""
        declarations = self._signature.parameters
        instance, macros = self._signature.instantiate(args, defines)
        unit, device = self._source.unit(instance, macros, constants), self._device_of(args)
        if device.type == "cpu":
            settings = self._emulator_settings(unit, instance, constants)
            program = emulator.program(unit, instance, self._source.folder, settings, self._flags)
            arguments = Arguments(self.name, declarations, program.read_bytes(), args, constants)
            return Built(unit, instance, constants, device, arguments, None)
        compiled = self._compile(unit, instance, constants, target(device).arch)
        arguments = Arguments(self.name, declarations, compiled.cubin, args, constants)
        function = cuda.Function(compiled, arguments.codes, device.index)
        return Built(unit, instance, constants, device, arguments, function)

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

    def _emulate(
        self,
        built: Built,
        configuration: Configuration,
        values: Sequence[Any],
        constants: Sequence[torch.Tensor] = (),
    ) -> None:
        settings = self._emulator_settings(built.unit, built.instance, built.constants)
        writable = [parameter.writable for parameter in built.arguments.parameters]
        grid, block, shared_bytes = configuration[:3], configuration[3:6], configuration[6]
        on_cpu = [tensor.cpu() for tensor in constants]
        launch = emulator.Launch(
            values, built.arguments.codes, writable, grid, block, shared_bytes, on_cpu, self.name
        )
        emulator.run(built.unit, built.instance, self._source.folder, launch, settings, self._flags)
