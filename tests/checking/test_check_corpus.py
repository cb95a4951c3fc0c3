"""No correct implementation is rejected, and no planted bug passes."""

import pytest
import torch

from corpus import check_cases as cases
from corpus import check_ops as ops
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
