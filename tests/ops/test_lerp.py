"""The drop-in lerp, in the emulator and on a GPU."""

import pytest
import torch

import perfkit as pk
from perfkit.ops.lerp import OP, lerp

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def inputs(x, y, weight, device, dtype=torch.float32):
    return OP.inputs(x, y, weight, dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_the_full_check(device, dtype):
    assert pk.check(lerp, torch.lerp, inputs([3, 1], [3, 203], [3, 203], device, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "weight"),
    [
        ([1001], [1001], 0.2),  # one shape, with a tail
        ([2, 1, 1], [2, 48, 64], 0.7),  # few long sums
        ([24], [50, 24], [24]),  # two sums of columns in one launch
        ([7, 1], [1, 3], [2, 1, 1]),  # three patterns, and no full-size input
        ([5, 1, 1], [3, 5, 7, 9], []),  # a sum over outer and inner dimensions, and a 0-dimensional weight
        ([], [], []),
        ([0, 1], [1, 4], 0.5),  # nothing to do, but y's gradient is zeros
    ],
)
def test_any_broadcast(device, x, y, weight):
    assert pk.checking.Judge(torch.lerp, inputs(x, y, weight, device)).check(lerp, conventions=False)


@pytest.mark.slow
def test_a_channels_last_input_gives_a_channels_last_result(device, both_passes):
    x, y, _ = inputs([8, 1, 1], [2, 8, 3, 5], 0.5, device)
    y = y.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    got = both_passes(lerp, x, y, 0.25)
    torch.testing.assert_close(got, both_passes(torch.lerp, x, y, 0.25))
    assert got[0].stride() == y.stride()


def test_the_ends_are_exact_and_infinity_is_as_in_torch(device):
    x = torch.tensor([1e8, 1, 1, 1, 1], device=device)
    y = torch.tensor([1, *[torch.inf] * 4], device=device)
    weights = torch.tensor([1, 0.25, 0, 0.75, 1], device=device)
    assert str(lerp(x, y, weights).tolist()) == "[1.0, inf, nan, nan, nan]"
    assert lerp(x, y, 1)[0] == 1


@pytest.mark.slow
def test_float16_takes_a_float32_weight_of_no_dimensions(device):
    x, y, _ = inputs([40], [3, 40], 0.5, device, torch.float16)
    assert pk.check(lerp, torch.lerp, (x, y, torch.tensor(0.3, device=device, requires_grad=True)))


@pytest.mark.slow
def test_only_the_gradients_asked_for_are_made(device, both_passes):
    x, y, w = inputs([3, 1], [3, 8], [8], device)
    args = (x.detach(), y.detach(), w)
    torch.testing.assert_close(both_passes(lerp, *args), both_passes(torch.lerp, *args))


@pytest.mark.slow
def test_gradients_can_be_differentiated(device):
    args = inputs([2, 1], [2, 3], [3], device)
    second = []
    for fn in (lerp, torch.lerp):
        first = torch.autograd.grad(fn(*args).square().sum(), args, create_graph=True)
        second.append(torch.autograd.grad(sum(grad.square().sum() for grad in first), args))
    torch.testing.assert_close(*second)


def test_autocast_promotes_mixed_dtypes(device):
    x, y, _ = inputs([8], [8], 0.5, device)
    with pytest.raises(RuntimeError, match="dtype"):
        lerp(x.bfloat16(), y, 0.5)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(lerp(x.bfloat16(), y, 0.5), torch.lerp(x.bfloat16().float(), y, 0.5))
        assert lerp(x.bfloat16(), y.bfloat16(), 0.5).dtype == torch.bfloat16


def test_shapes_that_do_not_broadcast_name_the_dimension(device):
    with pytest.raises(
        RuntimeError, match=r"input \[2, 3\] and weight \[4\] .* dimension 1 is 3 in one and 4"
    ):
        lerp(*inputs([2, 3], [2, 1], [4], device))


def test_on_the_cpu_it_is_torchs_own():
    x, y, w = inputs([3], [2, 3], 0.5, "cpu")
    assert lerp(x, y, weight=w).grad_fn.name() == torch.lerp(x, y, w).grad_fn.name()


@pytest.mark.slow
@pytest.mark.parametrize("weight", [0.25, [8]])
def test_it_compiles_whole_for_changing_shapes(device, both_passes, weight):
    def model(x, y, w):
        return lerp(x.sin(), y.transpose(0, 1), w).cos()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (4, 12):
        args = inputs([rows, 1], [8, rows], weight, device)
        torch.testing.assert_close(both_passes(compiled, *args), both_passes(model, *args))


@pytest.mark.gpu
@pytest.mark.parametrize(("x", "y"), [([16, 1, 1, 1], [16, 3, 224, 224]), ([1], [1 << 23])])
def test_both_passes_replay_in_a_cuda_graph(replayed, x, y):
    def step(x, y, w):
        out = lerp(x, y, w)
        return out, *torch.autograd.grad(out, (x, y), out)

    args = inputs(x, y, 0.5, "cuda")
    assert all(map(torch.equal, replayed(step, *args), step(*args)))


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    x = torch.tensor([[0.0], [2.0]], dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = torch.zeros(2, 2**30 + 5, dtype=torch.bfloat16, device="cuda")
    y[1, -1] = 4
    out = lerp(x, y, 0.5)
    assert (out[0].max().item(), out[1, :-1].min().item(), out[1, -1].item()) == (0, 1, 3)
    assert torch.autograd.grad(out, x, y)[0].flatten().tolist() == [0, 2]
