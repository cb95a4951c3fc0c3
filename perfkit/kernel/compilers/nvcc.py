"""Compile a whole file with nvcc, and keep only its device code."""

import functools
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from perfkit.kernel.compiled import Compiled
from perfkit.kernel.compilers.log import RefusedError
from perfkit.kernel.options import with_standard

_TORCH_MISSING = re.compile(r"(?:(?:torch|ATen|c10|pybind11)/\S+|Python\.h): No such file|\btorch::Tensor\b")
_SYMBOLS = re.compile(r"^.*\bpk_symbols\b[^=\n]*=(.*);$", re.MULTILINE)


@functools.cache
def path() -> str | None:
    """Return the nvcc of NVIDIA's wheel, or else the system's."""
    from cuda import pathfinder

    return pathfinder.find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")


def how_to_install() -> str:
    """Return the command that installs what is missing, or "" if nvcc can run."""
    cuda = str(torch.version.cuda)
    if not path() and cuda.startswith("12."):  # whose wheel has no nvcc in it
        return f"Install the CUDA toolkit, as with: conda install -c conda-forge cuda-nvcc={cuda}"
    if not path():
        return f'Install it with: pip install "cuda-toolkit[nvcc,cccl,profiler]=={cuda}.*"'
    if not (shutil.which("gcc") or shutil.which("x86_64-conda-linux-gnu-c++")):
        return "It needs a host compiler. Install one, as with: apt install g++"
    return ""


def build(unit: str, instance: str, target: str, flags: Sequence[str]) -> Compiled:
    try:
        return _build(unit, instance, target, with_standard(flags, "c++17"))
    except RefusedError as refusal:
        if not _TORCH_MISSING.search(str(refusal)):
            raise
    return _build(unit, instance, target, [*with_standard(flags, "c++20"), *_extension_flags()])


def _build(unit: str, instance: str, target: str, flags: Sequence[str]) -> Compiled:
    flags = [*flags, f"-arch={target}", "--expt-relaxed-constexpr", "--extended-lambda"]
    with tempfile.TemporaryDirectory() as scratch:
        source, ptx_file, cubin = (Path(scratch, f"unit.{suffix}") for suffix in ("cu", "ptx", "cubin"))
        source.write_text(unit, encoding="utf-8")
        _run(*flags, "-ptx", source, "-o", ptx_file)
        # The array pk_symbols is there only for the mangled names in its initializer.
        before, initializer, after = _SYMBOLS.split(ptx_file.read_text(encoding="utf-8"), maxsplit=1)
        symbols = tuple(re.findall(r"[\w$]+", initializer.replace("generic(", "")))
        ptx_file.write_text(ptx := before + after, encoding="utf-8")
        log = _run(*flags, f"-Xptxas=--entry={symbols[0]}", "-cubin", ptx_file, "-o", cubin)
        release = re.findall(r"release ([\d.]+)", ptx)[0]
        return Compiled(instance, target, f"nvcc {release}", cubin.read_bytes(), ptx, log, symbols)


def _run(*arguments: str | Path) -> str:
    done = subprocess.run([str(path()), *arguments], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise RefusedError(done.stderr + done.stdout)
    return done.stderr + done.stdout


def _extension_flags() -> list[str]:
    """Return what the source of a torch extension needs to find its headers."""
    from cuda import pathfinder

    headers = Path(torch.__file__).with_name("include")
    folders = [headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
    libraries = map(pathfinder.find_nvidia_header_directory, ("cublas", "cusparse", "cusolver"))
    flags = [f"-I{folder}" for folder in dict.fromkeys([*folders, *filter(None, libraries)])]
    # A source that was written for `load_inline` takes that header for granted.
    return [*flags, "--pre-include=torch/types.h", "-DTORCH_EXTENSION_NAME=extension"]
