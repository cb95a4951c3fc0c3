"""The Python half of each exercise: its inputs, its reference, and the launch of the learner's kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.kernel import target

THREADS = 256
_EXTERN_SHARED_BYTES = 4 * THREADS  # many tutorials write a reduction with `extern __shared__`
Launcher = Callable[..., None]


def _new_output(like: Tensor, *shape: int) -> Tensor:
    """Return an output tensor. On the CPU it is NaN, to show unwritten elements; on a GPU the fill would be timed."""
    return like.new_empty(shape) if like.is_cuda else like.new_full(shape, math.nan)


def _thread_per_element(count: int) -> dict[str, int]:
    return {"grid": math.ceil(count / THREADS), "block": THREADS}


def _blocks_to_fill_gpu(device: torch.device) -> int:
    return 2048 // THREADS * target(device).multiprocessors


def two_vectors(n: int, **options: Any) -> tuple[Tensor, Tensor, float]:
    return torch.randn(n, **options), torch.randn(n, **options), 0.3


def scale_and_add(x: Tensor, y: Tensor, a: float) -> Tensor:
    return torch.add(y, x, alpha=a)


def launch_vectors(kernel: Launcher, x: Tensor, y: Tensor, number: float) -> Tensor:
    out, blocks = _new_output(x, len(x)), min(math.ceil(len(x) / THREADS), _blocks_to_fill_gpu(x.device))
    kernel(x, y, out, number, len(x), grid=blocks, block=THREADS)
    return out


def matrix_and_bias(rows: int, cols: int, **options: Any) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, cols, **options), torch.randn(cols, **options)


def launch_bias(kernel: Launcher, x: Tensor, bias: Tensor) -> Tensor:
    out = _new_output(x, *x.shape)
    kernel(x, bias, out, *x.shape, **_thread_per_element(x.numel()))
    return out


def matrix(rows: int, cols: int, **options: Any) -> tuple[Tensor]:
    return (torch.randn(rows, cols, **options),)


def row_sums(x: Tensor) -> Tensor:
    return x.sum(1)


def launch_rows(kernel: Launcher, x: Tensor) -> Tensor:
    out = _new_output(x, len(x))
    kernel(x, out, x.shape[1], grid=len(x), block=THREADS, shared_bytes=_EXTERN_SHARED_BYTES)
    return out


def launch_split_rows(kernel: Launcher, x: Tensor) -> Tensor:
    out, splits = x.new_zeros(len(x)), max(2, _blocks_to_fill_gpu(x.device) // len(x))
    kernel(x, out, x.shape[1], grid=(splits, len(x)), block=THREADS, shared_bytes=_EXTERN_SHARED_BYTES)
    return out


def two_shapes(x: Sequence[int], y: Sequence[int], **options: Any) -> tuple[Tensor, Tensor, float]:
    return torch.randn(*x, **options), torch.randn(*y, **options), 0.3


def launch_broadcast(kernel: Launcher, x: Tensor, y: Tensor, w: float) -> Tensor:
    out = _new_output(y, *y.shape)
    kernel(x, y, out, w, *y.shape, *x.expand_as(y).stride(), **_thread_per_element(y.numel()))
    return out


def growing_columns(rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor]:
    """Return a positive matrix whose last columns overflow float16 in their sum, though not in their mean."""
    sizes = torch.logspace(0, 2, cols, device=device)
    return (((1 + torch.rand(rows, cols, device=device)) * sizes).to(dtype),)


def column_means(x: Tensor) -> Tensor:
    return x.mean(0)


def launch_columns(kernel: Launcher, x: Tensor) -> Tensor:
    out = _new_output(x, x.shape[1])
    kernel(x, out, *x.shape, **_thread_per_element(x.shape[1]))
    return out


def samples(rows: int, cols: int, reach: int, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, offsets of up to `reach`, and a gradient. No offset is near an integer, where the gradient jumps."""
    whole = torch.randint(-reach, reach, (rows, cols), **options)
    offset = whole + 0.1 + 0.8 * torch.rand(rows, cols, **options)
    return torch.randn(rows, cols, **options), offset, torch.randn(rows, cols, **options)


def sample_gradients(x: Tensor, offset: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of linear interpolation with respect to `x` and `offset`, by autograd."""
    with torch.enable_grad():
        x, offset = x.detach().requires_grad_(), offset.detach().requires_grad_()
        position = torch.arange(x.shape[1], device=x.device) + offset
        left = position.floor()
        padded = F.pad(x, (1, 1))
        a, b = (padded.gather(1, (left.long() + side).clamp(0, x.shape[1] + 1)) for side in (1, 2))
        return torch.autograd.grad(torch.lerp(a, b, position - left), (x, offset), grad)


def launch_samples(kernel: Launcher, x: Tensor, offset: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.zeros_like(x), _new_output(x, *x.shape)
    kernel(x, offset, grad, *grads, *x.shape, **_thread_per_element(x.numel()))
    return grads


def short_rows(rows: int, **options: Any) -> tuple[Tensor]:
    return (torch.randn(rows, 32, **options),)


def launch_short_rows(kernel: Launcher, x: Tensor) -> Tensor:
    out = _new_output(x, len(x))
    kernel(x, out, len(x), **_thread_per_element(len(x)))
    return out


def pixels(n: int, **options: Any) -> tuple[Tensor]:
    return (torch.randint(256, (n,), **options),)


def histogram(x: Tensor) -> Tensor:
    return torch.bincount(x, minlength=256).int()


def launch_histogram(kernel: Launcher, x: Tensor) -> Tensor:
    counts, blocks = x.new_zeros(256), min(math.ceil(len(x) / THREADS), _blocks_to_fill_gpu(x.device))
    kernel(x, counts, len(x), grid=blocks, block=THREADS, shared_bytes=_EXTERN_SHARED_BYTES)
    return counts
