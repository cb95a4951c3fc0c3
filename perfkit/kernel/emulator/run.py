"""Run one emulated launch. The tensors go to a child process and back, so a fault there is an exception here."""

import ctypes
import os
import re
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from perfkit.kernel.emulator.activity import Activity
from perfkit.kernel.emulator.build import program
from perfkit.kernel.emulator.settings import Settings, Watched
from perfkit.kernel.errors import KernelError

# Wide red zones around each allocation catch an access that is a whole block past the end.
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=2048:allow_addr2line=1"
    ":malloc_context_size=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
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


def emulated_launches() -> int:
    """Return how many launches this process has emulated. The timer refuses a call that adds to the count."""
    return _launches


def run(
    unit: str, instance: str, folder: Path, launch: Launch, settings: Settings, options: Sequence[str] = ()
) -> None:
    global _launches
    _launches += 1
    request, written = _serialize(launch, settings.reverse)
    executable = program(unit, instance, folder, settings, options)
    with tempfile.TemporaryDirectory() as scratch:
        before, after, report = (Path(scratch, name) for name in ("before", "after", "report"))
        before.write_bytes(request)
        try:
            result = subprocess.run(
                [executable, before, after],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=settings.timeout_s,
                env=os.environ
                | _SANITIZER_OPTIONS
                | {"PERFKIT_SHARED_BYTES": str(launch.shared_bytes), "PERFKIT_REPORT": str(report)},
            )
        except subprocess.TimeoutExpired:
            raise KernelError(
                f"{instance} did not finish within {settings.timeout_s:g} s in the emulator. "
                "Look for an endless loop, use smaller tensors, or raise timeout_s."
            ) from None
        print(result.stdout, end="")
        if isinstance(settings, Watched) and report.exists():
            settings.seen.append(Activity.model_validate_json(report.read_bytes()))
        if result.returncode or not after.exists():
            raise KernelError(
                f"{instance} failed in the emulator: {_explain(result.stderr, result.returncode)}"
            )
        with after.open("rb") as file:
            for storage in written:
                ctypes.memmove(storage.data_ptr(), file.read(storage.nbytes()), storage.nbytes())


def _serialize(launch: Launch, reverse: bool) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the file that threads.cpp reads, and the storages that it sends back."""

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

    parts = [numbers(*launch.grid, *launch.block, reverse, len(storages))]
    for address, storage in storages.items():
        parts.append(numbers(storage.nbytes(), address in written, address % 16))
        parts.append(ctypes.string_at(address, storage.nbytes()))
    return b"".join(parts + arguments), [storages[address] for address in storages if address in written]


def _explain(log: str, status: int) -> str:
    """Return the fault, its line and its thread, from a sanitizer's long report."""
    phrases = re.findall(r"^perfkit: (.*)", log, re.MULTILINE)
    frames = re.findall(r"^\s*#\d+ .* (\S+\.cuh?:\d+)", log, re.MULTILINE)
    if access := re.search(r"^(READ|WRITE) of size (\d+)", log, re.MULTILINE):
        phrases.insert(0, f"a {access[1].lower()} of {access[2]} bytes is out of range")
    elif undefined := re.search(r"^(.*): runtime error: (.*)", log, re.MULTILINE):
        phrases.insert(0, undefined[2] if frames else f"{undefined[2]} at {undefined[1]}")
    elif "AddressSanitizer: SEGV" in log or status == -signal.SIGSEGV:
        phrases.insert(0, "an access is far out of range")
    if frames and phrases:
        phrases[0] += f" at {frames[0]}"
    return ", ".join(phrases) or log.strip()[-2000:] or f"it ended with status {status}"
