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
