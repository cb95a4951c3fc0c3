"""The references and inputs for the Triton kernels, which are imported only when a case is built."""

from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import Case, Function, Maker
from corpus.held_out import layers, losses, quantized
from corpus.held_out.common import DTYPES, single


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def rope_inputs(make: Maker) -> tuple[Tensor, ...]:
    angles = torch.arange(700.0, 727)[:, None] * 5e5 ** (-torch.arange(32) / 32)
    return make.randn(3, 27, 64), single(make, angles.cos()), single(make, angles.sin())


LAUNCHERS: dict[str, tuple[Function, Function]] = {
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, layers.EPS),
        lambda make: layers.affine_stream(make, tokens=6, width=384, shift=0.5)[1:],
    ),
    "token_losses": (losses.plain_token_losses, partial(losses.labelled, tokens=8)),
    "int4": (quantized.plain_int4, partial(quantized.int4_inputs, depth=256)),
    "decode": (
        lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
        lambda make: tuple(make.randn(3, tokens, 64, grad=False) for tokens in (1, 390, 390)),
    ),
    "rope": (plain_rope, rope_inputs),
    # These are logits of about ±12, divided by a sampling temperature of 0.1.
    "softmax": (lambda x: x.softmax(-1), lambda make: (make.randn(8, 900, scale=40, grad=False),)),
}


def launching(name: str, launcher: str, **bug: bool) -> Case:
    def build() -> Function:
        return partial(getattr(import_module("corpus.held_out.triton_kernels"), launcher), **bug)

    return Case(name, build, *LAUNCHERS[launcher], DTYPES, needs="triton")


CORRECT = [
    launching("Triton LayerNorm", "layer_norm"),
    launching("Triton online cross-entropy", "token_losses"),
    launching("Triton int4 product", "int4"),
    launching("Triton split-KV decoding", "decode"),
    launching("Triton RoPE", "rope"),
    launching("Triton sampling softmax", "softmax"),
]

BUGS = [
    launching("Triton LayerNorm counts padding in the variance", "layer_norm", masks=False),
    launching("Triton cross-entropy keeps a stale sum", "token_losses", rescales=False),
    launching("Triton int4 product stays on the first group", "int4", advances=False),
    launching("Triton decoding omits the ragged split", "decode", rounds_up=False),
    launching("Triton RoPE reads the half that it has turned", "rope", reloads=True),
    launching("Triton softmax does not subtract the maximum", "softmax", shifts=False),
]
