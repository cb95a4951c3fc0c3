"""The drop-in expand_as, in the emulator and on a GPU."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.checking import Judge
from perfkit.ops.expand_as import OP, expand_as
from perfkit.ops.expand_as.investigation import random_cases

pytestmark = pytest.mark.slow


def inputs(x, other, device, dtype=torch.float32):
    return OP.inputs(x, other, dtype, device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_every_dtype_passes_the_full_check(device, dtype):
    assert pk.check(expand_as, OP.reference, inputs([3, 1], [3, 203], device, dtype))


@pytest.mark.parametrize(
    ("x", "other"),
    [
        ([16], [700, 16]),  # outer, in a new leading dimension
        ([5, 1, 7], [5, 9, 7]),  # middle, with rows too odd for vectors
        ([1, 3, 1], [4, 3, 67]),  # outer and inner, with ragged rows
        ([2, 1, 2, 1, 2, 1, 2, 1, 3], [2, 2, 2, 3, 2, 2, 2, 2, 3]),  # alternating, so that nothing merges
        ([], [3, 5]),
        ([1, 4], [0, 4]),
        ([0, 1], [0, 3]),
    ],
)
def test_any_pattern(device, x, other):
    assert Judge(OP.reference, inputs(x, other, device)).check(expand_as, conventions=False)


@st.composite
def strided_tensors(draw, shape, device):
    """Small whole numbers, whose sums are exact in any order, with permuted, stepped and offset strides."""
    order = draw(st.permutations(range(len(shape))))
    step, offset = draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([0, 0, 1]))
    flat = torch.randint(-3, 4, (offset + step * torch.Size(shape).numel(),), device=device).float()
    return (
        flat[offset::step]
        .view([shape[d] for d in order])
        .permute([order.index(d) for d in range(len(shape))])
    )


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    dims=st.lists(st.tuples(st.sampled_from([2, 3, 8, 37]), st.booleans()), min_size=1, max_size=3),
    data=st.data(),
)
def test_any_strides(device, dims, data):
    other = [size for size, _ in dims]
    x = data.draw(
        strided_tensors([1 if expanded else size for size, expanded in dims], device)
    ).requires_grad_()
    upstream = data.draw(strided_tensors(other, device))
    out = expand_as(x, upstream)
    assert out.is_contiguous()
    assert torch.equal(out, x.expand(other))
    assert torch.equal(torch.autograd.grad(out, x, upstream)[0], upstream.sum_to_size(x.shape))


@pytest.mark.parametrize(
    ("x", "other", "dtype"),
    [
        ([5, 1, 3, 1, 25], [5, 7, 3, 19, 25], torch.float16),  # slabs that start at every alignment
        ([1, 807], [43, 807], torch.float32),  # several tiles, and a last vector that is cut short
        ([3, 1, 286], [3, 41, 286], torch.bfloat16),  # a period of four rows
        ([1, 3], [20011, 3], torch.float16),  # rows shorter than a vector
        ([1, 9], [7001, 9], torch.float32),  # few outputs, so the sum is split
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_odd_rows_of_a_large_tensor(device, x, other, dtype, reverse):
    if device == "cuda":  # large is relative to the GPU
        x, other = [1 if reverse else 41, *x], [41, *other]
    x = torch.randint(-3, 4, [*x, 2], device=device).to(dtype)[..., 1].requires_grad_()
    upstream = torch.randint(-1, 2, other, device=device).to(dtype)
    with pk.emulate(reverse=reverse):
        out = expand_as(x, upstream)
        (grad,) = torch.autograd.grad(out, x, upstream)
    assert torch.equal(out, x.expand(other))
    assert torch.equal(grad, upstream.double().sum_to_size(x.shape).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_summed_in_float32(device, dtype):
    x, other = inputs([1], [4096], device, dtype)
    expand_as(x, other).sum().backward()
    assert x.grad.item() == 4096


@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize(("x", "other"), [([1], [70_001]), ([8], [9000, 8])])
def test_a_split_sum_has_the_same_bits_in_either_thread_order(both_passes, arch, x, other):
    args, grads = inputs(x, other, "cpu"), []
    for reverse in (False, True):
        with pk.emulate(reverse=reverse, arch=arch, multiprocessors=16):
            grads.append(both_passes(expand_as, *args)[1])
    assert torch.equal(*grads)
    torch.testing.assert_close(grads[0], both_passes(OP.reference, *args)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "other", "message"),
    [([2, 3], [5, 2, 4], "dimension 2 of the result is 4, and x has 3"), ([1, 3], [3], "fewer dimensions")],
)
def test_shapes_that_do_not_expand_name_the_dimension(x, other, message):
    with pytest.raises(RuntimeError, match=message):
        expand_as(torch.ones(x), torch.ones(other))


def test_integers_and_cpu_tensors_go_to_torch(device):
    assert expand_as(torch.arange(2, device=device), torch.ones(2, 2)).tolist() == [[0, 1], [0, 1]]


def test_its_gradient_can_be_differentiated(device):
    x, other = inputs([3, 1], [3, 4], device)
    (first,) = torch.autograd.grad(expand_as(x, other).pow(3).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 24 * x)


def test_it_compiles_whole_for_changing_shapes(device, both_passes):
    def model(x, other):
        return expand_as(x.sin(), other).transpose(0, 1).cos()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (4, 12):
        args = inputs([rows, 1], [rows, 8], device)
        torch.testing.assert_close(both_passes(compiled, *args), both_passes(model, *args))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*OP.cases, *random_cases(30, seed=7)], ids=lambda case: str(case["other"]))
def test_large_shapes_are_right_and_the_same_in_every_run(both_passes, case):
    args = inputs(case["x"], case["other"], "cuda", getattr(torch, case["dtype"]))
    check = pk.check(expand_as, OP.reference, args)
    assert check
    upstream = torch.randn(case["other"], dtype=args[0].dtype, device="cuda")
    first, *later = (torch.autograd.grad(expand_as(*args), args[0], upstream)[0] for _ in range(10))
    assert all(torch.equal(first, grad) for grad in later)


@pytest.mark.gpu
def test_both_passes_replay_in_a_cuda_graph(replayed):
    def step(x, other):
        out = expand_as(x, other)
        return out, *torch.autograd.grad(out, x, out)

    args = inputs([16, 1, 1], [16, 807, 807], "cuda")
    assert all(map(torch.equal, replayed(step, *args), step(*args)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 2**30 + 1), (2**29 + 1, 9)])
@pytest.mark.parametrize("axis", [0, 1])
def test_more_than_two_billion_elements(shape, axis):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    small = [1 if dim == axis else size for dim, size in enumerate(shape)]
    x, other = inputs(small, shape, "cuda", torch.float16)
    out = expand_as(x, other)
    assert torch.equal(out, x.expand(shape))
    upstream = out.detach().zero_()
    upstream[0, 0], upstream[-1, -1] = 1, 2
    grad = torch.autograd.grad(out, x, upstream)[0].flatten()
    assert (grad[0].item(), grad[-1].item(), grad.sum().item()) == (1, 2, 3)
    del out, upstream, grad
    torch.cuda.empty_cache()
