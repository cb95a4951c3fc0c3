"""Ops for the layers of real models, each written as a kernel's author might write it, and none with `translate`.

They differ on purpose in their keys, in their references and in what they leave at its default. `pk.capture` has to
fill them from the models in `corpus.real_models`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import perfkit as pk

Tensors = tuple[Any, ...]
OPS: dict[str, pk.Op] = {}


def add(
    name: str, inputs: Callable[..., Tensors], reference: Callable[..., Any], case: dict, **more: Any
) -> None:
    """Add an Op whose one variant stands in for the author's kernel."""
    OPS[name] = pk.Op(name, inputs, reference, {"mine": lambda *args: reference(*args)}, [case], **more)


def randn(dtype: torch.dtype, device: torch.device, *shapes: tuple[int, ...]) -> Tensors:
    return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)


add(
    "linear",
    lambda m, n, k, dtype, device: randn(dtype, device, (m, k), (n, k)),
    F.linear,
    {"m": 64, "n": 128, "k": 32},
)
add(
    "linear_bias",
    lambda tokens, in_features, out_features, dtype, device: randn(
        dtype, device, (tokens, in_features), (out_features, in_features), (out_features,)
    ),
    lambda x, w, b: F.linear(x, w, b),
    {"tokens": 128, "in_features": 64, "out_features": 64},
)
add(
    "matmul_nt",
    lambda M, N, K, dtype, device: randn(dtype, device, (M, K), (N, K)),
    lambda x, w: x @ w.T,
    {"M": 4096, "N": 4096, "K": 4096},
)
add(
    "matmul_nt_bias",
    lambda m, n, k, dtype, device: randn(dtype, device, (m, k), (n, k), (n,)),
    lambda x, w, b: x @ w.T + b,
    {"m": 16, "n": 16, "k": 16},
)
add(
    "addmm",
    lambda m, n, k, dtype, device: randn(dtype, device, (m, k), (k, n), (n,)),
    lambda a, b, bias: torch.addmm(bias, a, b),
    {"m": 64, "n": 64, "k": 64},
)
add(
    "conv1d_gpt2",
    lambda tokens, nx, nf, dtype, device: randn(dtype, device, (tokens, nx), (nx, nf), (nf,)),
    lambda x, weight, bias: x @ weight + bias,
    {"tokens": 64, "nx": 64, "nf": 192},
    watch=["transformers.pytorch_utils.Conv1D"],
)


def linear_3d(
    batch: int, seq: int, d_in: int, d_out: int, dtype: Any, device: Any, bias: bool = True
) -> Tensors:
    x, w, b = randn(dtype, device, (batch, seq, d_in), (d_out, d_in), (d_out,))
    return x, w / math.sqrt(d_in), b if bias else None


add("linear_3d", linear_3d, F.linear, {"batch": 2, "seq": 16, "d_in": 32, "d_out": 32})


def qkv(batch: int, heads: int, seq: int, head_dim: int, dtype: Any, device: Any) -> Tensors:
    return randn(dtype, device, *[(batch, heads, seq, head_dim)] * 3)


