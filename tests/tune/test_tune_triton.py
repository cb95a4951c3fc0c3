"""`pk.tune` on a Triton kernel."""

import pytest
import torch

import perfkit as pk

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.mark.gpu
def test_triton_with_a_backward_pass():
    @triton.jit
    def kernel(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)

    def launch(x, block, warps):
        y = x.new_empty(x.shape)
        kernel[(triton.cdiv(len(x), block),)](x.contiguous(), y, len(x), BLOCK=block, num_warps=warps)
        return y

    def fn(x, block, warps):
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return launch(x, block, warps)

            @staticmethod
            def backward(ctx, dy):
                return launch(dy, block, warps)

        return Twice.apply(x)

    def inputs(n, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device, requires_grad=True),)

    op = pk.Op("twice", inputs, lambda x: 2 * x, {"triton": fn}, [{"n": 2**22}], peers={})
    # A block of 100 is no power of two, and 64 warps are more than a launch takes.
    tuning = pk.tune(op, {"block": [8, 100, 1024], "warps": [4, 64]}, progress=False)
    assert tuning.winner == {"block": 1024, "warps": 4}, tuning
    assert tuning.df.status.tolist() == ["ok", "crashed", "crashed", "crashed", "ok", "crashed"], tuning
    assert set(tuning.results.rows[4].timings) == {"forward", "backward"}
