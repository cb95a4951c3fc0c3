"""Sweeps that do one half of the work: they check and do not time, or time and do not check."""

import pytest
import torch

import perfkit as pk
from perfkit.ops import lerp
from perfkit.sweep import plan
from perfkit.sweep.request import finish


def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device, requires_grad=True),)


def make_op(**more):
    variants = {"right": lambda x: x + x, "wrong": lambda x: x * 2.1}
    return pk.Op("double", inputs, lambda x: x * 2, variants, [{"n": 8}], **more)


def run(op, **options):
    return finish(plan(op, device="cpu", **options), progress=False)


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_untimed_sweep_gives_verdicts_and_no_times(isolate):
    results = run(make_op(), timed=False, isolate=isolate)
    assert [row.status for row in results.rows] == ["ok", "wrong", "ok"]
    assert not results.timed
    assert "nothing was timed" in results.provenance


def test_untimed_rows_are_reused_only_by_untimed_sweeps():
    op, known = make_op(), {}
    run(op, timed=False, known=known)
    assert not plan(op, device="cpu", timed=False, known=known).to_measure()
    assert all(row.timings for row in run(op, known=known).rows)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing is emulated unasked")
def test_an_untimed_sweep_runs_the_kernel_in_the_emulator_though_it_is_recorded():
    sweep = plan(lerp.OP, lerp.OP.small_cases[:1], dtypes=["float32"], variants=["v0 original"], timed=False)
    results = finish(sweep, progress=False)
    assert (results.emulated, results.passed, results.timed) == (True, True, False)
