"""The planted bottlenecks: each twin computes what its slow call does."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

pytest.importorskip("triton")

from corpus.bottlenecks import clean, development, held_out

SETS = {"development": development.CASES, "held_out": held_out.CASES}
CLEAN = clean.CALLS | clean.HELD_OUT_CALLS
CASES = [pytest.param(case, id=f"{name}-{case.name}") for name, cases in SETS.items() for case in cases]


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_three_cases_of_each_kind(name):
    assert list(Counter(case.kind for case in SETS[name]).values()) == [3] * 8


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_twins_agree(case, device):
    if "triton" in case.name and device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("runs in Triton's interpreter, in a process of its own")
    slow, mended = case.make(torch.device(device), device == "cpu")
    expected = slow().clone()
    assert expected.any()
    # The slow call runs again, since a profiler repeats it.
    for call in (mended, slow):
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_triton_twins_agree_in_the_interpreter():
    # Triton reads this variable when it is imported, and its interpreter alters it for good.
    env = os.environ | {"TRITON_INTERPRET": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "triton and emulator",
        __file__,
    ]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " skipped" not in run.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", CLEAN)
def test_the_clean_calls_run(name):
    CLEAN[name](torch.device("cuda"))()
    torch.cuda.synchronize()
