"""deform_conv2d and its module in a model: autocast, compilation, graphs, determinism and bad arguments."""

import functools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchvision import ops

import perfkit as pk
from perfkit.kernel import emulated_launches
from perfkit.ops.deform_conv import OP, DeformConv2d, deform_conv2d

CASE = {"x": [2, 32, 4, 5], "out_channels": 16, "offset_groups": 2, "bias": True}


def inputs(device, dtype=torch.float32, **changes):
    return list(OP.inputs(**CASE | changes, dtype=dtype, device=device))


@pytest.mark.slow
def test_the_module_starts_as_torchvisions_and_loads_its_state(device):
    settings = {"padding": (1, 2), "dilation": (1, 2), "groups": 2}
    layers = []
    for kind in (ops.DeformConv2d, DeformConv2d):
        torch.manual_seed(1)
        layers.append(kind(32, 32, 3, **settings).to(device))
    theirs, ours = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    x, offset, *_, mask = inputs(device)
    torch.testing.assert_close(ours(x, offset, mask), theirs(x, offset, mask))
    assert list(DeformConv2d(2, 2, 1, bias=False).state_dict()) == ["weight"]


@pytest.mark.slow
def test_under_autocast_each_gradient_has_its_inputs_dtype(device):
    args = inputs(device)
    args[1] = args[1].detach().half().requires_grad_()
    with torch.autocast(device, torch.float16):
        out = deform_conv2d(*args)
        with torch.no_grad():
            raw = out.grad_fn.apply(torch.ones_like(out))[:5]
    tensors = [x for x in args if torch.is_tensor(x)]
    assert out.dtype == torch.float16
    assert [grad.dtype for grad in raw] == [x.dtype for x in tensors]
    truth = OP.reference(*(x.double() if torch.is_tensor(x) else x for x in args))
    for got, want in zip((out, *raw), (truth, *torch.autograd.grad(truth.sum(), tensors)), strict=True):
        assert (got - want).double().norm() <= 2e-3 * want.double().norm()


@pytest.mark.slow
def test_it_compiles_whole_for_changing_shapes(device, both_passes):
    def model(x, *others):
        return deform_conv2d(x.sin(), *others).transpose(0, 1).cos()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for shape in ([2, 32, 4, 5], [3, 32, 6, 5]):
        args = inputs(device, x=shape)
        args[1].requires_grad_(shape[0] == 2)
        torch.testing.assert_close(
            both_passes(compiled, *args), both_passes(model, *args), rtol=1e-4, atol=1e-4
        )


def test_its_gradients_can_be_differentiated(device):
    x, offset, weight, *rest = inputs(device, torch.float64)

    def penalty(offset):
        (grad,) = torch.autograd.grad(
            deform_conv2d(x, offset, weight, *rest).square().sum(), x, create_graph=True
        )
        return grad.square().sum()

    step = 1e-7 * torch.randn_like(offset)
    (slope,) = torch.autograd.grad(penalty(offset), offset)
    change = (penalty(offset + step) - penalty(offset - step)) / 2
    torch.testing.assert_close((slope * step).sum(), change, rtol=1e-5, atol=0)


@pytest.mark.slow
def test_selective_checkpointing_keeps_the_kernels(both_passes):
    def checkpointed(*args):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default]
        )
        return checkpoint(deform_conv2d, *args, use_reentrant=False, context_fn=contexts)

    args = inputs("cpu")
    with pk.emulate():
        before = emulated_launches()
        found = both_passes(checkpointed, *args)
        assert emulated_launches() > before
        torch.testing.assert_close(found, both_passes(deform_conv2d, *args))


def test_batched_gradients(device):
    args, upstream = inputs(device), torch.randn(3, 2, 16, 4, 5, device=device)
    grads = [
        torch.autograd.grad(fn(*args), args[0], upstream, is_grads_batched=True)
        for fn in (deform_conv2d, OP.reference)
    ]
    torch.testing.assert_close(*grads)


