"""Calls of torch and cuBLAS that have nothing to mend, and so must get no finding."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8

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
