"""The sets of cases that are scored apart, and how to check one case."""

import os
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from corpus import check_cases, held_out, llm
from corpus.check_cases import BF16, Case, Maker, Unsupported
from perfkit.checking import Check, check


class Suite(NamedTuple):
    correct: list[Case]
    bugs: list[Case]


# The benchmark and the tests take every suite that is listed here.
SUITES = {
    "basic": Suite(check_cases.CORRECT, check_cases.NUMERIC_BUGS + check_cases.CONVENTION_BUGS),
    "LLM kernels, development": Suite(llm.CORRECT, llm.BUGS),
    "LLM kernels, held out": Suite(held_out.CORRECT, held_out.BUGS),
}


def inputs(case: Case, dtype: torch.dtype, device: str, seed: int, small: bool = False) -> Any:
    torch.manual_seed(seed)
    return case.inputs(Maker(dtype, device, small))


def check_case(case: Case, dtype: torch.dtype, device: str, seed: int = 0) -> Check:
    """Return the result of `check` on one case, or raise `Unsupported` if the device cannot run it."""
    if case.needs == "gpu" and device == "cpu":
        raise Unsupported("needs a GPU")
    if case.needs == "triton":
        _require_triton(dtype, device)
    args = inputs(case, dtype, device, seed)
    return check(case.build(), case.reference, args, inplace=case.inplace, seed=seed)


def _require_triton(dtype: torch.dtype, device: str) -> None:
    if not find_spec("triton"):
        raise Unsupported("needs Triton")
    if device == "cpu" and dtype == BF16:
        raise Unsupported("needs a GPU, since Triton's interpreter is wrong in bfloat16")
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unsupported("needs a GPU, or a process that starts with TRITON_INTERPRET=1")