def test_on_the_cpu_it_saves_only_its_inputs_and_its_output_can_be_written_to():
    args = inputs("cpu")
    out = deform_conv2d(*args[:4], np.array([1, 1]), *args[5:])
    assert len(out.grad_fn.saved_tensors) == 5
    grads = [torch.autograd.grad(y.relu_().sum(), args[:3]) for y in (out, OP.reference(*args))]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_deterministic_mode_refuses_only_the_inputs_gradient(device, both_passes, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    args = inputs(device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match=r"deform_conv2d.* does not have a deterministic implementation"):
        both_passes(deform_conv2d, *args)
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match=r"deform_conv2d.* does not have a deterministic implementation"):
        both_passes(deform_conv2d, *args)
    args[0].requires_grad_(False)
    assert all(map(torch.equal, both_passes(deform_conv2d, *args), both_passes(deform_conv2d, *args)))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(32, 4, 5), r"input \[32, 4, 5\] must have 4 dimensions"),
        (1, torch.ones(2, 36, 4, 4), r"offset \[2, 36, 4, 4\] does not fit input \[2, 32, 4, 5\].*4, 5\]"),
        (1, torch.ones(2, 54, 4, 5), r"offset \[2, 54, 4, 5\].*groups divide 32"),
        (2, torch.ones(16, 5, 3, 3), r"weight \[16, 5, 3, 3\] does not fit input \[2, 32, 4, 5\]"),
        (2, torch.ones(16, 32, 9, 3), r"weight \[16, 32, 9, 3\].*is larger than input"),
        (2, torch.ones(16, 32, 3, 3).half(), "input is torch.float32, but weight is torch.float16"),
        (2, torch.ones(16, 32, 3, 3, device="meta"), "input is on cpu, but weight is on meta"),
        (3, torch.ones(3), r"bias \[3\] does not fit weight"),
        (4, 0, r"stride \(0, 0\).*must be positive"),
        (5, "same", "padding must be an integer or a pair"),
        (7, torch.ones(2, 9, 4, 5), r"mask \[2, 9, 4, 5\].*must be \[2, 18, 4, 5\]"),
        (7, torch.ones(2, 18, 4, 5, dtype=torch.bool), "mask must be a floating-point tensor"),
    ],
)
def test_a_bad_argument_is_named(place, value, message):
    args = inputs("cpu")
    args[place] = value
    with pytest.raises((RuntimeError, TypeError), match=message):
        deform_conv2d(*args)


def test_an_image_past_32_bits_is_refused_before_anything_is_allocated(device):
    x, offset = (torch.ones((), device=device).expand(1, channels, 2**13, 2**13) for channels in (32, 2))
    with pytest.raises(RuntimeError, match="too large"):
        deform_conv2d(x, offset, torch.ones(1, 32, 1, 1, device=device))


@pytest.mark.gpu
def test_both_passes_replay_in_a_cuda_graph(replayed):
    def step(*args):
        out = deform_conv2d(*args)
        return out, *torch.autograd.grad(out, args[:3], out)

    args = inputs("cuda")
    torch.testing.assert_close(replayed(step, *args), list(step(*args)), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_side_stream_gives_the_same(both_passes):
    args, side = inputs("cuda"), torch.cuda.Stream()
    expected = both_passes(deform_conv2d, *args)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**7)  # work on any other stream would run before these copies
        found = both_passes(
            deform_conv2d, *(x.detach().clone().requires_grad_() if torch.is_tensor(x) else x for x in args)
        )
    side.synchronize()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_tf32_is_used_only_when_it_is_allowed(monkeypatch):
    args = inputs("cuda", x=[2, 64, 32, 32], out_channels=64)
    truth = OP.reference(*(x.double() if torch.is_tensor(x) else x for x in args))
    assert (deform_conv2d(*args) - truth).norm() < 1e-6 * truth.norm()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < (deform_conv2d(*args) - truth).norm() / truth.norm() < 2e-3
