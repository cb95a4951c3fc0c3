"""The CUDA driver's library, for the calls that torch does not wrap."""

import ctypes
import functools


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
