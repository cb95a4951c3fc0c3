"""Copy tensors with their layouts, and draw random numbers. Nothing here synchronizes with the GPU."""

import torch
from torch import Tensor

from perfkit.checking.primitives import as_bits

Tensors = dict[str, Tensor]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as a real one with a last dimension of 2, and return any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def masked(tensor: Tensor, mask: Tensor) -> Tensor:
    """Return a copy with zeros where `mask` is true. It works for float8 too."""
    return as_bits(tensor).masked_fill(mask.to(tensor.device), 0).view(tensor.dtype)


def memory(tensor: Tensor) -> Tensor:
    """Return a flat, detached view of the storage from the first element of `tensor` to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data.as_strided([last + 1 if tensor.numel() else 0], [1])


def replica(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides and alignment. `clone` would close gaps and fill out a broadcast."""
    source = memory(tensor)
    lead = tensor.storage_offset() % 16
    buffer = source.new_empty(lead + source.numel())
    buffer[lead:] = source
    return buffer.as_strided(tensor.shape, tensor.stride(), lead).detach()


def replicas(tensors: Tensors) -> Tensors:
    return {name: replica(tensor) for name, tensor in tensors.items()}


def unexpanded(tensor: Tensor) -> Tensor:
    """Return a view in which every dimension of stride 0 has size 1."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def same_bits(a: Tensor, b: Tensor) -> Tensor:
    """Return whether two tensors of one shape and dtype hold the same bits, so that NaN equals NaN."""
    return (as_bits(a) == as_bits(b)).all()


def is_probability(tensor: Tensor) -> Tensor:
    """Return whether `tensor`, which is not empty, lies in [0, 1] and is not all zero.

    Such a tensor must stay in that range when it is perturbed. Loss functions assert it, and a failed
    device-side assertion is a sticky CUDA error.
    """
    low, high = tensor.aminmax()
    return (low >= 0) & (high > 0) & (high <= 1)


class Noise:
    """Draws random numbers on the device that needs them, without touching torch's global generators."""

    def __init__(self, seed: int, stream: int) -> None:
        # Callers make their inputs from small seeds. An upstream gradient equal to an input would hide bugs.
        self._seed = (seed * 1_000_003 + stream * 7_919 + 0x5EED_C0DE) % 2**63
        self._generators: dict[torch.device, torch.Generator] = {}

    def _rng(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def normal(self, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return like.new_empty(like.shape, dtype=dtype).normal_(generator=self._rng(like.device))

    def uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        values = like.new_empty(like.shape, dtype=torch.float32)
        return values.uniform_(low, high, generator=self._rng(like.device))

    def signs(self, like: Tensor) -> Tensor:
        return self.uniform(like, -1, 1).sign_()

    def indices(self, like: Tensor, count: int) -> Tensor:
        """Return `count` random flat indices into `like`."""
        return torch.randint(like.numel(), [count], device=like.device, generator=self._rng(like.device))
