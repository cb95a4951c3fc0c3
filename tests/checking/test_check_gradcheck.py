import pytest
import torch
import torch.nn.functional as F

from corpus.check_cases import ALL, by_hand, doubling, fused, resample
from perfkit.checking import gradcheck

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FUNCTIONS = {
    "smooth": lambda x, y: F.gelu(x) * y,
    "kinks": lambda x, y: (x @ y.T).relu(),
    "every element on a kink": lambda x, y: (x - x.detach()).relu() + y,
    "jumps": lambda x, y: x * y.floor(),
    "fast wiggle": lambda x, y: (30 * x).sin() + y,
    "edge of a domain": lambda x, y: x.sqrt() + y.clamp(-0.999, 0.999).acos(),
    "pole": lambda x, y: x / y,
    "one number": lambda x, y: F.mse_loss(x, y),
    "sampling": resample,
}


def inputs(dtype, device="cpu"):
    return [torch.randn(24, 40).to(device, dtype).requires_grad_() for _ in range(2)]


def with_gradient_times(factor, fn):
    return lambda x, y: fn(x.detach() + (x - x.detach()) * factor, y)


@pytest.mark.slow
@DEVICES
@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_correct_backward_passes_with_no_float64_path(name, dtype, device):
    def kernel(x, y):
        assert x.dtype == y.dtype == dtype
        return fused(FUNCTIONS[name])(x, y)

    assert gradcheck(kernel, inputs(dtype, device))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("name", ["smooth", "kinks"])
def test_it_sees_errors_a_little_above_the_resolution_that_it_claims(name, dtype):
    fn, args = fused(FUNCTIONS[name]), inputs(dtype)
    claim = gradcheck(fn, args).df.iloc[0]
    uneven = (1 + 3 * claim["resolution"] * torch.randn(24, 40, dtype=torch.float64)).to(dtype)
    for factor in (uneven, 1 + 3 * claim["scale_resolution"]):
        assert list(gradcheck(with_gradient_times(factor, fn), args).df["passed"]) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "factor"),
    [("smooth", torch.float32, 1.001), ("kinks", torch.float32, 1.01), ("smooth", torch.float16, 1.05)],
)
def test_a_constant_factor_is_named(name, dtype, factor):
    result = gradcheck(with_gradient_times(factor, fused(FUNCTIONS[name])), inputs(dtype))
    assert float(result.failures[0].rpartition(" ")[2][:-1]) == pytest.approx(factor, abs=(factor - 1) / 3)


@pytest.mark.parametrize(
    ("backward", "says"),
    [
        (lambda g, x, y: (g * x, g * y), "its budget"),
        (lambda g, x, y: (y + 0, x + 0), "its budget"),
        (lambda g, x, y: (0 * g, g * x), "its budget"),
        (lambda g, x, y: (g * y / 0, g * x), "its budget"),
        (lambda g, x, y: (None, g * x), "no gradient"),
        (lambda g, x, y: ((g * y).index_fill(0, torch.tensor(3), torch.nan), g * x), "NaN"),
        (lambda g, x, y: ((g * y).float(), g * x), "float32"),
    ],
)
def test_a_wrong_backward_fails(backward, says):
    result = gradcheck(by_hand(torch.mul, backward), inputs(torch.float16))
    assert result.failures[0].startswith("grad args[0]")
    assert says in result.failures[0]


@pytest.mark.slow
def test_the_number_of_calls_does_not_grow_with_the_input():
    calls = []
    for size in (1, 50_000):
        fn = doubling(lambda x, size=size: calls.append(size) or 2 * x)
        assert gradcheck(fn, (torch.randn(size, requires_grad=True),))
    assert calls.count(1) == calls.count(50_000) < 50


def test_it_says_how_small_an_error_it_could_have_seen_and_when_it_saw_nothing():
    result = gradcheck(FUNCTIONS["smooth"], inputs(torch.float32))
    assert f"could have seen an error of {result.df['resolution'].max():.1e}" in repr(result)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert "barely tested" in gradcheck(torch.relu, (torch.zeros(9, requires_grad=True),)).warnings[0]


def test_other_arguments_outputs_and_layouts():
    x, y = inputs(torch.float32)
    assert gradcheck(lambda x, k, rows: x[rows].topk(k), (x.T, 3, torch.tensor([0, 0, 5])))
    assert gradcheck(torch.lerp, (x[:0], y[:1], torch.tensor(0.3, requires_grad=True)))
    assert gradcheck(torch.Tensor.mul_, (x, y.detach()), inplace=(0,))
    assert "mutates" in gradcheck(torch.Tensor.mul_, (x, y.detach())).failures[0]


def test_nothing_to_differentiate():
    with pytest.raises(ValueError, match="requires_grad_"):
        gradcheck(torch.sin, (torch.ones(3),))
    assert (
        "No output requires grad" in gradcheck(torch.detach, (torch.ones(3, requires_grad=True),)).failures[0]
    )
