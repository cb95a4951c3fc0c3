"""Small tools for tensors: layouts, random numbers and sizes. None of them waits for the GPU."""

import math

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding a number to `dtype`."""
    return torch.finfo(dtype).eps / 2


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a sound kernel adds up values of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def memory(tensor: Tensor) -> Tensor:
    """Everything from the first element of `tensor` to its last, as one row that autograd does not watch."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data.as_strided([last + 1 if tensor.numel() else 0], [1])


def replica(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment: `clone` would close gaps and fill out an expansion."""
    source = memory(tensor)
    lead = tensor.storage_offset() % 16
    buffer = source.new_empty(lead + source.numel())
    buffer[lead:] = source
    return buffer.as_strided(tensor.shape, tensor.stride(), lead).detach()


def replicas(tensors: Tensors) -> Tensors:
    return {name: replica(tensor) for name, tensor in tensors.items()}


def unexpanded(tensor: Tensor) -> Tensor:
    """A view in which every dimension of stride 0 has size 1."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def same_bits(a: Tensor, b: Tensor) -> Tensor:
    """Whether two tensors of one shape and dtype hold the same bits, so that NaN equals NaN."""
    if a.is_floating_point():
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
        a, b = a.view(integer), b.view(integer)
    return (a == b).all()


def finite(tensor: Tensor) -> Tensor:
    """`tensor` with zero for NaN and inf."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def norm(tensor: Tensor) -> Tensor:
    """The Euclidean length in float64, without overflow or underflow in the squares."""
    if tensor.dtype != torch.float64 or not tensor.numel():
        return torch.linalg.vector_norm(tensor, dtype=torch.float64)
    peak = tensor.abs().max().clamp(1e-300, 1e300)
    return torch.linalg.vector_norm(tensor / peak) * peak


def rms(tensor: Tensor) -> Tensor:
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def sample(tensor: Tensor) -> Tensor:
    """At most 2,048 elements from all over `tensor`: enough for a quantile, and quick to sort."""
    if tensor.numel() <= 2048:
        return tensor.flatten()
    # A prime step cannot fall in with the rows, as an even spacing could.
    return tensor.take(torch.arange(2048, device=tensor.device) * 2_654_435_761 % tensor.numel())


def typical_size(tensor: Tensor) -> Tensor:
    """The median magnitude of the finite, non-zero elements, or 1 if there is none."""
    sizes = finite(sample(tensor)).abs()
    return sizes.masked_fill(sizes == 0, math.nan).nanmedian().nan_to_num(1.0)


def is_probability(tensor: Tensor) -> Tensor:
    """Whether `tensor`, which is not empty, lies in [0, 1] and is not all zero.

    Such a tensor must stay in that range when it is moved. Losses assert it, and on a GPU a failed
    assertion ends the process's use of the device.
    """
    low, high = tensor.aminmax()
    return (low >= 0) & (high > 0) & (high <= 1)


class Noise:
    """Random numbers made on the device that needs them, apart from torch's global generators."""

    def __init__(self, seed: int, stream: int) -> None:
        # Callers make their inputs from small seeds. An upstream gradient equal to an input would hide bugs.
        self._seed = (seed * 1_000_003 + stream * 7_919 + 0x5EED_C0DE) % 2**63
        self._generators: dict[torch.device, torch.Generator] = {}

    def _on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def normal(self, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return like.new_empty(like.shape, dtype=dtype).normal_(generator=self._on(like.device))

    def uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        values = like.new_empty(like.shape, dtype=torch.float32)
        return values.uniform_(low, high, generator=self._on(like.device))

    def signs(self, like: Tensor) -> Tensor:
        return self.uniform(like, -1, 1).sign_()

    def places(self, like: Tensor, count: int) -> Tensor:
        """`count` flat indices into `like`."""
        return torch.randint(like.numel(), [count], device=like.device, generator=self._on(like.device))
