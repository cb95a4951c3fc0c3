"""An Op's declared contract, and a reference that has no float64 path."""

import dataclasses

import pytest
import torch

import perfkit as pk


def inputs(rows, dtype, device):
    return (torch.randn(rows, 8, dtype=dtype, device=device, requires_grad=True),)


def make_op(fn=lambda x: x + x, **more):
    return pk.Op("double", inputs, lambda x: x * 2, {"mine": fn}, [{"rows": 4}], **more)


def test_each_declaration_changes_the_code_hash():
    declarations = [
        {},
        {"contiguous_only": True},
        {"overwrites_upstream": True},
        {"ignore": lambda x: x > 0},
        {"ignore": lambda x: x > 1},
    ]
    op = make_op()
    assert len({dataclasses.replace(op, **each).source_hash() for each in declarations}) == len(declarations)


@pytest.mark.parametrize("declaration", [{"contiguous_only": "yes"}, {"ignore": torch.ones(4, 8) > 0}])
def test_a_bad_declaration_is_refused_when_the_op_is_made(declaration):
    with pytest.raises(TypeError, match=f"{min(declaration)} must be"):
        make_op(**declaration)


class ReusesUpstream(torch.autograd.Function):
    seen = set()  # noqa: RUF012

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        ReusesUpstream.seen.add(upstream.sum().item())
        return upstream.mul_(2)


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


@pytest.mark.parametrize(
    ("fn", "declaration"),
    [
        (lambda x: x.as_strided(x.shape, (8, 1)) * 2, {"contiguous_only": True}),
        (ReusesUpstream.apply, {"overwrites_upstream": True}),
        (lambda x: (x * 2).masked_fill(x < 0, 7), {"ignore": lambda x: x < 0}),
    ],
)
def test_a_declaration_reaches_the_check_and_is_shown(fn, declaration):
    assert not run(make_op(fn, peers={}))
    results = run(op := make_op(fn, peers={}, **declaration))
    assert results
    assert op.contract.describe()[0] in repr(results)


@pytest.mark.parametrize("declared", [True, False])
def test_every_repeat_of_a_backward_sees_the_same_upstream_gradient(declared):
    ReusesUpstream.seen.clear()
    assert run(make_op(ReusesUpstream.apply, overwrites_upstream=declared), check=False).timed
    assert len(ReusesUpstream.seen) == 1


@pytest.mark.slow
def test_a_contract_and_a_weaker_verdict_are_in_the_report(tmp_path):
    def last_release(x):
        if x.dtype != torch.float32:
            raise TypeError("only float32 is supported")
        return x * 2

    results = run(dataclasses.replace(make_op(contiguous_only=True), reference=last_release))
    assert results
    assert all(row.timings and "only float32 is supported" in row.weaker for row in results.rows)
    assert "ok (weaker check)" in repr(results)
    report = (results.export(tmp_path) / "report.md").read_text()
    assert "The verdict is weaker" in results.headline
    assert "The verdict is weaker" in report.split("\n")[2]
    assert "checked against float64" not in report
    assert "the inputs are always contiguous" in report
    assert "different contracts" in pk.compare(run(make_op()), pk.load(tmp_path)).headline
