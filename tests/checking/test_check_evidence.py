"""Inputs that cannot tell a right function from a wrong one, and verdicts that can be false."""

import math
import re

import pytest
import torch

import perfkit as pk


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def all_nan(x):
    return (x - 100).sqrt()


CHECKERS = {
    "check": lambda fn, reference, args: pk.check(fn, reference, args),
    "gradcheck": lambda fn, reference, args: pk.gradcheck(fn, args),
    "tolerance": lambda fn, reference, args: pk.tolerance(fn, args, reference=reference),
}
each_checker = pytest.mark.parametrize("checker", CHECKERS.values(), ids=CHECKERS)


@pytest.mark.slow
@each_checker
def test_a_truth_that_is_all_nan_does_not_pass(checker):
    result = checker(lambda x: 7 * all_nan(x), all_nan, (leaf(16),))
    assert not result
    assert not getattr(result, "tested", False)
    assert repr(result).startswith("Nothing was tested:")
    assert "failure is elsewhere" not in result._repr_html_()
    assert result.plot()._repr_png_()


@each_checker
def test_empty_results_pass_on_their_shapes_and_say_so(checker):
    result = checker(lambda x: 7 * x, torch.sin, (leaf(0, 4),))
    assert result
    assert repr(result).startswith("Nothing was tested but shapes and dtypes")
    if hasattr(result, "warnings"):
        assert result.warnings
        assert not result.tested


@each_checker
def test_one_tensor_of_nan_among_others_is_named(checker):
    def both(x, y):
        return all_nan(x), y.sin()

    result = checker(both, both, (leaf(16), leaf(16)))
    assert result
    untested = " ".join(re.findall(r"(.*): not tested", repr(result)))
    assert "output[0]" in untested
    assert "grad x" in untested
    assert "grad y" not in untested


def test_a_fault_is_still_a_fault_where_little_could_be_tested():
    for result in (pk.check(torch.sin, all_nan, (leaf(16),)), pk.check(torch.t, torch.sin, (leaf(0, 4),))):
        assert repr(result).startswith("FAILED")
        assert result.tested
    assert repr(pk.tolerance(torch.sin, (leaf(16),), reference=all_nan)).startswith("More than rounding")


def test_infinities_test_signs_but_give_no_slope():
    def reference(x):
        return x.logsumexp(-1)

    masked = (torch.full([3, 8], -math.inf),)
    result = pk.check(reference, reference, masked)
    assert result
    assert result.tested
    assert "Only signs were tested" in repr(result).splitlines()[0]
    assert not pk.check(lambda x: reference(x - x.amax()), reference, masked)
    assert not pk.check(lambda x: -reference(x), reference, masked)
    assert not pk.gradcheck(lambda x: x + math.inf, (leaf(8),)).tested


def test_an_index_among_ties_is_not_tested():
    result = pk.check(torch.argmin, torch.argmax, (torch.ones(64),))
    assert not result.tested
    assert repr(result).startswith("Nothing was tested")


def test_a_gradient_of_zeros_is_tested():
    assert pk.gradcheck(torch.relu, (-torch.rand(16).add(1).requires_grad_(),)).tested


def test_a_suspect_tolerance_is_false():
    assert pk.tolerance(torch.sin, (torch.randn(64),))
    assert not pk.tolerance(torch.cos, (torch.randn(64),), reference=torch.sin)


@pytest.mark.parametrize("factor", [1.001, 581, 58_000])
def test_hundreds_and_thousands_have_no_exponent(factor):
    def scaled_gradient(x):
        return x.detach() + (x - x.detach()) * factor

    x = leaf(64)
    for result in (
        pk.check(scaled_gradient, torch.clone, (x,)),
        pk.gradcheck(scaled_gradient, (x,)),
        pk.check(lambda x: x + factor, torch.clone, (x,)),
    ):
        assert not result
        assert not re.search(r"e\+0[2-5]", repr(result).partition("Worst at")[0])
