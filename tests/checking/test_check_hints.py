"""A hint is true of the bug that it is given for, and a pattern that is there gets its hint."""

from dataclasses import replace

import pytest
import torch
from torchvision.ops import deform_conv2d

from corpus import check_cases, held_out, llm
from corpus.check_cases import ALL, Unsupported, double
from corpus.hints import BUGS_WITH_HINTS, TRUE_OF, grade, hints_in
from corpus.suites import check_case
from perfkit.checking import Judge, check
from perfkit.checking.diagnosis import diagnose

BUGS = {bug.name: bug for bugs in BUGS_WITH_HINTS.values() for bug in bugs}

# Silence is never wrong, so these must be said. The basic cases have theirs in `Case.says`.
MUST_SAY = {
    "attention dq 5% off": "constant factor, 1.05",
    "mean counts ignored tokens": "constant factor, 0.83",
    "gradient where the truth is zero": "The right result is zero",
    "product with a narrow accumulator": "check it in float32 too",
    "factors cut to TF32": 'budget="tf32"',
    "result kept in bfloat16": "every value is a bfloat16 number",
    "grid rounded down": "as if never written. Only the tail is wrong, the last 232 of 1,000",
    "second half negated": "the last 24 of 48 of dimension 1.",
    "elements shifted by one": "in the wrong places",
    "one added": "plus a constant, 1",
    "division by zero": "In 10 of 1,000 elements it has inf",
    "sum stored before the division": "overflows",
    "missing barrier": "of the values.",
}


def runs():
    for bug in BUGS.values():
        # Its million elements take seconds, and its hint does not depend on the dtype.
        for dtype in bug.dtypes[-1:] if bug.name == "one wrong element" else bug.dtypes:
            yield pytest.param(bug, dtype, id=f"{bug.name}-{str(dtype)[6:]}")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("bug", "dtype"), list(runs()))
def test_every_hint_is_true_of_its_bug(bug, dtype, device):
    try:
        result = check_case(bug, dtype, device, seed=ALL.index(dtype))
    except Unsupported as reason:
        pytest.skip(str(reason))
    assert hints_in(result) <= TRUE_OF[bug.name], result
    assert MUST_SAY.get(bug.name, "") in " ".join(result.failures)


def test_every_planted_bug_has_its_true_hints():
    planted = check_cases.NUMERIC_BUGS + check_cases.CONVENTION_BUGS + llm.BUGS + held_out.BUGS
    assert {bug.name for bug in planted} | set(MUST_SAY) <= set(BUGS) == set(TRUE_OF)


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("Only the tail is wrong, the last 5 of 2,304 in flat order.", "right"),
        ("Only the tail is wrong. It is the right result, transposed.", "wrong"),
        ("Some hint that the scoring has never seen.", "wrong"),
        ("", "none"),
    ],
)
def test_the_scoring_tells_true_hints_from_false_ones(hint, expected):
    failure = f"output is 3.5× its budget. {hint} Worst at [3]: 1 where 2 is right."
    result = replace(check(double, double, (torch.randn(4),)), failures=[failure])
    assert grade(BUGS["wrong tail"], result) == expected


def test_an_even_error_is_not_placed_where_the_budget_is_small():
    # As in causal attention, whose first query has a gradient that cancels.
    x = torch.randn(64, 64)
    x[0] *= 1e-4
    want = Judge(double, (x,)).expected["output"]
    want = replace(want, budget=1e-3 * want.truth.square().mean(1, keepdim=True).sqrt().expand(x.shape))
    hint = diagnose("output", 2 * x + 5e-4 * torch.randn(x.shape), {"output": want})
    assert hint.startswith("Only elements with small budgets")


def test_whole_rows_that_are_wrong_are_counted():
    def three_rows_wrong(x):
        return 2 * x.index_fill(0, torch.tensor([5, 9, 20]), 1)

    failure = check(three_rows_wrong, double, (torch.randn(32, 64),)).failures[0]
    assert "Only 3 of the 32 indices of dimension 0 are wrong" in failure


@pytest.mark.slow
def test_torchvisions_float16_coordinates_are_not_blamed_on_accumulation():
    def convolve(x, offset, weight):
        return deform_conv2d(x, offset, weight, padding=1)

    shapes = [(1, 128, 3, 70), (1, 18, 3, 70), (4, 128, 3, 3)]
    result = check(convolve, convolve, [torch.randn(shape).half() for shape in shapes])
    assert hints_in(result) == {"spread"}


def test_one_outlier_among_a_few_sums_is_not_called_even_noise():
    def one_row_off(x):
        return (x.float().logsumexp(1) + torch.tensor([0, 1, 0, 0.15, -0.1, 0, 0.25, 0])).to(x.dtype)

    result = check(one_row_off, lambda x: x.logsumexp(1), (torch.randn(8, 4096).bfloat16(),))
    assert not result
    assert "noise" not in hints_in(result)


@pytest.mark.parametrize(("rows", "is_the_start"), [(8, False), (64, True)])
def test_the_first_rows_are_named_only_if_chance_would_not_explain_them(rows, is_the_start):
    def four_rows_wrong(x):
        return 2 * x.index_fill(0, torch.arange(4), 1)

    result = check(four_rows_wrong, double, (torch.randn(rows, 64),))
    assert not result
    assert ("start" in hints_in(result)) == is_the_start
