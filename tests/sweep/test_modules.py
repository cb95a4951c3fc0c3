"""Modules as an Op's reference, variants and peers, and among its arguments."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import perfkit as pk
from perfkit.device import Traffic
from perfkit.sweep.limit import traffic
from perfkit.sweep.meta import on_meta
from perfkit.sweep.modules import placed
from perfkit.sweep.workers.pickling import PickledOp

CPU = torch.device("cpu")


def inputs(rows, dtype, device):
    return (torch.randn(rows, 8, dtype=dtype, device=device),)


def make_op(reference, variants, rows=16, **more):
    return pk.Op("layer", inputs, reference, variants, [{"rows": rows}], **more)


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("isolate", [False, True])
def test_modules_are_checked_and_timed_in_each_dtype_and_left_unchanged(isolate):
    class Rewritten(nn.Module):
        def __init__(self, linear, slope):
            super().__init__()
            self.w, self.b = copy.deepcopy(linear.weight), copy.deepcopy(linear.bias)
            self.slope, self.extension = slope, math  # which deepcopy refuses

        def forward(self, x):
            return torch.addmm(self.b, x, (self.w.detach() + self.slope * (self.w - self.w.detach())).T)

    linear = nn.Linear(8, 4)
    variants = {
        "right": Rewritten(linear, 1),
        "method": Rewritten(linear, 1).forward,
        "wrong": Rewritten(linear, -5),
    }
    op = make_op(linear, variants, dtypes=["float32", "bfloat16"])
    before, code = copy.deepcopy(linear.state_dict()), op.source_hash()
    rows = run(op, isolate=isolate).rows
    assert [row.status for row in rows] == ["ok", "ok", "wrong", "ok"] * 2
    assert "grad weight" in rows[2].message
    assert all(list(row.timings) == ["forward", "backward"] for row in rows)
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)
    assert (linear.weight.grad, op.source_hash()) == (None, code)


def test_every_repeat_starts_from_the_same_buffers():
    seen = set()
    norm = nn.BatchNorm1d(8)
    mine = copy.deepcopy(norm)
    mine.register_forward_pre_hook(lambda module, _: seen.add(int(module.num_batches_tracked)))
    assert run(make_op(norm, {"mine": mine}))
    assert seen == {0}
    assert not torch.cat([norm.running_mean, mine.running_mean]).any()


def test_a_module_among_the_arguments_gets_the_cases_dtype():
    linear, gradients = nn.Linear(8, 4), []

    def mine(layer, x):
        weight = layer.weight.view_as(layer.weight)
        if weight.requires_grad:
            weight.register_hook(lambda grad: gradients.append(grad.dtype))
        return torch.addmm(layer.bias, x, weight.T)

    def with_layer(dtype, device):
        return linear, *inputs(4, dtype, device)

    op = pk.Op(
        "layer", with_layer, lambda layer, x: layer(x), {"mine": mine}, [{}], dtypes=["bfloat16"], peers={}
    )
    (row,) = run(op, check=False).rows
    assert len(gradients) >= len(row.timings["backward"].samples)
    assert (set(gradients), linear.weight.dtype) == ({torch.bfloat16}, torch.float32)
    assert "grad layer.weight" in run(op).rows[0].errors


@pytest.mark.slow
def test_parameters_count_in_the_traffic_with_data_or_without():
    op, args = make_op(nn.Linear(8, 4), {"mine": torch.sin}), inputs(16, torch.float32, CPU)
    args[0].requires_grad_()
    x, weights, y, flops = 16 * 8 * 4, (8 + 1) * 4 * 4, 16 * 4 * 4, 2 * 16 * 8 * 4
    found = [traffic(op, args)]
    with on_meta(op.reference, args) as meta:
        found.append(traffic(op, meta.args, meta.fn))
    backward = Traffic(y + x + op.reference.weight.nbytes, x + weights, 2 * flops)
    assert found == [{"forward": Traffic(x + weights, y, flops), "backward": backward}] * 2
    assert op.reference.weight.is_cpu


def test_a_cast_leaves_mixed_precision_and_complex_buffers_alone():
    mixed = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.LayerNorm(2))
    assert placed(mixed, "bfloat16", CPU) is mixed
    rotary = nn.Linear(2, 2)
    rotary.register_buffer("turns", torch.ones(2, dtype=torch.complex64))
    moved = placed(rotary, "float16", CPU)
    assert (moved.weight.dtype, moved.turns.dtype) == (torch.float16, torch.complex64)


def test_a_module_that_cannot_be_copied_is_not_run_in_another_dtype():
    linear, tangled = nn.Linear(8, 4), nn.Linear(8, 4)
    tangled.forward = lambda x: x @ tangled.weight.T
    (row,) = run(make_op(linear, {"tangled": tangled}, dtypes=["bfloat16"], peers={})).rows
    assert (row.status, "Move it there yourself" in row.message) == ("crashed", True)


class Reporting(nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.compiler.is_compiling()


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
def test_a_compiled_module_stays_compiled_in_a_copy_and_in_a_worker(in_place):
    module = Reporting(8, 4)
    if in_place:
        module.compile(backend="eager")
    else:
        module = torch.compile(module, backend="eager")
    sent = pickle.loads(pickle.dumps(PickledOp(make_op(torch.sin, {"mine": module})))).open().variants["mine"]
    for each in (module, sent):
        output, compiled = placed(each, "float64", CPU)(torch.ones(1, 8, dtype=torch.float64))
        assert (output.dtype, compiled) == (torch.float64, True)


def test_on_a_large_case_parameters_are_paired_by_value_and_not_by_name():
    class Hungry(nn.Linear):
        def forward(self, x):
            if x.nbytes > 256 * 8 * 4:
                raise torch.OutOfMemoryError
            return super().forward(x)

    class Swapped(nn.Module):
        def __init__(self, linear, most_rows):
            super().__init__()
            self.bias, self.weight = copy.deepcopy(linear.weight), copy.deepcopy(linear.bias)
            self.most_rows = most_rows

        def forward(self, x):
            y = torch.addmm(self.weight, x, self.bias.T)
            return torch.cat([y[: self.most_rows], y[self.most_rows :].detach()])

    linear = Hungry(8, 4)
    variants = {"right": Swapped(linear, 256), "wrong": Swapped(linear, 128)}
    right, wrong = run(make_op(linear, variants, rows=256, peers={})).rows
    assert (right.status, right.checked_case, wrong.status) == ("ok", {"rows": 128}, "wrong")
    assert "At full size, grad self." in wrong.message


@pytest.mark.slow
def test_a_parametrized_module_reaches_a_worker():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
    assert pk.sweep(make_op(layer, {"mine": copy.deepcopy(layer)}), isolate=True, progress=False)
