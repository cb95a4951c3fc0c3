"""Kernels with the bugs that `randn` at a round size hides, each beside its mended twin.

Each Op has the variants "buggy" and "mended". Its key is the kind of finding that `stress` should give.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.op import Function, Op

Made = tuple[Tensor, ...]


def matrix(rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> Made:
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def logits_and_targets(rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> Made:
    logits = torch.randn(rows, cols, dtype=dtype, device=device, requires_grad=True)
    return logits, torch.randint(max(cols, 1), (rows,), device=device)


def rows_and_places(rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> Made:
    return *matrix(rows, cols, dtype, device), torch.randperm(rows, device=device)


def _twins(
    name: str, reference: Function, kernel: Callable[..., Any], inputs: Function = matrix, **options: Any
) -> Op:
    """`kernel` takes `mended` and then the arguments. It computes in float32, and rounds once."""

    def variant(mended: bool) -> Function:
        return lambda x, *rest: kernel(mended, x.float(), *rest).to(x.dtype)

    variants = {"buggy": variant(False), "mended": variant(True)}
    return Op(name, inputs, reference, variants, [{"rows": 16, "cols": 256}], **options)


def layer_norm(mended: bool, x: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    if mended:
        variance = (x - mean).square().mean(-1, keepdim=True)
    else:
        variance = x.square().mean(-1, keepdim=True) - mean.square()
    return (x - mean) * (variance + 1e-5).rsqrt()


def soft_cap(mended: bool, x: Tensor) -> Tensor:
    grown = torch.expm1(2 * (x / 30).clamp(max=20 if mended else math.inf))
    return 30 * grown / (grown + 2)


def scale_rows(mended: bool, x: Tensor) -> Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    return x / (largest.clamp_min(1e-12) if mended else largest)


def rms_norm(mended: bool, x: Tensor) -> Tensor:
    mean_square = x.square().mean(-1, keepdim=True)
    return x / ((mean_square + 1e-8).sqrt() if mended else mean_square.sqrt() + 1e-8)


def split_rows(mended: bool, x: Tensor) -> Tensor:
    if mended and not len(x):
        return x.clone()
    rows_per_block = math.ceil(len(x) / min(len(x), 4))
    return torch.cat([block.relu() for block in x.split(rows_per_block)])


def row_sum(mended: bool, x: Tensor) -> Tensor:
    return (x if mended else x[:, : x.shape[1] // 32 * 32]).sum(-1)


def online_softmax(mended: bool, x: Tensor) -> Tensor:
    peak, total = x.new_full((len(x), 1), -math.inf), x.new_zeros(len(x), 1)
    for block in x.split(64, -1) if x.shape[-1] else ():
        higher = torch.maximum(peak, block.amax(-1, keepdim=True))
        shift = higher.nan_to_num(neginf=0.0) if mended else higher
        total = total * (peak - shift).exp() + (block - shift).exp().sum(-1, keepdim=True)
        peak = higher
    return (x - peak).exp() / total


def sort_by_rank(mended: bool, x: Tensor) -> Tensor:
    """Put each element at the number of those below it. Equal ones need their order to tell them apart."""
    rank = torch.searchsorted(x.sort().values.contiguous(), x.contiguous())
    return torch.zeros_like(x).scatter(-1, x.argsort().argsort() if mended else rank, x)


def cross_entropy(mended: bool, logits: Tensor, target: Tensor) -> Tensor:
    counted = target != -100
    losses = -logits.log_softmax(-1).gather(1, target.clamp_min(0)[:, None])[:, 0]
    return losses.where(counted, 0).sum() / (counted.sum() if mended else len(target))


def scatter_add(mended: bool, x: Tensor, places: Tensor) -> Tensor:
    return torch.zeros_like(x).index_put((places,), x, accumulate=mended)


_DOUBLE = Kernel(
    """
    __global__ void twice(const float* x, float* out, int n, bool vectorized) {
      int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
      if (vectorized && i + 4 <= n) {
        float4 v = *reinterpret_cast<const float4*>(x + i);
        *reinterpret_cast<float4*>(out + i) = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
      } else {
        for (int j = i; j < i + 4 && j < n; j++) out[j] = 2 * x[j];
      }
    }
    """,
    "twice",
)


def twice(mended: bool, x: Tensor) -> Tensor:
    x = x.contiguous()
    out, vectorized = torch.empty_like(x), not mended or x.data_ptr() % 16 == 0
    _DOUBLE(x, out, x.numel(), vectorized, grid=math.ceil(x.numel() / 512), block=128)
    return out


def narrow_offsets(bits: int) -> Op:
    """Return an Op whose bug is a row offset of `bits` bits. Real ones have 32, and tests can afford fewer."""

    def negate(mended: bool, x: Tensor) -> Tensor:
        rows = torch.arange(len(x), device=x.device)
        if not mended and x.shape[1]:
            rows = rows * x.shape[1] % 2 ** (bits - 1) // x.shape[1]
        return -x[rows]

    return _twins("negate", torch.neg, negate)


BUGS = {
    "shifted": _twins("layer_norm", lambda x: F.layer_norm(x, x.shape[-1:]), layer_norm),
    "large": _twins("soft_cap", lambda x: 30 * torch.tanh(x / 30), soft_cap),
    "zeros": _twins("scale_rows", lambda x: F.normalize(x, math.inf, -1), scale_rows),
    "tiny": _twins("rms_norm", lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-8), rms_norm),
    "empty": _twins("split_rows", torch.relu, split_rows),
    "size": _twins("row_sum", lambda x: x.sum(-1), row_sum),
    "-inf": _twins("online_softmax", lambda x: x.softmax(-1), online_softmax),
    "ties": _twins("sort_by_rank", lambda x: x.sort().values, sort_by_rank),
    "ignored indices": _twins("cross_entropy", F.cross_entropy, cross_entropy, logits_and_targets),
    "repeated indices": _twins(
        "scatter_add",
        lambda x, places: torch.zeros_like(x).index_add(0, places, x),
        scatter_add,
        rows_and_places,
    ),
    "misaligned": _twins("twice", lambda x: 2 * x, twice),
}
