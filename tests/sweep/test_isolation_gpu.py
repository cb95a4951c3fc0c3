"""What benchmarks/survival.py does not show: the compilers in a worker, and a worker behind an executor."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import perfkit as pk

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.mark.gpu
def test_launched_triton_and_compiled_functions_reach_a_worker_and_compiling_is_not_a_hang():
    @triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
    @triton.jit
    def twice(x, y):
        tl.store(y + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))

    def by_triton(x):
        y = torch.empty(x.shape, device=x.device)
        twice[(1,)](x.contiguous(), y)
        return y

    def inputs(n, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device),)

    by_triton(torch.ones(64, device="cuda"))
    peers = {"compiled": torch.compile(lambda x: x + x)}
    op = pk.Op(
        "twice", inputs, lambda x: 2 * x, {"triton": by_triton}, [{"n": 64}, {"n": 2**40}], peers=peers
    )
    with ThreadPoolExecutor(2) as executor:
        rows = pk.sweep(op, isolate=True, timeout_s=5, executor=executor, progress=False).rows
    assert [(row.status, row.message[:7]) for row in rows] == [("ok", "")] * 2 + [("crashed", "Refused")] * 2
    assert {row.gpu for row in rows} == {torch.cuda.get_device_name()}
    assert rows[0].timings["forward"].method == "cupti"
