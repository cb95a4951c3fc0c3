"""Compile a kernel to a cubin, with no need of a GPU: by NVRTC, which is quick, or by nvcc where NVRTC cannot."""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from perfkit.kernel.compiled import Compiled
from perfkit.kernel.cuda import cupy_cuda
from perfkit.kernel.errors import CompileError
from perfkit.kernel.source import INCLUDE_FOLDER, PRELUDE_FOLDER, PROBE_FILE
from perfkit.plumbing.files import cache_folder, write_atomically

# NVRTC has no host headers. The prelude and NVRTC itself supply what a kernel uses of these.
_HOST_HEADERS = [b"cstdint", b"stdint.h", b"cmath", b"math.h", b"cstdio", b"stdio.h", b"cfloat", b"float.h"]
_HOST_HEADERS += [b"cassert", b"assert.h", b"cstdlib", b"stdlib.h", b"climits", b"limits.h", b"cstddef"]
_HOST_HEADERS += [b"stddef.h", b"cuda_runtime.h", b"device_launch_parameters.h"]
_ONLY_FOR_NVCC = re.compile(r"-O\d|-Xcompiler|--compiler-options|-ccbin|--?expt-|--?extended-lambda")
_NEEDS_NVCC = re.compile(
    r"open source file|unrecognized option|<<<|\bmain\s*\(|\bstd::|not supported .* NVRTC"
)
_TORCH_HEADER = re.compile(r"(?:torch|ATen|c10|pybind11)/\S+: No such file|Python\.h: No such file")
_SYMBOLS = re.compile(r"^.*\bpk_symbols\b[^=\n]*=(.*);$", re.MULTILINE)
_ERROR = re.compile(r"^(.+?):(\d+):(?:\d+:)? (?:\w+ )?error\b.*", re.MULTILINE)


class _RefusedError(Exception):
    """Holds a compiler's log."""


@functools.lru_cache(maxsize=1024)
def compile_cubin(
    unit: str,
    instance: str,
    folder: Path,
    arch: int,
    options: tuple[str, ...] = (),
    constants: tuple[str, ...] = (),
) -> Compiled:
    """Compile `instance` for compute capability `arch`, or take it from the cache folder."""
    versions = torch.__version__, cupy_cuda().nvrtc.getVersion(), _nvcc_path(), _own_files()
    key = hashlib.sha256(repr((unit, instance, folder, arch, options, versions)).encode()).hexdigest()
    cached = cache_folder() / "cubins" / key[:32]
    with contextlib.suppress(OSError):
        return pickle.loads(cached.read_bytes())
    # The suffix allows the instructions that only this architecture has, such as wgmma.
    target = f"sm_{arch}a" if arch >= 90 else f"sm_{arch}"
    flags = [*(f"-I{path}" for path in (folder, INCLUDE_FOLDER, PRELUDE_FOLDER)), *options]
    flags += ["-lineinfo", "-w", "-Xptxas=-v", f"-arch={target}"]
    try:
        output, nvrtc_log = _by_nvrtc(unit, [instance, *constants], flags), ""
    except _RefusedError as refusal:
        output, nvrtc_log = None, str(refusal)
    compiled = Compiled(instance, target, *(output or _by_nvcc_or_raise(unit, instance, flags, nvrtc_log)))
    with contextlib.suppress(OSError):  # it is only a cache
        write_atomically(cached, pickle.dumps(compiled))
    return compiled


_Output = tuple[str, bytes, str, str, tuple[str, ...]]  # the fields of `Compiled` from `compiler` on


def _by_nvrtc(unit: str, names: Sequence[str], flags: Sequence[str]) -> _Output:
    from cuda import pathfinder

    nvrtc = cupy_cuda().nvrtc
    cccl = (
        Path(str(cupy_cuda().__file__)).parents[1] / "_core/include/cupy/_cccl"
    )  # CUB, Thrust and cuda::std
    folders = [cccl / part for part in ("libcudacxx", "cub", "thrust")]
    folders += filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "nvcc")))
    flags = [*(flag for flag in flags if not _ONLY_FOR_NVCC.match(flag)), *(f"-I{path}" for path in folders)]
    flags = [*_with_standard(flags, "c++17"), "-default-device"]
    if nvrtc.getVersion() >= (12, 9):
        flags.append("--no-cache")  # an answer from NVRTC's cache lacks ptxas's report
    expressions = [names[0], *(f"&{name}" for name in names[1:])]
    # The real cub.cuh also has the device-wide algorithms, which are host code.
    parts = (path for level in ("warp", "block") for path in sorted(cccl.glob(f"cub/cub/{level}/*.cuh")))
    headers = dict.fromkeys(_HOST_HEADERS, b"\n")
    headers[b"cub/cub.cuh"] = b"".join(b"#include <%s>\n" % bytes(part) for part in parts)
    program = nvrtc.createProgram(unit, "perfkit", list(headers.values()), list(headers))
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        nvrtc.compileProgram(program, flags)
        symbols = tuple(nvrtc.getLoweredName(program, expression) for expression in expressions)
        cubin = (
            nvrtc.getCUBIN(program) + b"\0"
        )  # CuPy drops the last byte, taking it for a string's terminator
        compiler = "NVRTC {}.{}".format(*nvrtc.getVersion())
        return compiler, cubin, nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program), symbols
    except nvrtc.NVRTCError:
        raise _RefusedError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def _by_nvcc_or_raise(unit: str, instance: str, flags: Sequence[str], nvrtc_log: str) -> _Output:
    if not _nvcc_path():
        advice = f"NVRTC takes only device code. If that is the cause, {_how_to_get_nvcc()}"
        raise _compile_error(instance, nvrtc_log, advice if _NEEDS_NVCC.search(nvrtc_log + unit) else "")
    if not shutil.which("gcc") and not any(flag.startswith("-ccbin") for flag in flags):
        raise _compile_error(
            instance, nvrtc_log, "nvcc could not try it, since it needs g++: apt install g++"
        )
    try:
        try:
            return _by_nvcc(unit, _with_standard(flags, "c++17"))
        except _RefusedError as error:
            if not _TORCH_HEADER.search(str(error)):
                raise
            return _by_nvcc(unit, [*_with_standard(flags, "c++20"), *_extension_flags()])
    except _RefusedError as error:
        raise _compile_error(instance, str(error)) from None


