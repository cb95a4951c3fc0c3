"""Calls of torch and cuBLAS that have nothing to mend, and so must get no finding."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int32, int64

from perfkit.device.tf32 import float32_as

Make = Callable[[torch.device], Callable[[], object]]


def on(fn: Callable[..., object], dtype: torch.dtype, *shapes: int | tuple[int, ...]) -> Make:
    """Return a maker of the call of `fn` on a seeded tensor of each shape."""

    def make(device: torch.device) -> Callable[[], object]:
        randn = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        return partial(fn, *(randn(shape).to(dtype) for shape in shapes))

    return make


def where(device: torch.device) -> Callable[[], object]:
    x, y = torch.randn(2, 2**24, device=device, generator=torch.Generator(device).manual_seed(0))
    return partial(torch.where, x > 0, x, y)


def tf32_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with float32_as("tf32"):
        return a @ b


SQUARE = (4096, 4096)
CALLS: dict[str, Make] = {
    "add, float32, 2^26": on(torch.add, float32, 2**26, 2**26),
    "add, float32, 1,000": on(torch.add, float32, 1000, 1000),
    "add, int8, 2^26": on(torch.add, int8, 2**26, 2**26),
    "mul by a scalar, bfloat16, 2^26": on(lambda x: x * 2, bfloat16, 2**26),
    "relu, float32, 100,000": on(torch.relu, float32, 100_000),
    "gelu, bfloat16, 2^25": on(F.gelu, bfloat16, 2**25),
    "sigmoid, float32, 2^20": on(torch.sigmoid, float32, 2**20),
    "exp, float64, 2^24": on(torch.exp, float64, 2**24),
    "sin, float32, 2^25": on(torch.sin, float32, 2**25),
    "where, float32, 2^24": where,
    "comparison, float32, 2^25": on(torch.gt, float32, 2**25, 2**25),
    "cast to bfloat16, float32, 2^26": on(lambda x: x.to(bfloat16), float32, 2**26),
    "add in place, float32, 2^22": on(torch.Tensor.add_, float32, 2**22, 2**22),
    "fill, float32, 2^26": on(lambda x: x.fill_(1), float32, 2**26),
    "bias add, bfloat16, 8192 x 4096": on(torch.add, bfloat16, (8192, 4096), 4096),
    "product, float32, 4096^3": on(torch.mm, float32, SQUARE, SQUARE),
    "product, float64, 4096^3": on(torch.mm, float64, SQUARE, SQUARE),
    "product, float16, 4096^3": on(torch.mm, float16, SQUARE, SQUARE),
    "product, bfloat16, 4096^3": on(torch.mm, bfloat16, SQUARE, SQUARE),
    "product, bfloat16, 8192^3": on(torch.mm, bfloat16, (8192, 8192), (8192, 8192)),
    "batched product, bfloat16, 64 x 1024^3": on(torch.bmm, bfloat16, (64, 1024, 1024), (64, 1024, 1024)),
    "tall product, float16, 65536 x 1024 x 1024": on(torch.mm, float16, (65536, 1024), (1024, 1024)),
}

# These were chosen without sight of the rules. Do not tune a rule on them.
HELD_OUT_CALLS: dict[str, Make] = {
    "neg, float32, 7": on(torch.neg, float32, 7),
    "tanh, float16, 4,099": on(torch.tanh, float16, 4099),
    "sub, float64, 333,333": on(torch.sub, float64, 333_333, 333_333),
    "silu, float16, 50,000,017": on(F.silu, float16, 50_000_017),
    "div, float32, 12,345,679": on(torch.div, float32, 12_345_679, 12_345_679),
    "erf, float32, 3 x 2^23": on(torch.erf, float32, 3 * 2**23),
    "softplus, bfloat16, 2^24": on(F.softplus, bfloat16, 2**24),
    "clamp, int32, 2^25": on(lambda x: x.clamp(-1, 1), int32, 2**25),
    "xor, int64, 10^7": on(torch.bitwise_xor, int64, 10**7, 10**7),
    "addcmul, bfloat16, 2^25": on(torch.addcmul, bfloat16, 2**25, 2**25, 2**25),
    "cast to float32, float16, 30,000,001": on(lambda x: x.float(), float16, 30_000_001),
    "scale by row, float32, 10000 x 3001": on(torch.mul, float32, (10000, 3001), (10000, 1)),
    "add by channel, float16, 64 x 256 x 56 x 56": on(torch.add, float16, (64, 256, 56, 56), (256, 1, 1)),
    "outer maximum, float32, 5000 x 5000": on(torch.maximum, float32, (5000, 1), (1, 5000)),
    "product, float16, 2048^3": on(torch.mm, float16, (2048, 2048), (2048, 2048)),
    "product, float32, 3000^3": on(torch.mm, float32, (3000, 3000), (3000, 3000)),
    "product, TF32, 4096^3": on(tf32_product, float32, SQUARE, SQUARE),
    "A^T B, bfloat16, 6144^3": on(lambda a, b: a.T @ b, bfloat16, (6144, 6144), (6144, 6144)),
    "A B^T, float64, 2560^3": on(lambda a, b: a @ b.T, float64, (2560, 2560), (2560, 2560)),
    "linear with a bias, bfloat16, 4096 x 5120 x 13824": on(
        F.linear, bfloat16, (4096, 5120), (13824, 5120), 13824
    ),
    "linear with a bias, float16, 3000^3": on(F.linear, float16, (3000, 3000), (3000, 3000), 3000),
}
