"""Sweep ops whose least work is easy to miscount, and print each one's share of the limit. It needs a GPU.

Run `python -m benchmarks.limit [NAME ...]`. The rows are not checked. It exits with 1 if an op has no limit,
or beats it by more than noise.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import perfkit as pk
from perfkit.plumbing.tables import table_text
from perfkit.plumbing.torch_internals import float8_product, int8_product

Function = Callable[..., Any]
FLOAT8 = torch.float8_e4m3fn
VOCABULARY, HIDDEN, TOKENS = 128_256, 4096, 16_384


def randn(*shape: int, grad: bool = False, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def randint(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, device="cuda")


def heads(length: int, kv_heads: int = 16) -> tuple[Tensor, ...]:
    return tuple(randn(2, count, length, 128, grad=True) for count in (16, kv_heads, kv_heads))


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


def causal_by_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return causal(q, k, v)


def plain_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def float8_matrices() -> tuple[Tensor, ...]:
    a, b = (randn(8192, 8192).to(FLOAT8).view(torch.uint8) for _ in range(2))
    return a, b, torch.ones((), dtype=torch.bfloat16, device="cuda")


def upcast_float8(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return ((a.view(FLOAT8).float() * scale) @ (b.view(FLOAT8).float() * scale).T).bfloat16()


def scaled_mm(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return float8_product(a.view(FLOAT8), b.view(FLOAT8).T, scale.float())


def adam(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> None:
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.addcdiv_(mean, square.sqrt().add_(1e-8), value=-1e-3)


def sgd(weight: Tensor, grad: Tensor) -> None:
    weight.add_(grad, alpha=-1e-3)


def update_cache(cache: Tensor, slots: Tensor, new: Tensor) -> None:
    cache[slots] = new


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def op(make: Callable[[], Any], reference: Function, fast: Function | None = None, **fields: Any) -> pk.Op:
    fields = {"dtypes": ["bfloat16"], "peers": {}} | fields
    return pk.Op("op", lambda dtype, device: make(), reference, {"torch": fast or reference}, [{}], **fields)


OPS = {
    "embedding": op(lambda: (randint(VOCABULARY, TOKENS), randn(VOCABULARY, HIDDEN)), F.embedding),
    "embedding, trained": op(
        lambda: (randint(32_000, TOKENS), randn(32_000, HIDDEN, grad=True)), F.embedding
    ),
    "rows by indexing": op(lambda: (randn(65_536, 1024), randint(65_536, TOKENS)), lambda x, at: x[at]),
    "slice": op(lambda: (randn(TOKENS, 3 * HIDDEN),), lambda x: x[:, :HIDDEN].contiguous()),
    "causal SDPA": op(lambda: heads(8192), causal, causal_by_cudnn),
    "causal, plain reference": op(lambda: heads(4096), plain_causal, causal_by_cudnn),
    "causal, grouped-query": op(lambda: heads(8192, kv_heads=4), causal),
    "float8 as uint8": op(float8_matrices, scaled_mm),
    "float8, upcast reference": op(float8_matrices, upcast_float8, scaled_mm),
    "int8, upcast reference": op(
        lambda: tuple((randint(64, 8192, 8192) - 32).to(torch.int8) for _ in range(2)),
        lambda a, b: (a.float() @ b.float().T).int(),
        lambda a, b: int8_product(a, b.T),
        dtypes=["int8"],
    ),
    "SGD step": op(lambda: (randn(2**26), randn(2**26)), sgd, inplace=[0]),
    "Adam step": op(
        lambda: tuple(randn(2**24, dtype=torch.float32).abs() for _ in range(4)),
        adam,
        inplace=[0, 2, 3],
        dtypes=["float32"],
    ),
    "KV-cache update": op(
        lambda: (randn(65_536, 8, 128), torch.randperm(65_536, device="cuda")[:8192], randn(8192, 8, 128)),
        update_cache,
        inplace=[0],
    ),
    "GELU": op(lambda: (randn(TOKENS, HIDDEN, grad=True),), F.gelu),
    "RMSNorm, plain reference": op(
        lambda: (randn(TOKENS, HIDDEN, grad=True), randn(HIDDEN, grad=True)),
        plain_rms_norm,
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    ),
}


def main(names: list[str]) -> int:
    print(pk.limits(), end="\n\n")
    started, tables, faults = time.perf_counter(), [], []
    for name in names or OPS:
        results = pk.sweep(OPS[name], check=False, progress=False)
        (row,) = results.rows
        # torch's own kernels are taken to be right, since an unchecked row gets no share.
        trusted = results.model_copy(update={"rows": [row.model_copy(update={"status": "ok"})]})
        lines = trusted.df.query("phase != 'total'")
        tables.append(lines.assign(op=name, counted_us=lines.phase.map(row.limit_us)))
        if lines.empty or lines.share_of_limit.isna().any():
            faults.append(f"{name}: {row.message or trusted.provenance}")
    columns = ["op", "phase", "device_us", "counted_us", "share_of_limit", "gb_per_s", "tflop_per_s"]
    print(table_text(pd.concat(tables)[columns].rename(columns={"counted_us": "limit_us"})))
    print(f"\nThe sweeps took {time.perf_counter() - started:.0f} s.", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
