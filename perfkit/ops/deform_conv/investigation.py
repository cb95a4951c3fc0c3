"""The Op, and the cases to sweep it on."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.cases import Case
from perfkit.kernel.source import INCLUDE_FOLDER
from perfkit.op import Op
from perfkit.ops.deform_conv.dropin import deform_conv2d, pair
from perfkit.ops.deform_conv.paddle import translate
from perfkit.ops.deform_conv.peer import torchvision_deform_conv2d
from perfkit.ops.deform_conv.versions import VERSIONS
from perfkit.plumbing.files import shipped_folder
from perfkit.sweep.axes import Axis, doubling, grid


def make_inputs(
    x: Sequence[int],
    out_channels: int,
    dtype: torch.dtype,
    device: torch.device,
    offset_groups: int = 1,
    offset_px: float = 1.0,
    kernel: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    mask: bool = True,
    bias: bool = False,
) -> tuple[Any, ...]:
    """Return random arguments. Offsets have a standard deviation of `offset_px` pixels, and the mask is in [0, 1)."""
    if len(x) != 4:
        raise ValueError(f"x is [batch, channels, height, width], not {list(x)}.")
    sides = pair("kernel", kernel)
    steps = pair("stride", stride), pair("padding", padding), pair("dilation", dilation)
    out_size = [
        max(0, (size + 2 * pad - spread * (side - 1) - 1) // step + 1)
        for size, side, step, pad, spread in zip(x[2:], sides, *steps, strict=True)
    ]
    points, terms = offset_groups * math.prod(sides), (x[1] // groups, *sides)

    def draw(*shape: int, scale: float = 1.0, sample: Any = torch.randn) -> Tensor:
        values = sample(shape, dtype=torch.promote_types(dtype, torch.float32), device=device)
        return values.mul_(scale).to(dtype).requires_grad_()

    return (
        draw(*x),
        draw(x[0], 2 * points, *out_size, scale=offset_px),
        draw(out_channels, *terms, scale=max(1, math.prod(terms)) ** -0.5),
        draw(out_channels) if bias else None,
        *steps,
        draw(x[0], points, *out_size, sample=torch.rand) if mask else None,
    )


def _cases(*rows: tuple[list[int], int, int]) -> list[Case]:
    return [
        {"x": x, "out_channels": outs, "offset_groups": groups, "offset_px": 1.0} for x, outs, groups in rows
    ]


MODELS = _cases(
    ([6, 512, 19, 34], 256, 1),
    ([6, 128, 76, 136], 128, 1),
    ([6, 256, 38, 68], 256, 1),
    ([6, 64, 152, 272], 64, 1),
    ([6, 128, 76, 136], 64, 1),
    ([6, 256, 38, 68], 64, 1),
    ([6, 256, 38, 68], 128, 1),
    ([4, 64, 32, 32], 64, 8),
    ([4, 64, 16, 16], 64, 8),
    ([4, 64, 64, 64], 64, 8),
)

# Layers of detection backbones and heads on an 800 × 1344 image, and of video alignment on 720p and 180p frames.
OTHERS = _cases(
    ([2, 128, 100, 168], 128, 1),
    ([2, 256, 50, 84], 256, 1),
    ([2, 512, 25, 42], 512, 1),
    ([1, 256, 100, 168], 256, 1),
    ([1, 512, 38, 63], 512, 4),
    ([2, 256, 13, 21], 256, 1),
    ([1, 128, 180, 320], 64, 16),
    ([1, 128, 64, 112], 128, 8),
    ([2, 128, 45, 80], 128, 16),
    ([1, 384, 60, 107], 192, 12),
)
OTHERS = [{**case, "dtype": "float16"} for case in OTHERS]

OP = Op(
    "deform_conv",
    inputs=make_inputs,
    reference=torchvision_deform_conv2d,
    variants=VERSIONS,
    peers={"torchvision": torchvision_deform_conv2d},
    cases=[{**case, "label": f"case {number}"} for number, case in enumerate(MODELS)],
    dtypes=("float16", "float32"),
    backward_reads=lambda *args: args,
    small_cases=_cases(([1, 32, 1, 70], 16, 2)),
    sources=[INCLUDE_FOLDER],  # every kernel gets perfkit.cuh without including it
    recorded=shipped_folder("data") / "deform_conv" / "results.json",
    translate=translate,
    watch=[deform_conv2d, "torchvision.ops.deform_conv2d"],
)

FIRST, SECOND, _, FUSED, _, LAST = VERSIONS
PEER = "torchvision"


def plain_conv(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.conv2d(x, weight, padding=1)


# The practical limit: the same products with no sampling, by cuDNN.
PLAIN = Op(
    "plain_conv",
    inputs=lambda dtype, device, **case: make_inputs(**case, dtype=dtype, device=device)[0:3:2],
    reference=plain_conv,
    variants={"cuDNN": plain_conv},
    peers={},
    cases=OP.cases,
    dtypes=("float16",),
    recorded=shipped_folder("data") / "deform_conv" / "plain.json",
)

# The recorder also runs the sweeps in FURTHER, for the notebook and its explorer. Each is cases and variants.
WIDTHS = grid({**_cases(([1, 16, 16, 8], 16, 1))[0], "dtype": "float16"}, Axis(("x[3]",), doubling(8, 2048)))
OFFSETS = grid({**MODELS[2], "dtype": "float16"}, Axis(("offset_px",), (0, 0.5, 1, 2, 4, 8, 16)))
_BFLOAT16 = [{**OP.cases[number], "dtype": "bfloat16"} for number in (2, 9)]
FURTHER = [
    (OTHERS, [LAST, PEER]),
    (WIDTHS, [FIRST, SECOND, PEER]),
    (OFFSETS, [FUSED, LAST, PEER]),
    (_BFLOAT16, [FUSED, LAST]),
]
