"""The cases that run the kernels of triton_kernels.py."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import F32, HALVES, Case, Function, Maker
from corpus.llm import attention, layers


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def gate_and_up(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(12, 344, scale=2), make.randn(12, 344)


# For each launcher, its reference and its inputs. No size is a whole number of blocks.
PROBLEMS: dict[str, tuple[Function, Function]] = {
    "rms_norm": (layers.rms_norm, layers.hidden_states),
    "attention": (attention.attention, partial(attention.qkv, tokens=(80, 80), grad=False)),
    "swiglu": (swiglu, gate_and_up),
}


def triton_case(name: str, launcher: str, **bug: bool) -> Case:
    def build() -> Function:
        from corpus.llm import triton_kernels  # late, since Triton is optional

        return getattr(triton_kernels, launcher)(**bug)

    return Case(name, build, *PROBLEMS[launcher], (F32, *HALVES), needs="triton")


CORRECT = [
    triton_case("Triton RMSNorm", "rms_norm"),
    triton_case("Triton attention", "attention"),
    triton_case("Triton SwiGLU", "swiglu"),
]

BUGS = [
    triton_case("Triton RMSNorm divides by the block size", "rms_norm", divides_by_block=True),
    triton_case("Triton attention attends to padding", "attention", masks_padding=False),
    triton_case("Triton SwiGLU backward lacks a term", "swiglu", product_rule=False),
]
