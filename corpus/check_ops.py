"""torch's own ops, each to be checked against itself in float64."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import fused
from perfkit.checking import check
from perfkit.device.tf32 import float32_as

X, IMAGE = (32, 96), (2, 8, 12, 12)


def _indices(x: Tensor, count: int, below: int) -> Tensor:
    return torch.arange(count, device=x.device) * 7 % below


def _positive(x: Tensor) -> Tensor:
    return x.abs() + 0.125


# Each is a function, and the shapes of its arguments, which are drawn from a normal distribution.
OPS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "add, broadcast": (torch.add, [X, (96,)]),
    "mul": (torch.mul, [X, X]),
    "div": (torch.div, [X, X]),
    "lerp": (torch.lerp, [X, X, X]),
    "addcmul": (torch.addcmul, [X, X, X]),
    "maximum": (torch.maximum, [X, X]),
    "atan2": (torch.atan2, [X, X]),
    "exp": (torch.exp, [X]),
    "log": (lambda x: _positive(x).log(), [X]),
    "rsqrt": (lambda x: _positive(x).rsqrt(), [X]),
    "pow": (lambda x: x**3, [X]),
    "sin": (torch.sin, [X]),
    "erf": (torch.erf, [X]),
    "tanh": (torch.tanh, [X]),
    "sigmoid": (torch.sigmoid, [X]),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), [X]),
    "relu": (F.relu, [X]),
    "gelu": (F.gelu, [X]),
    "silu": (F.silu, [X]),
    "elu": (F.elu, [X]),
    "softplus": (F.softplus, [X]),
    "glu": (F.glu, [X]),
    "sum": (lambda x: x.sum(0), [(2048, 8)]),
    "mean": (torch.mean, [X]),
    "var": (lambda x: x.var(-1), [X]),
    "vector_norm": (lambda x: torch.linalg.vector_norm(x, dim=-1), [X]),
    "amax": (lambda x: x.amax(-1), [X]),
    "topk": (lambda x: x.topk(4), [X]),
    "cumsum": (lambda x: x.cumsum(-1), [X]),
    "logsumexp": (lambda x: x.logsumexp(-1), [X]),
    "softmax": (lambda x: x.softmax(-1), [X]),
    "log_softmax": (lambda x: x.log_softmax(-1), [X]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [96], w, b), [X, (96,), (96,)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, [96], w), [X, (96,)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [IMAGE, (8,), (8,)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), [IMAGE, (8,), (8,)]),
    "mm": (torch.mm, [X, (96, 48)]),
    "bmm": (torch.bmm, [(4, 16, 32), (4, 32, 16)]),
    "linear": (F.linear, [X, (48, 96), (48,)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), [IMAGE, (8, 8, 3, 3)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 32, 32)] * 3),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), [IMAGE]),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), [IMAGE]),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [IMAGE]),
    "embedding": (lambda w: F.embedding(_indices(w, 128, 32), w), [X]),
    "index_add": (lambda x, source: x.index_add(0, _indices(x, 128, 32), source), [X, (128, 96)]),
    "cat": (lambda x, y: torch.cat([x, y], -1), [X, X]),
    "expand": (lambda x: x.expand(8, 2048).contiguous(), [(8, 1)]),
    "mse_loss": (F.mse_loss, [X, X]),
    "cross_entropy": (lambda x: F.cross_entropy(x, _indices(x, 32, 96)), [X]),
}


def arguments(name: str, dtype: torch.dtype, device: str, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    drawn = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in OPS[name][1]]
    return [tensor.to(device, dtype).requires_grad_() for tensor in drawn]


def explain(name: str, args: list[Tensor]) -> str | None:
    """Say why the op was rejected, if an experiment shows that the fault is in the op and not in the budget."""
    op, dtype = OPS[name][0], args[0].dtype
    if dtype == torch.float32:
        with float32_as("ieee"):
            if check(op, op, args):
                return "torch uses TF32 by default, and passes with that turned off"
    elif dtype != torch.float64 and check(fused(op), op, args):
        return "torch keeps an intermediate in half precision: run in float32 and rounded once, it passes"
    return None
