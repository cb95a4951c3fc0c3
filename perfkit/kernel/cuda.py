"""Compile with CuPy's NVRTC, and launch through its driver bindings.

These sit under `cupy.RawKernel`, which is not used because it flushes subnormal floats to zero, misses
an edited header, and needs a stream wrapper that differs between versions and costs more than the launch.
"""

import ctypes
import functools
import importlib
import itertools
import re
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from perfkit.kernel.errors import CompileError, KernelError
from perfkit.kernel.source import INCLUDE_FOLDER, PRELUDE_FOLDER
from perfkit.plumbing import torch_internals

# NVRTC has no host headers. The prelude and NVRTC itself supply what a kernel uses of these.
_HOST_HEADERS = [b"cstdint", b"stdint.h", b"cmath", b"math.h", b"cstdio", b"stdio.h", b"cfloat", b"float.h"]
_HOST_HEADERS += [b"cassert", b"assert.h", b"cstdlib", b"stdlib.h", b"climits", b"limits.h"]
_HOST_HEADERS += [b"cuda.h", b"cuda_runtime.h", b"device_launch_parameters.h"]


@functools.cache
def _cupy() -> ModuleType:
    """Return `cupy.cuda`, once it is known to match torch's CUDA."""
    if torch.version.cuda is None:
        raise KernelError(
            f"torch {torch.__version__} is a CPU build. Install a CUDA build to compile kernels."
        )
    major = int(torch.version.cuda.split(".")[0])
    advice = f'Install perfkit with its cu{major} extra, as in: pip install ".[cu{major}]"'
    try:
        cuda = importlib.import_module("cupy.cuda")
    except ImportError as error:
        raise KernelError(f"Compiling a kernel needs CuPy for CUDA {major}. {advice}") from error
    built_for = cuda.driver.get_build_version() // 1000
    if built_for != major:
        raise KernelError(
            f"CuPy is built for CUDA {built_for}, and torch for {major}. Uninstall it. {advice}"
        )
    return cuda


@functools.lru_cache(maxsize=1024)
def compile_cubin(unit: str, instance: str, folder: Path, arch: int) -> tuple[bytes, str]:
    """Return the cubin for `sm_<arch>`, and the mangled name of `instance` in it. This needs no GPU."""
    from cuda import pathfinder

    nvrtc = _cupy().nvrtc
    cccl = Path(str(_cupy().__file__)).parents[1] / "_core/include/cupy/_cccl"  # CUB, Thrust and cuda::std
    folders = [folder, INCLUDE_FOLDER, PRELUDE_FOLDER, pathfinder.find_nvidia_header_directory("cudart")]
    folders += [cccl / part for part in ("libcudacxx", "cub", "thrust")]
    program = nvrtc.createProgram(unit, "perfkit", [b"\n"] * len(_HOST_HEADERS), _HOST_HEADERS)
    try:
        nvrtc.addNameExpression(program, instance)
        options = ["--std=c++17", f"--gpu-architecture=sm_{arch}", "-default-device", "-lineinfo"]
        nvrtc.compileProgram(program, options + [f"-I{path}" for path in folders])
        # CuPy drops the last byte, which it takes for a string's terminator.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getLoweredName(program, instance)
    except nvrtc.NVRTCError:
        log = re.sub(r"^(.+)\((\d+)\): ", r"\1:\2: ", nvrtc.getProgramLog(program), flags=re.MULTILINE)
        raise CompileError(f"{instance} does not compile:\n{log.strip()}") from None
    finally:
        nvrtc.destroyProgram(program)


class Function:
    """A compiled kernel, loaded on one GPU."""

    def __init__(
        self, unit: str, instance: str, folder: Path, codes: Sequence[str], index: int, arch: int
    ) -> None:
        self._cuda, self._index, self._instance = _cupy(), index, instance
        cubin, symbol = compile_cubin(unit, instance, folder, arch)
        with torch.cuda.device(index):
            self._cuda.runtime.setDevice(index)
            self._module = self._cuda.Module()
            self._module.load(cubin)
            self._handle = self._module.get_function(symbol).ptr
        # Never unload it: a queued launch or a CUDA graph may still run it, and unloading fails after a sticky error.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._module))

        # The driver wants an array of pointers to the arguments, so both arrays are laid out once.
        self._packer = struct.Struct("".join(f"0q{code}" for code in codes))
        self._values = ctypes.create_string_buffer(self._packer.size + 8)
        sizes = (struct.calcsize(f"{code}0q") for code in codes)
        addresses = list(itertools.accumulate(sizes, initial=ctypes.addressof(self._values)))
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._lock = threading.Lock()
        self._shared_bytes = 0

    def __call__(
        self, values: Sequence[Any], grid: Sequence[int], block: Sequence[int], shared_bytes: int
    ) -> None:
        driver, set_device = self._cuda.driver, self._cuda.runtime.setDevice
        previous = torch_internals.current_gpu()
        stream = torch_internals.current_raw_stream(self._index)
        # Also on the current device: a new thread, such as autograd's, has no CUDA context until this call.
        set_device(self._index)
        try:
            # A kernel must opt in to more than 48 kB of shared memory, its static arrays included.
            if shared_bytes > self._shared_bytes:
                attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(self._handle, attribute, shared_bytes)
                self._shared_bytes = shared_bytes
            with self._lock:
                self._packer.pack_into(self._values, 0, *values)
                pointers = ctypes.addressof(self._pointers)
                driver.launchKernel(self._handle, *grid, *block, shared_bytes, stream, pointers, 0)
        except driver.CUDADriverError as error:
            raise KernelError(
                f"{self._instance} did not launch with grid {grid}, block {block} "
                f"and {shared_bytes} bytes of shared memory: {error}"
            ) from None
        finally:
            if previous != self._index:
                set_device(previous)
