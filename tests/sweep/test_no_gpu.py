"""A case that is too large for the emulator is made smaller, and still finds the bugs that it was chosen for."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk

DOUBLE = pk.Kernel(
    "__global__ void twice(const float* x, float* y) { int i = pk::thread_index(); y[i] = 2 * x[i]; }",
    "twice",
)


def forgets_the_tail(x):
    y = torch.zeros_like(x)
    DOUBLE(x, y, grid=x.numel() // 256, block=256)
    return y


def swept(variant, rows, cols):
    def inputs(rows, cols, dtype, device):
        return (torch.randn(rows, cols, dtype=dtype, device=device),)

    cases = [{"rows": rows, "cols": cols}]
    op = pk.Op("twice", inputs, lambda x: 2 * x, {"mine": variant}, cases, recorded="not yet.json")
    return pk.sweep(op, progress=False)


pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="cases are made smaller only with no GPU")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "cols"), [(1025, 1025), (2049, 4097), (1000, 1000)])
def test_a_tail_bug_is_found_on_the_smaller_case(rows, cols):
    assert swept(forgets_the_tail, rows, cols).rows[0].status == "wrong"


@given(st.integers(300, 10**5), st.integers(300, 10**5))
def test_a_size_keeps_its_alignment_up_to_a_warp(rows, cols):
    case = swept(lambda x: x + x, rows, cols).rows[0].case
    assert case["rows"] * case["cols"] <= 2**14
    assert [math.gcd(case[key], 32) for key in ("rows", "cols")] == [math.gcd(rows, 32), math.gcd(cols, 32)]
