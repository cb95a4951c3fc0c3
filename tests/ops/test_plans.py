"""lerp and expand_as plan once for each layout, and no call is given another's plan."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import perfkit as pk
from perfkit.kernel import counting
from perfkit.ops._broadcast import run
from perfkit.ops.expand_as import expand_as
from perfkit.ops.lerp import OP, lerp

FUSED = list(OP.variants.values())[-1]


@pytest.fixture
def planned(monkeypatch):
    """Gains an item for each launch that is planned."""
    found, bind = [], run.bind
    monkeypatch.setattr(run, "bind", lambda *args, **options: found.append(1) or bind(*args, **options))
    return found


def leaves(device):
    return OP.inputs([4, 1], [4, 8], 0.5, torch.float32, device)[:2]


def test_new_tensors_and_a_new_weight_need_no_new_plan(device, both_passes, planned):
    both_passes(lerp, *leaves(device), 0.5)
    planned.clear()
    for weight in (0.25, 1, -3.0):
        args = (*leaves(device), weight)
        torch.testing.assert_close(both_passes(lerp, *args), both_passes(torch.lerp, *args))
    assert not planned


@pytest.mark.slow
def test_each_stride_alignment_and_dtype_of_one_shape_is_right(device):
    memory = torch.randn(80, device=device)
    plain = memory[:32].view(4, 8)
    layouts = [plain, memory[1:33].view(4, 8), memory[:32].view(8, 4).T, memory[:64].view(4, 16)[:, ::2]]
    other = torch.empty(2, 4, 8, device=device)
    for y in (*layouts, plain.double(), plain):
        torch.testing.assert_close(lerp(y[:, :1], y, 0.3), torch.lerp(y[:, :1], y, 0.3))
        assert torch.equal(expand_as(y, other), y.expand_as(other))


@pytest.mark.slow
def test_each_layout_of_the_upstream_gradient_is_right(device):
    x, y = leaves(device)
    ours, torchs = lerp(x, y, 0.3), torch.lerp(x, y, 0.3)
    dense = torch.randn(4, 8, device=device)
    for grad in (dense, dense.view(8, 4).T, dense[:1, :1].expand(4, 8)):
        found = (torch.autograd.grad(out, (x, y), grad, retain_graph=True) for out in (ours, torchs))
        torch.testing.assert_close(*found)


def test_one_tensor_as_both_ends_does_not_mislead_the_next_call(device):
    x, y = torch.randn(2, 4, 12, device=device)
    assert torch.equal(lerp(x, x, 0.5), x)
    torch.testing.assert_close(lerp(x, y, 0.5), torch.lerp(x, y, 0.5))


def test_another_emulated_gpu_gets_its_own_plan():
    x, other, grids = torch.ones(1, requires_grad=True), torch.empty(40_000), []
    for arch in (90, 80):
        with pk.emulate(arch=arch), counting() as launches:
            assert torch.autograd.grad(expand_as(x, other), x, torch.ones(40_000))[0] == 40_000
        grids.append([launch.grid for launch in launches])
    assert grids[0] != grids[1]


def test_a_plan_keeps_no_tensor_alive(device):
    x, y = torch.randn(5, 1, device=device), torch.randn(5, 8, device=device)
    alive = [weakref.ref(tensor) for tensor in (x, y, lerp(x, y, 0.5))]
    del x, y
    assert [ref() for ref in alive] == [None] * 3


@pytest.mark.slow
def test_shapes_that_change_at_every_step_do_not_grow_memory_without_bound(monkeypatch):
    monkeypatch.setattr("perfkit.kernel.emulator.run", lambda *args: None)
    x, counts = torch.ones(1), []
    with pk.emulate():
        for start in (10_000, 15_000):
            for size in range(start, start + 5000):
                expand_as(x, x.expand(4 * size))
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 10_000  # a plan holds dozens of objects


def test_threads_share_a_plan(device):
    def step(weight):
        x, y = leaves(device)
        return all(
            torch.allclose(lerp(x, y, weight), torch.lerp(x, y, weight), atol=1e-5)
            for _ in range(200 if device == "cuda" else 2)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(step, (0.1, 0.3, 0.6, 0.9)))


def test_a_result_has_a_graph_only_where_a_gradient_is_needed(device):
    x, y = leaves(device)
    assert lerp(x, y.detach(), 0.5).requires_grad
    assert expand_as(x, y).requires_grad
    assert not lerp(x.detach(), y.detach(), 0.5).requires_grad
    assert not expand_as(x.detach(), y).requires_grad
    with torch.inference_mode():
        torch.testing.assert_close(lerp(x, y, 0.5), torch.lerp(x, y, 0.5))


def test_a_planned_layout_still_refuses_fake_tensors_and_tangents(device):
    x, y = (leaf.detach() for leaf in leaves(device))
    FUSED(x, y, 0.5)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        pytest.raises((TypeError, RuntimeError), match=r"(?i)fake"),
    ):
        FUSED(x, y, 0.5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        FUSED(forward_ad.make_dual(x, x), y, 0.5)
