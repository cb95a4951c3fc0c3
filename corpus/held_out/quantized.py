"""Products with quantized factors. Weights are [inputs, outputs], and each reference dequantizes them first."""

from typing import Any

import torch
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, blocks, integers, single, with_backward
from corpus.llm.attention import mma

GROUP = 64
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def nibbles(packed: Tensor) -> Tensor:
    """Unpack two inputs from each byte, the low nibble first."""
    return torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1)


def plain_int4(x: Tensor, packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    levels = nibbles(packed).int() - zeros.repeat_interleave(GROUP, 0)
    return x @ (levels * scales.repeat_interleave(GROUP, 0))


def int4(x: Tensor, packed: Tensor, zeros: Tensor, scales: Tensor, low_first: bool = True) -> Tensor:
    """Multiply by the integers, and apply each group's zero point and scale to its float32 sum."""
    levels, acc = nibbles(packed if low_first else packed << 4 | packed >> 4), wide(x).new_zeros(())
    for part, zero, scale in zip(blocks(len(levels), GROUP), zeros, scales, strict=True):
        acc = acc + (mma(x[:, part], levels[part], x.dtype) - wide(x[:, part]).sum(1, True) * zero) * scale
    return acc.to(x.dtype)


def int4_inputs(make: Maker, tokens: int = 12, depth: int = 384, outputs: int = 56) -> tuple[Tensor, ...]:
    packed = integers(make, 256, depth // 2, outputs, dtype=torch.uint8)
    zeros = integers(make, 4, depth // GROUP, outputs, dtype=torch.int32) + 6
    scales = make.leaf(0.005 + 0.005 * torch.rand(zeros.shape), grad=False)
    return make.randn(tokens, depth, grad=False), packed, zeros, scales


def mxfp4_weight(codes: Tensor, exponents: Tensor, like: Tensor) -> Tensor:
    values = like.new_tensor([*E2M1, *(-value for value in E2M1)])[nibbles(codes).long()]
    return values * torch.exp2(exponents.to(like.dtype) - 127).repeat_interleave(32, 0)


def plain_adapted(x: Tensor, a: Tensor, b: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
    return x @ (mxfp4_weight(codes, exponents, x) + 2 * a @ b)


@with_backward
def adapted(x: Tensor, a: Tensor, b: Tensor, codes: Tensor, exponents: Tensor) -> Any:
    """Add a LoRA adapter to a frozen MXFP4 weight. The base product is stored before the adapter joins it."""
    dtype, w = x.dtype, mxfp4_weight(codes, exponents, x)
    low = mma(x, a, dtype)

    def backward(dy: Tensor) -> tuple[Tensor, ...]:
        dlow = 2 * mma(dy, b.T, dtype)
        dx = mma(dy, w.T, dtype).to(dtype) + mma(dlow, a.T, dtype)
        return dx, mma(x.T, dlow, dtype), 2 * mma(low.T, dy, dtype)

    return (mma(x, w, dtype).to(dtype) + 2 * mma(low, b, dtype)).to(dtype), backward


def adapter_inputs(make: Maker) -> tuple[Tensor, ...]:
    codes, exponents = (
        integers(make, 256, 96, 80, dtype=torch.uint8),
        integers(make, 3, 6, 80, dtype=torch.uint8),
    )
    a, b = make.randn(192, 8, scale=0.07), make.randn(8, 80, scale=0.02)
    return make.randn(24, 192), a, b, codes, exponents + 119


def plain_asymmetric(
    bias: Tensor, x: Tensor, zero: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor
) -> Tensor:
    return (((x.int() - zero) * x_scale) @ (w * w_scale) + bias).to(bias.dtype)


def asymmetric(bias: Tensor, x: Tensor, zero: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    """Take the activations' zero point out in the epilogue. float64 stands in for exact int32 sums."""
    sums = x.double() @ w.double() - zero * w.sum(0)
    return (sums.to(x_scale.dtype) * x_scale * w_scale + bias).to(bias.dtype)


def asymmetric_inputs(make: Maker) -> tuple[Tensor, ...]:
    x, w = ((torch.randn(shape) * 35).round().clamp(-128, 127).char() for shape in [(20, 640), (640, 40)])
    x_scale, w_scale = (
        single(make, 0.02 + 0.02 * torch.rand(20, 1)),
        single(make, 5e-4 * (1 + torch.rand(40))),
    )
    zero = integers(make, 80, 20, 1, dtype=torch.int32) - 60
    return make.randn(40, grad=False), x.to(make.device), zero, x_scale, w.to(make.device), w_scale


def plain_tiled_fp8(bias: Tensor, x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    x_scale = x_scale.repeat_interleave(128, 1)[:, : len(w)]
    w_scale = w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w), : len(bias)]
    return ((x.to(x_scale.dtype) * x_scale) @ (w.to(w_scale.dtype) * w_scale) + bias).to(bias.dtype)


def tiled_fp8(
    bias: Tensor, x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, rounds_up: bool = True
) -> Tensor:
    """The weight has a scale for each 128 × 128 tile. Rounded down, the count of tiles omits the ragged one."""
    tile = torch.arange(len(bias), device=w.device) // 128
    tile, acc = tile if rounds_up else tile.clamp(max=len(bias) // 128 - 1), wide(bias)
    for index, part in enumerate(blocks(len(w), 128)):
        acc = acc + mma(x[:, part], w[part], acc.dtype) * (x_scale[:, index, None] * w_scale[index, tile])
    return acc.to(bias.dtype)


def fp8_inputs(make: Maker) -> tuple[Tensor, ...]:
    shapes, fp8 = [(10, 320), (320, 160)], torch.float8_e4m3fn
    x, w = ((torch.randn(shape) * 110).clamp(-448, 448).to(make.device, fp8) for shape in shapes)
    x_scale, w_scale = (
        single(make, 0.01 * (1 + torch.rand(10, 3))),
        single(make, 3e-4 * (1 + torch.rand(3, 2))),
    )
    return make.randn(160, scale=0.1, grad=False), x, x_scale, w, w_scale


def plain_dynamic(x: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    step = wide(x).abs().amax(1, True) / 127
    return (((x / step).round() * step) @ (w * w_scale)).to(x.dtype)


def dynamic(x: Tensor, w: Tensor, w_scale: Tensor, truncates: bool = False) -> Tensor:
    """Quantize each token to int8 on the fly. A plain cast to an integer truncates."""
    step = wide(x).abs().amax(1, True) / 127
    levels = (x / step).char() if truncates else (x / step).round().char()
    return ((levels.double() @ w.double()).to(step.dtype) * (step * w_scale)).to(x.dtype)


INT4, FP8 = Problem(int4, plain_int4, int4_inputs), Problem(tiled_fp8, plain_tiled_fp8, fp8_inputs)
DYNAMIC = Problem(dynamic, plain_dynamic, lambda m: (m.randn(8, 640, grad=False), *asymmetric_inputs(m)[4:]))

CORRECT = [
    INT4.case("int4 product with zero points"),
    INT4.on(tokens=1, depth=2048, outputs=32).case("int4 product with zero points, one token"),
    Problem(adapted, plain_adapted, adapter_inputs).case("LoRA on an MXFP4 weight"),
    Problem(asymmetric, plain_asymmetric, asymmetric_inputs).case("asymmetric int8 product"),
    FP8.case("float8 product with ragged scale tiles"),
    DYNAMIC.case("int8 product with dynamic quantization"),
]

BUGS = [
    INT4.case("int4 nibbles in the wrong order", low_first=False),
    FP8.case("ragged float8 tile takes its neighbour's scale", rounds_up=False),
    DYNAMIC.case("dynamic quantization truncates", truncates=True),
]
