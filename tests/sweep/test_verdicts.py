"""A sweep is true only if everything ran and was right, and its headline says what did not."""

import itertools

import pytest
import torch

import perfkit as pk
from perfkit.sweep import plan


def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device, requires_grad=True),)


def run(variants, cases=({"n": 8},), reference=torch.sin, **more):
    return pk.sweep(pk.Op("sin", inputs, reference, variants, cases, **more), progress=False)


def test_a_wrong_variant_fails_an_assert_and_a_wrong_peer_does_not():
    assert run({"mine": torch.sin}, peers={"theirs": torch.cos})
    results = run({"mine": torch.sin, "bad": torch.cos})
    assert (bool(results), results.headline) == (False, "Failed: bad is wrong on 1 of 1 case.")


@pytest.mark.parametrize(
    ("cases", "reference"),
    [([], torch.sin), ([{"n": 0}], torch.sin), ([{"n": 8}], lambda x: (x - 100).sqrt())],
)
def test_a_sweep_that_tested_nothing_says_so(cases, reference):
    results = run({"mine": lambda x: 7 * reference(x)}, cases, reference, peers={})
    assert not results
    assert results.headline.startswith("Nothing was tested")


def test_an_empty_case_among_others_is_no_failure():
    assert run({"mine": torch.sin}, [{"n": 0}, {"n": 8}], peers={})


@pytest.mark.parametrize("part", ["output", "grad"])
def test_what_was_timed_is_checked_again(part):
    calls = itertools.count()

    def tires(x):
        if next(calls) < 10:
            return x.sin()
        return 0 * x if part == "output" else x.sin().detach() + 0 * x

    results = run({"tires": tires}, peers={})
    (row,) = results.rows
    assert (row.status, row.cause, bool(results)) == ("wrong", "wrong after timing", False)
    assert f"wrong after it was timed. {part}" in row.message
    assert results.df.speedup.isna().all()


def test_an_unfinished_sweep_says_so():
    sweep = plan(pk.Op("sin", inputs, torch.sin, {"mine": torch.sin}, [{"n": 1}, {"n": 2}], peers={}))
    next(steps := sweep.steps())
    steps.close()
    assert not sweep.results()
    assert sweep.results().headline.startswith("Unfinished")


def test_a_failure_keeps_its_cause_whatever_its_message_says():
    def poses(x):
        raise RuntimeError("The inputs, or the reference")

    def starves(x):
        raise torch.OutOfMemoryError

    results = run({"poses": poses, "starves": starves}, [{"n": 1}, {"n": -1}, {"n": 2**50}], peers={})
    causes = ["exception", "out of memory", "setup", "setup", "too large", "too large"]
    assert [row.cause for row in results.rows] == causes


def test_a_peer_that_is_left_out_is_named():
    op = pk.Op(
        "sin", inputs, torch.sin, {"mine": torch.sin}, [{"n": 8}], peers={"a": torch.sin, "b": torch.sin}
    )
    assert "The peer b is left out" in pk.sweep(op, variants=["mine", "a"], progress=False).provenance
