"""Run one emulated launch. The tensors go to a child process and back, so a fault there is an exception here."""

import ctypes
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from perfkit.kernel.emulator.activity import Activity
from perfkit.kernel.emulator.build import program
from perfkit.kernel.emulator.counts import CountedLaunch, read_lines
from perfkit.kernel.emulator.messages import FRAME_FORMAT, launch_error
from perfkit.kernel.emulator.settings import Counted, Settings, Watched
from perfkit.kernel.errors import KernelError

# Wide red zones around each allocation catch an access that is a whole block past the end.
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=2048:allow_addr2line=1"
    f":malloc_context_size=0:stack_trace_format='{FRAME_FORMAT}'",
    "UBSAN_OPTIONS": f"print_stacktrace=1:stack_trace_format='{FRAME_FORMAT}'",
}
# It has the watcher count, and names the folder whose headers are not the user's.
_COUNTING = {"PERFKIT_COUNTING": f"{Path(__file__).parents[1]}/"}
_launches = 0


@dataclass(frozen=True)
class Launch:
    args: Sequence[Any]
    codes: Sequence[str]  # the `struct` code of each argument
    writable: Sequence[bool]
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int
    constants: Sequence[torch.Tensor] = ()  # for pk_symbols[1] and on
    name: str = ""


def emulated_launches() -> int:
    """Return how many launches this process has emulated. The timer refuses a call that adds to the count."""
    return _launches


def run(
    unit: str, instance: str, folder: Path, launch: Launch, settings: Settings, options: Sequence[str] = ()
) -> None:
    global _launches
    _launches += 1
    executable = program(unit, instance, folder, settings, options)
    with tempfile.TemporaryDirectory() as scratch:
        before, after, report = (Path(scratch, name) for name in ("before", "after", "report"))
        with before.open("wb") as request:
            written = _write_launch(request, launch, settings.reverse)
        try:
            result = subprocess.run(
                [executable, before, after],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=settings.timeout_s,
                env=os.environ
                | _SANITIZER_OPTIONS
                | (_COUNTING if isinstance(settings, Counted) else {})
                | {"PERFKIT_SHARED_BYTES": str(launch.shared_bytes), "PERFKIT_REPORT": str(report)},
            )
        except subprocess.TimeoutExpired:
            raise KernelError(
                f"{instance} did not finish within {settings.timeout_s:g} s in the emulator. "
                "Look for an endless loop, use smaller tensors, or raise timeout_s."
            ) from None
        print(result.stdout, end="")
        if isinstance(settings, Watched) and report.exists():
            activity = Activity.model_validate_json(report.read_bytes())
            settings.seen.append(activity.model_copy(update={"kernel": launch.name}))
        if result.returncode or not after.exists():
            raise launch_error(instance, result.stderr, result.returncode)
        if isinstance(settings, Counted):
            lines = read_lines(report.read_text(encoding="utf-8", errors="replace"), unit)
            grid, block = tuple(launch.grid), tuple(launch.block)
            settings.launches.append(
                CountedLaunch(name=launch.name, instance=instance, grid=grid, block=block, lines=lines)
            )
        with after.open("rb") as file:
            for storage in written:
                file.readinto(_memory(storage.data_ptr(), storage.nbytes()))


def _write_launch(file: BinaryIO, launch: Launch, reverse: bool) -> list[torch.UntypedStorage]:
    """Write the file that threads.cpp reads, and return the storages that it sends back."""

    def numbers(*values: int) -> bytes:
        return struct.pack(f"{len(values)}q", *values)

    # Send whole storages, so that tensors which overlap here also overlap in the child process.
    storages: dict[int, torch.UntypedStorage] = {}
    written: set[int] = set()
    arguments = [numbers(len(launch.args))]
    for arg, code, writable in zip(launch.args, launch.codes, launch.writable, strict=True):
        if isinstance(arg, torch.Tensor):
            address = arg.untyped_storage().data_ptr()
            storages[address] = arg.untyped_storage()
            if writable:
                written.add(address)
            arguments.append(numbers(list(storages).index(address), int(arg.storage_offset()) * arg.itemsize))
        else:
            value = struct.pack(code, 0 if arg is None else arg)
            arguments.append(numbers(-1, len(value)) + value)

    file.write(numbers(*launch.grid, *launch.block, reverse, len(storages)))
    for address, storage in storages.items():
        file.write(numbers(storage.nbytes(), address in written, address % 16))
        file.write(_memory(address, storage.nbytes()))
    file.writelines([*arguments, numbers(len(launch.constants))])
    for tensor in launch.constants:
        file.write(numbers(tensor.nbytes))
        file.write(_memory(tensor.data_ptr(), tensor.nbytes))
    return [storages[address] for address in storages if address in written]


def _memory(address: int, size: int) -> memoryview:
    """Return a view of memory. `ctypes.string_at` would copy it, and takes its size in 32 bits."""
    return memoryview((ctypes.c_char * size).from_address(address))
