"""Describe a tensor to the Tensor Memory Accelerator (TMA) of compute capability 9.0 and later."""

import ctypes
from collections.abc import Sequence

import torch

from perfkit.kernel.cuda import cupy_cuda
from perfkit.kernel.errors import KernelError, NoGPUError

# The values of CUtensorMapDataType. Any other dtype is copied as unsigned integers of its size.
_DATA_TYPES = {
    torch.int32: 3,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = (0, 32, 64, 128)
_BYTES = 128


class TensorMap(bytes):
    """The bytes of a CUtensorMap. They hold the address of `tensor`, which this keeps alive."""

    tensor: torch.Tensor


def tensor_map(tensor: torch.Tensor, box: Sequence[int], swizzle: int = 0) -> TensorMap:
    """Return the argument for a `const __grid_constant__ CUtensorMap` parameter. Reads out of range give zeros.

    Args:
        box: the shape of the tile that one copy moves, in the order of `tensor.shape`. The kernel's coordinates
            are in the opposite order, with the innermost first.
        swizzle: the span in bytes of the swizzle in shared memory: 0 for none, 32, 64 or 128.
    """
    _require_describable(tensor, box, swizzle)
    if not tensor.is_cuda:
        raise NoGPUError("A tensor map needs a tensor on a GPU. The emulator has no TMA.")
    from cuda import pathfinder

    driver = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cuda").abs_path or "libcuda.so.1")
    rank, strides = tensor.dim(), [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    room = ctypes.create_string_buffer(2 * _BYTES)
    address = -(-ctypes.addressof(room) // _BYTES) * _BYTES
    with torch.cuda.device(tensor.device):
        cupy_cuda().runtime.setDevice(tensor.device.index)  # which gives a new thread its context
        status = driver.cuTensorMapEncodeTiled(
            ctypes.c_void_p(address),
            _DATA_TYPES.get(tensor.dtype, _UNSIGNED[tensor.itemsize]),
            rank,
            ctypes.c_void_p(tensor.data_ptr()),
            wide(*reversed(tensor.shape)),
            wide(*reversed(strides)),
            narrow(*reversed(box)),
            narrow(*[1] * rank),  # every element is taken
            0,  # no interleaving
            _SWIZZLES.index(swizzle),
            0,  # no promotion to L2
            0,  # zeros out of range
        )
    if status:
        raise KernelError(
            f"The driver refused the tensor map (CUDA error {status}). TMA needs compute capability 9.0."
        )
    made = TensorMap(ctypes.string_at(address, _BYTES))
    made.tensor = tensor
    return made


def _require_describable(tensor: torch.Tensor, box: Sequence[int], swizzle: int) -> None:
    """Name the rule that is broken, since the driver says only "invalid value"."""
    if not (1 <= len(box) == tensor.dim() <= 5 and tensor.numel() and tensor.itemsize in _UNSIGNED):
        raise ValueError(
            "A tensor map takes a tensor of 1 to 5 dimensions that is not empty, and a box with as many. "
            f"The shape is {list(tensor.shape)}, and the box is {list(box)}."
        )
    row_bytes = box[-1] * tensor.itemsize
    offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    rules = {
        "each side of its box to be from 1 to 256": all(1 <= side <= 256 for side in box),
        "the last dimension to be contiguous": tensor.stride(-1) == 1,
        "the address and the other strides to be multiples of 16 bytes": not any(
            offset % 16 for offset in offsets
        ),
        "a row of its box to be a multiple of 16 bytes": row_bytes % 16 == 0,
        "a swizzle of 0, 32, 64 or 128": swizzle in _SWIZZLES,
        "a row of its box to be no longer than the swizzle": not swizzle or row_bytes <= swizzle,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(
                f"A tensor map needs {rule}. The {tensor.dtype} tensor has strides {list(tensor.stride())}, "
                f"the box is {list(box)}, and the swizzle is {swizzle}."
            )
