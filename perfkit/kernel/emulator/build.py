"""Build a kernel into a program for the CPU, and keep it in the cache folder."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from perfkit.kernel.emulator.settings import Settings, Watched
from perfkit.kernel.errors import EmulatorCompileError, NoCompilerError
from perfkit.kernel.source import INCLUDE_FOLDER, PRELUDE_FOLDER
from perfkit.plumbing.files import cache_folder

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-g1", "-w", "-fno-strict-aliasing"]
_SANITIZED = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# These only instrument the code. watch.cpp implements the calls that they insert, in place of the sanitizer's library.
_WATCHED = ["-O0", "-fsanitize=thread,undefined", "-fno-sanitize-recover=all", "-fsanitize-coverage=trace-pc"]
# Fill uninitialized variables with a pattern, so that they are not 0 by luck.
_WATCHED += ["-fno-threadsafe-statics", "-ftrivial-auto-var-init=pattern"]
_CUDA_INCLUDE = re.compile(r'#\s*include\s*[<"](cuda(_runtime|_fp16|_bf16)?|device_launch_parameters)\.h[>"]')
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\w+\)\s+)?([\w:<> ]+?)\s+(\w+)\s*\[\s*\]")
_STATIC_SHARED = re.compile(r"\b(?:static\s+)?__shared__\b(?:\s+static\b)?([^;={}\n]*);")


def program(unit: str, instance: str, folder: Path, settings: Settings, options: Sequence[str] = ()) -> Path:
    """Return the executable that runs one launch of `instance`, and build it if it is not in the cache."""
    text = _DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)emulator::dynamic_shared()", _CUDA_INCLUDE.sub("", unit))
    text = _STATIC_SHARED.sub(_register_shared, text)
    text += '\n#line 1 "emulator"\n'
    text += f"void emulator::run_kernel(void** args) {{ emulator::call({instance}, args); }}\n"
    threads, includes = (
        _own_object("threads.cpp"),
        ["-iquote", str(folder), f"-I{INCLUDE_FOLDER}", f"-I{PRELUDE_FOLDER}"],
    )
    if not isinstance(settings, Watched):
        return _build(text, instance, [*(_SANITIZED if settings.sanitize else ["-O1"]), *includes, threads])
    kernel = _build(text, instance, [*_WATCHED, *includes, "-c"])
    # The address sanitizer's library is there to turn addresses of code into lines.
    return _build("", instance, [*_SANITIZED, str(kernel), threads, _own_object("watch.cpp")])


def _register_shared(declaration: re.Match[str]) -> str:
    """Return a `__shared__` declaration, followed on its line by calls that tell the emulator of its variables."""
    bare = re.sub(r"<.*>|\(.*\)", "", re.sub(r"\[.*?\]", "", declaration[1]))
    names = re.findall(r"(\w+)\s*(?:,|$)", bare)
    calls = (f' static bool pk_known_{name} = emulator::declare_shared("{name}", {name});' for name in names)
    return f"__shared__{declaration[1]};{''.join(calls)}"


def _own_object(name: str) -> str:
    return str(_build((_HERE / name).read_text(), "the emulator", ["-O1", "-c", f"-I{_HERE}"]))


def _build(text: str, what: str, flags: list[str]) -> Path:
    key = hashlib.sha256(repr((text, flags, _own_headers())).encode()).hexdigest()[:32]
    built = cache_folder() / "emulator" / key
    if built.exists():
        return built
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise NoCompilerError(
            "The emulator needs a C++ compiler (g++ 12, clang 16 or later). Install one, as with "
            "`apt install g++` or `xcode-select --install`, or name yours in the variable CXX."
        )
    built.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        output = Path(scratch, key)
        command = [compiler, *_FLAGS, *flags, "-x", "c++", "-", "-o", str(output)]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise EmulatorCompileError(
                f"{what} does not compile in the emulator:\n{result.stderr.strip()[:4000]}"
            )
        output.replace(built)
    return built


@functools.cache
def _own_headers() -> list[str]:
    return [
        path.read_text()
        for path in sorted([*_HERE.glob("*.h"), *INCLUDE_FOLDER.iterdir(), *PRELUDE_FOLDER.iterdir()])
    ]
