"""Compile device code with NVRTC, through CuPy."""

import re
from collections.abc import Sequence
from pathlib import Path

from perfkit.kernel.compiled import Compiled
from perfkit.kernel.compilers.log import RefusedError
from perfkit.kernel.cuda import cupy_cuda
from perfkit.kernel.options import with_standard

# NVRTC has no host headers. The prelude and NVRTC itself supply what a kernel uses of these.
_HOST_HEADERS = [b"cstdint", b"stdint.h", b"cmath", b"math.h", b"cstdio", b"stdio.h", b"cfloat", b"float.h"]
_HOST_HEADERS += [b"cassert", b"assert.h", b"cstdlib", b"stdlib.h", b"climits", b"limits.h", b"cstddef"]
_HOST_HEADERS += [b"stddef.h", b"cuda_runtime.h", b"device_launch_parameters.h"]
# These stand in for cub.cuh, which also has host code. A kernel that needs more of CUB goes to nvcc.
_CUB_PARTS = [b"warp/warp_reduce", b"warp/warp_scan", b"block/block_reduce", b"block/block_scan"]
_CUB_PARTS += [b"block/block_load", b"block/block_store", b"block/block_radix_sort"]
_ONLY_FOR_NVCC = re.compile(r"-O\d|-Xcompiler|--compiler-options|-ccbin|--?expt-|--?extended-lambda")


def version() -> tuple[int, int]:
    return cupy_cuda().nvrtc.getVersion()


def build(unit: str, instance: str, constants: Sequence[str], target: str, flags: Sequence[str]) -> Compiled:
    from cuda import pathfinder

    nvrtc = cupy_cuda().nvrtc
    # CuPy brings CUB, Thrust and cuda::std.
    cccl = Path(str(cupy_cuda().__file__)).parents[1] / "_core/include/cupy/_cccl"
    folders = [*filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "nvcc")))]
    folders += [cccl / part for part in ("libcudacxx", "cub", "thrust")]
    flags = with_standard([flag for flag in flags if not _ONLY_FOR_NVCC.match(flag)], "c++17")
    flags += [f"-arch={target}", "-default-device", *(f"-I{path}" for path in folders)]
    if version() >= (12, 9):
        flags.append("--no-cache")  # an answer from NVRTC's cache lacks ptxas's report

    headers = dict.fromkeys(_HOST_HEADERS, b"\n")
    headers[b"cub/cub.cuh"] = b"".join(b"#include <cub/%s.cuh>\n" % part for part in _CUB_PARTS)

    expressions = [instance, *(f"&{name}" for name in constants)]
    program = nvrtc.createProgram(unit, "perfkit", list(headers.values()), list(headers))
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        nvrtc.compileProgram(program, flags)
        return Compiled(
            instance,
            target,
            "NVRTC {}.{}".format(*version()),
            nvrtc.getCUBIN(program) + b"\0",  # CuPy drops the last byte, taking it for a string's terminator
            nvrtc.getPTX(program).decode(),
            nvrtc.getProgramLog(program),
            tuple(nvrtc.getLoweredName(program, expression) for expression in expressions),
        )
    except nvrtc.NVRTCError:
        raise RefusedError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)