def _by_nvcc(unit: str, flags: Sequence[str]) -> _Output:
    with tempfile.TemporaryDirectory() as scratch:
        source, ptx_file, cubin = (Path(scratch, f"unit.{suffix}") for suffix in ("cu", "ptx", "cubin"))
        source.write_text(unit, encoding="utf-8")
        _run_nvcc(*flags, "--expt-relaxed-constexpr", "--extended-lambda", "-ptx", source, "-o", ptx_file)
        # The array pk_symbols is there only for the mangled names in its initializer.
        before, initializer, after = _SYMBOLS.split(ptx_file.read_text(encoding="utf-8"), maxsplit=1)
        symbols = tuple(re.findall(r"[\w$]+", initializer.replace("generic(", "")))
        ptx_file.write_text(before + after, encoding="utf-8")
        log = _run_nvcc(*flags, f"-Xptxas=--entry={symbols[0]}", "-cubin", ptx_file, "-o", cubin)
        release = re.findall(r"release ([\d.]+)", before)[0]
        return f"nvcc {release}", cubin.read_bytes(), before + after, log, symbols


def _run_nvcc(*arguments: str | Path) -> str:
    command = [str(_nvcc_path()), *arguments]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        raise _RefusedError(done.stdout)
    return done.stdout


@functools.cache
def _nvcc_path() -> str | None:
    """Return the nvcc of NVIDIA's wheel, or else the system's."""
    from cuda import pathfinder

    return pathfinder.find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")


def _how_to_get_nvcc() -> str:
    version = str(torch.version.cuda)
    if version.startswith("12."):  # whose wheel has no nvcc in it
        return (
            f"install the CUDA toolkit, as with: conda install -c conda-forge cuda-nvcc={version} cuda-cccl"
        )
    return f'install nvcc with: pip install "cuda-toolkit[nvcc,cccl]=={version}.*"'


def _extension_flags() -> list[str]:
    """Return what the source of a torch extension needs to find its headers."""
    from cuda import pathfinder

    headers = Path(torch.__file__).with_name("include")
    folders = [headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
    libraries = map(pathfinder.find_nvidia_header_directory, ("cublas", "cusparse", "cusolver"))
    flags = [f"-I{folder}" for folder in dict.fromkeys([*folders, *filter(None, libraries)])]
    return [*flags, "-DTORCH_EXTENSION_NAME=extension"]


def _with_standard(flags: Sequence[str], default: str) -> list[str]:
    return [*flags] if any(flag.startswith("-std=") for flag in flags) else [*flags, f"-std={default}"]


def _compile_error(instance: str, log: str, advice: str = "") -> CompileError:
    """Return an error that opens with the first mistake, at the place in the user's code that led to it."""
    log = re.sub(r"^(.+?)\((\d+)\): ", r"\1:\2: ", log, flags=re.MULTILINE).strip(" \n\0")
    if first := _ERROR.search(log):
        context = log[: first.start()] + _ERROR.split(log[first.end() :], maxsplit=1)[0]
        places = [
            first.groups(),
            *((file, line) for line, file in re.findall(r"at line (\d+) of (.+)", context)),
        ]
        places += re.findall(r"from (.+):(\d+)[,:]$", context, re.MULTILINE)
        file, line = next((place for place in places if _is_users(place[0])), first.groups())
        lead = (
            ""
            if (file, line) == first.groups()
            else f"{file}:{line}: error: this line leads to the error below.\n"
        )
        log = lead + log[first.start() :]
    lines = log.splitlines()
    shown = [*lines[:30], *([f"({len(lines) - 30} more lines)"] if len(lines) > 30 else [])]
    return CompileError("\n".join([*shown, f"{instance} does not compile. {advice}".strip()]))


def _is_users(file: str) -> bool:
    installed = (
        sysconfig.get_path("purelib"),
        os.path.dirname(__file__),
        "/usr/",
        str(Path(_nvcc_path() or "/usr/bin/nvcc").parents[1]) + "/",
    )
    return file != PROBE_FILE and not file.startswith(installed)


@functools.cache
def _own_files() -> list[str]:
    """Return the text of what decides a cubin besides the unit, so that a new perfkit compiles again."""
    paths = [*INCLUDE_FOLDER.iterdir(), *PRELUDE_FOLDER.iterdir(), *Path(__file__).parent.glob("compile*.py")]
    return [path.read_text(encoding="utf-8") for path in sorted(paths)]
