"""No correct implementation is rejected, and no planted bug passes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from corpus import check_cases as cases
from corpus import check_ops as ops
from corpus.suites import SUITES, check_case
from perfkit.checking import check

pytestmark = pytest.mark.slow

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def cases_in(group):
    params = [pytest.param(c, d, id=f"{c.name}-{str(d)[6:]}") for c in group for d in c.dtypes]
    return pytest.mark.parametrize(("case", "dtype"), params)


def checks(case, dtype, device):
    # A calling-convention bug does not depend on the values, and a million elements take seconds: for those,
    # each dtype has one seed of its own.
    once = case in cases.CONVENTION_BUGS or case.name == "one wrong element"
    for seed in [cases.ALL.index(dtype)] if once else range(3):
        torch.manual_seed(seed)
        yield check(case.build(), case.reference, case.inputs(cases.Maker(dtype, device)), seed=seed)


@DEVICES
@cases_in(cases.CORRECT)
def test_a_correct_implementation_passes(case, dtype, device):
    for result in checks(case, dtype, device):
        assert result
        assert result.worst <= 1


@DEVICES
@cases_in(cases.NUMERIC_BUGS + cases.CONVENTION_BUGS)
def test_a_planted_bug_fails_and_is_named(case, dtype, device):
    for result in checks(case, dtype, device):
        assert not result
        assert result.worst > 1
        assert case.says in " ".join(result.failures)


@DEVICES
def test_torchs_own_ops_pass_or_are_shown_to_be_imprecise(device):
    verdicts = []
    for name, (op, _) in ops.OPS.items():
        for dtype in cases.ALL:
            args = ops.arguments(name, dtype, device)
            verdicts.append(result := check(op, op, args))
            assert result or ops.explain(name, args), f"{name} in {dtype}: {result}"
    assert len(ops.OPS) >= 40
    assert sum(map(bool, verdicts)) >= 0.95 * len(verdicts)


LLM_SUITES = [suite for suite in SUITES.values() if suite.correct is not cases.CORRECT]
# The checker gets these wrong, by case and dtype.
KNOWN_WRONG = {
    "AdamW without bias correction": (
        (cases.BF16,),
        "3% of one update is less than the parameter's rounding",
    ),
    "Muon's orthogonalization": (
        cases.HALVES,
        "five steps of stored intermediates cost more than the budget allows for them, about one rounding",
    ),
    "dynamic quantization truncates": (
        (cases.BF16,),
        "rounding an input can change its int8 level, and the budget for those jumps covers the truncation",
    ),
}


def llm_cases():
    for suite in LLM_SUITES:
        for case in suite.correct + suite.bugs:
            dtypes, reason = KNOWN_WRONG.get(case.name, ((), ""))
            for dtype in case.dtypes:
                marks = [pytest.mark.xfail(reason=reason, raises=AssertionError)] if dtype in dtypes else []
                name = f"{case.name}-{str(dtype)[6:]}"
                yield pytest.param(case, dtype, case in suite.correct, marks=marks, id=name)


@DEVICES
@pytest.mark.parametrize(("case", "dtype", "correct"), list(llm_cases()))
def test_an_llm_kernel_gets_the_right_verdict(case, dtype, correct, device):
    # On a CPU each dtype has one seed of its own, to keep the test short. The benchmark takes more.
    for seed in [cases.ALL.index(dtype)] if device == "cpu" else range(3):
        try:
            result = check_case(case, dtype, device, seed)
        except cases.Unsupported as reason:
            pytest.skip(str(reason))
        assert result.passed == correct, result


def test_the_triton_kernels_get_the_right_verdicts_and_hints_in_the_interpreter():
    pytest.importorskip("triton")
    # Triton reads this variable when it is imported, and its interpreter alters it for good.
    env = os.environ | {"TRITON_INTERPRET": "1"}
    files = [__file__, str(Path(__file__).with_name("test_check_hints.py"))]
    chosen = "Triton and cpu and float16 and not bfloat16 and not interpreter"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " skipped" not in run.stdout