ATTENTION = {"batch": 2, "heads": 4, "seq": 32, "head_dim": 16}
add("attention", qkv, F.scaled_dot_product_attention, ATTENTION)
add(
    "causal_attention",
    qkv,
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    ATTENTION,
)
add(
    "attention_by_hand",
    qkv,
    lambda q, k, v: (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(-1) @ v,
    ATTENTION,
    watch=[F.scaled_dot_product_attention],
)
add(
    "grouped_attention",
    lambda B, H, H_kv, S, D, dtype, device: randn(
        dtype, device, (B, H, S, D), (B, H_kv, S, D), (B, H_kv, S, D)
    ),
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    {"B": 1, "H": 8, "H_kv": 2, "S": 64, "D": 16},
)


def any_attention(
    batch: int,
    heads: int,
    kv_heads: int,
    q_len: int,
    kv_len: int,
    dim: int,
    causal: bool,
    dtype: Any,
    device: Any,
) -> Tensors:
    kv = (batch, kv_heads, kv_len, dim)
    return *randn(dtype, device, (batch, heads, q_len, dim), kv, kv), causal


add(
    "any_attention",
    any_attention,
    lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
    {"batch": 1, "heads": 4, "kv_heads": 4, "q_len": 32, "kv_len": 32, "dim": 16, "causal": False},
)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


LLAMA_NORM = "transformers.models.llama.modeling_llama.LlamaRMSNorm"
add(
    "rms_norm",
    lambda rows, cols, dtype, device: randn(dtype, device, (rows, cols), (cols,)),
    rms_norm,
    {"rows": 64, "cols": 128},
    watch=[LLAMA_NORM],
)
add(
    "rms_norm_eps",
    lambda tokens, hidden, dtype, device, eps=1e-5: (*randn(dtype, device, (tokens, hidden), (hidden,)), eps),
    lambda x, w, eps: F.rms_norm(x, x.shape[-1:], w, eps),
    {"tokens": 64, "hidden": 128},
    watch=[LLAMA_NORM],
)
add(
    "layer_norm",
    lambda rows, cols, dtype, device: randn(dtype, device, (rows, cols), (cols,), (cols,)),
    lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    {"rows": 64, "cols": 128},
)
add(
    "layer_norm_eps",
    lambda M, N, eps, dtype, device: (*randn(dtype, device, (M, N), (N,), (N,)), eps),
    lambda x, gamma, beta, eps: F.layer_norm(x, (x.size(-1),), gamma, beta, eps),
    {"M": 64, "N": 128, "eps": 1e-5},
)

add(
    "silu",
    lambda rows, cols, dtype, device: randn(dtype, device, (rows, cols)),
    F.silu,
    {"rows": 8, "cols": 64},
)
add("gelu", lambda n, dtype, device: randn(dtype, device, (n,)), F.gelu, {"n": 1024}, watch=[torch.nn.GELU])
add(
    "gelu_tanh",
    lambda tokens, hidden, dtype, device: randn(dtype, device, (tokens, hidden)),
    lambda x: F.gelu(x, approximate="tanh"),
    {"tokens": 8, "hidden": 64},
    watch=["transformers.activations.NewGELUActivation"],
)
add("relu", lambda shape, dtype, device: randn(dtype, device, shape), torch.relu, {"shape": (8, 64)})


def conv_inputs(
    n: int, c_in: int, c_out: int, h: int, w: int, k: int, stride: int, padding: int, dtype: Any, device: Any
) -> Tensors:
    return *randn(dtype, device, (n, c_in, h, w), (c_out, c_in, k, k)), stride, padding


add(
    "conv2d",
    conv_inputs,
    lambda x, weight, stride, padding: F.conv2d(x, weight, stride=stride, padding=padding),
    {"n": 2, "c_in": 8, "c_out": 8, "h": 16, "w": 16, "k": 3, "stride": 1, "padding": 1},
)
add(
    "conv3x3",
    lambda batch, cin, cout, size, dtype, device: randn(
        dtype, device, (batch, cin, size, size), (cout, cin, 3, 3)
    ),
    lambda x, w: F.conv2d(x, w, padding=1),
    {"batch": 2, "cin": 8, "cout": 8, "size": 16},
)


def batch_norm_inputs(N: int, C: int, H: int, W: int, dtype: Any, device: Any) -> Tensors:
    x, mean, var, weight, bias = randn(dtype, device, (N, C, H, W), (C,), (C,), (C,), (C,))
    return x, mean, var.abs() + 0.5, weight, bias


add("batch_norm", batch_norm_inputs, F.batch_norm, {"N": 2, "C": 8, "H": 4, "W": 4})
add(
    "batch_norm_training",
    lambda N, C, H, W, dtype, device: randn(dtype, device, (N, C, H, W), (C,), (C,)),
    lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    {"N": 2, "C": 8, "H": 4, "W": 4},
)
