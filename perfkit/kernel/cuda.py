"""Load a cubin and launch it, through CuPy's driver bindings.

These sit under `cupy.RawKernel`, which is not used because it flushes subnormal floats to zero, misses
an edited header, and needs a stream wrapper that differs between versions and costs more than the launch.
"""

import ctypes
import functools
import importlib
import itertools
import struct
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from perfkit.kernel.compiled import Compiled
from perfkit.kernel.errors import KernelError
from perfkit.plumbing import torch_internals


@functools.cache
def cupy_cuda() -> ModuleType:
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


class Function:
    """A compiled kernel, loaded on one GPU."""

    def __init__(self, compiled: Compiled, codes: Sequence[str], index: int) -> None:
        self._cuda, self._index, self._instance = cupy_cuda(), index, compiled.instance
        symbol, *constants = compiled.symbols
        with torch.cuda.device(index):
            self._cuda.runtime.setDevice(index)
            self._module = self._cuda.Module()
            self._module.load(compiled.cubin)
            self._handle = self._module.get_function(symbol).ptr
            self._constants = [self._module.get_global_var(constant) for constant in constants]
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
        self,
        values: Sequence[Any],
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        constants: Sequence[torch.Tensor],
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
                if constants:
                    self._copy_constants(constants, stream)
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

    def _copy_constants(self, constants: Sequence[torch.Tensor], stream: int) -> None:
        runtime = self._cuda.runtime
        for address, tensor in zip(self._constants, constants, strict=True):
            # From pinned memory the copy would run later, when the tensor may be gone.
            source = tensor.to(self._index) if tensor.is_pinned() else tensor
            runtime.memcpyAsync(address, source.data_ptr(), source.nbytes, runtime.memcpyDefault, stream)
