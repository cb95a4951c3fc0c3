"""Linear layers with int8 and float8 factors. A weight is [outputs, inputs], and the bias sets the result's dtype."""

from functools import partial

import torch
from torch import Tensor

from corpus.check_cases import F32, HALVES, Maker, Unsupported, by_hand, case, wide
from corpus.llm.attention import mma

FP8 = torch.float8_e4m3fn
GROUP = 128  # inputs that share a scale in a block-scaled product


def quantize(values: Tensor, dtype: torch.dtype, group: int | None = None) -> tuple[Tensor, Tensor]:
    """Return `values` in `dtype`, and a scale for each row, or for each `group` of a row."""
    groups = values.unflatten(1, (-1, min(group or values.shape[1], values.shape[1])))
    scale = groups.abs().amax(2, keepdim=True) / (torch.finfo(FP8).max if dtype == FP8 else 127)
    scaled = (groups / scale).flatten(1)
    return (scaled if dtype == FP8 else scaled.round()).to(dtype), scale[..., 0]


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    return values.to(scale.dtype) * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)


def scaled_linear(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
    return (dequantize(x, x_scale) @ dequantize(w, w_scale).T + bias).to(bias.dtype)


def scaled_in_the_epilogue(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor, limit: float = torch.inf
) -> Tensor:
    """Add up each group's raw products, which is exact for int8, and only then apply its scales."""
    total, groups = wide(bias), x_scale.shape[1]
    for group, (a, b) in enumerate(zip(x.chunk(groups, 1), w.chunk(groups, 1), strict=True)):
        raw = (a.float() @ b.float().T).clamp(-limit, limit)
        total = total + raw * x_scale[:, group, None] * w_scale[:, group]
    return total.to(bias.dtype)


def first_groups_scale(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
    return scaled_in_the_epilogue(x, w, x_scale, w_scale[:, :1].expand_as(w_scale), bias)


def weight_read_as_e5m2(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
    return scaled_in_the_epilogue(x, w.view(torch.float8_e5m2), x_scale, w_scale, bias)


def torch_scaled_mm(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
    if x.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        raise Unsupported("this GPU has no float8 tensor cores")
    x, w, x_scale, w_scale, bias = (t.contiguous() for t in (x, w, x_scale, w_scale, bias))
    return torch._scaled_mm(x, w.T, x_scale, w_scale.view(1, -1), bias, out_dtype=bias.dtype)


def factors(make: Maker, dtype: torch.dtype, group: int | None = None) -> tuple[Tensor, ...]:
    x, x_scale = quantize(torch.randn(make.cut((32, 512))), dtype, group)
    w, w_scale = quantize(torch.randn(make.cut((48, 512))) * 0.04, dtype, group)
    return *(t.to(make.device) for t in (x, w, x_scale, w_scale)), make.randn(48, scale=0.1, grad=False)


def weight_only(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    return x @ dequantize(w, scale).T


# The weight is rounded to the dtype of x on its way to the tensor cores.
dequantized_in_registers = by_hand(
    lambda x, w, scale: mma(x, dequantize(w, scale).T, x.dtype).to(x.dtype),
    lambda dy, x, w, scale: (mma(dy, dequantize(w, scale), x.dtype).to(x.dtype), None, None),
)


def with_int8_weight(make: Maker) -> tuple[Tensor, ...]:
    w, scale = quantize(torch.randn(make.cut((48, 512))) * 0.04, torch.int8, GROUP)
    return make.randn(16, 512), w.to(make.device), make.leaf(scale, grad=False)


INT8, FLOAT8 = partial(factors, dtype=torch.int8), partial(factors, dtype=FP8)
BLOCK_SCALED = partial(factors, dtype=FP8, group=GROUP)

CORRECT = [
    case("int8 product", scaled_in_the_epilogue, scaled_linear, INT8, (F32, *HALVES)),
    case("int8 weight, dequantized", dequantized_in_registers, weight_only, with_int8_weight, HALVES),
    case("float8 product", scaled_in_the_epilogue, scaled_linear, FLOAT8, (F32, *HALVES)),
    case("block-scaled float8 product", scaled_in_the_epilogue, scaled_linear, BLOCK_SCALED, HALVES),
    case("torch's float8 product", torch_scaled_mm, scaled_linear, FLOAT8, (torch.bfloat16,)),
]

BUGS = [
    case(
        "int8 sums saturate at 16 bits",
        partial(scaled_in_the_epilogue, limit=2**15),
        scaled_linear,
        INT8,
        HALVES,
    ),
    case(
        "int8 weight read as unsigned",
        lambda x, w, scale: dequantized_in_registers(x, w.view(torch.uint8), scale),
        weight_only,
        with_int8_weight,
        HALVES,
    ),
    case("float8 blocks share one scale", first_groups_scale, scaled_linear, BLOCK_SCALED, HALVES),
    case("e4m3 read as e5m2", weight_read_as_e5m2, scaled_linear, FLOAT8, HALVES),
]
