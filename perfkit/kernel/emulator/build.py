"""Build a kernel into a program for the CPU, and keep it in the cache folder."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from perfkit.device import cache_folder
from perfkit.kernel.errors import CompileError, KernelError
from perfkit.kernel.source import INCLUDE_FOLDER

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-g1", "-w", "-fno-strict-aliasing"]
_SANITIZED = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_CUDA_INCLUDE = re.compile(r'#\s*include\s*[<"](cuda(_runtime|_fp16|_bf16)?|device_launch_parameters)\.h[>"]')
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\w+\)\s+)?([\w:<> ]+?)\s+(\w+)\s*\[\s*\]")


def program(unit: str, instance: str, folder: Path, sanitize: bool) -> Path:
    """The executable that runs one launch of `instance`."""
    text = _DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)emulator::dynamic_shared()", _CUDA_INCLUDE.sub("", unit))
    text += f"\nvoid emulator::run_kernel(void** args) {{ emulator::call({instance}, args); }}\n"
    threads = _build((_HERE / "threads.cpp").read_text(), "the emulator", ["-O2", "-c", f"-I{_HERE}"])
    flags = [*(_SANITIZED if sanitize else ["-O1"]), "-iquote", str(folder), f"-I{INCLUDE_FOLDER}"]
    return _build(text, instance, [*flags, str(threads)])


def _build(text: str, what: str, flags: list[str]) -> Path:
    key = hashlib.sha256(repr((text, flags, _own_headers())).encode()).hexdigest()[:32]
    built = cache_folder() / "emulator" / key
    if built.exists():
        return built
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise KernelError(
            "The emulator needs a C++ compiler (g++ 12, clang 15 or later). Install one, as with "
            "`apt install g++` or `xcode-select --install`, or name yours in the variable CXX."
        )
    built.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        output = Path(scratch, key)
        command = [compiler, *_FLAGS, *flags, "-x", "c++", "-", "-o", str(output)]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise CompileError(f"{what} does not compile in the emulator:\n{result.stderr.strip()[:4000]}")
        output.replace(built)
    return built


@functools.cache
def _own_headers() -> list[str]:
    return [
        path.read_text()
        for path in (_HERE / "cuda.h", _HERE / "threads.h", *sorted(INCLUDE_FOLDER.iterdir()))
    ]
