import pytest
import torch

from corpus.check_cases import narrow_accumulator, row_sum
from perfkit.checking import tolerance


def layer(x, w):
    return (x @ w).tanh()


def inputs(device="cpu"):
    return torch.randn(64, 128, device=device, requires_grad=True), torch.randn(128, 64, device=device) / 11


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rounding_is_called_rounding_and_grows_with_the_roundoff(device):
    result = tolerance(layer, inputs(device))
    assert set(result.df["verdict"]) == {"rounding"}
    assert (result.df["error"] >= 0.9 * result.df["rounding_error"]).all()
    error = result.df.pivot(index="tensor", columns="dtype", values="error")
    assert list(error.index) == ["grad x", "output"]
    assert (error["float32"] < 1e-6).all()
    assert (error["tf32"] > 100 * error["float32"]).all()
    assert (error["bfloat16"] > 4 * error["float16"]).all()
    assert ("simulated" in repr(result)) == (device == "cpu")
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_printed_tolerances_pass_new_inputs_and_catch_a_bug(dtype):
    printed, pasted = repr(tolerance(layer, inputs())), {}
    exec(printed[printed.index("TOLERANCE = ") :], pasted)
    limits = pasted["TOLERANCE"][dtype]["output"]
    args = inputs()
    got = layer(*(arg.to(getattr(torch, dtype)) for arg in args)).double()
    truth = layer(*(arg.double() for arg in args))
    torch.testing.assert_close(got, truth, **limits)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(got * 1.1, truth, **limits)


@pytest.mark.slow
def test_a_narrow_accumulator_is_suspect_and_its_tolerance_does_not_excuse_it():
    result = tolerance(
        lambda x: narrow_accumulator(x).to(x.dtype), (torch.randn(16, 4096),), reference=row_sum
    )
    rows = result.df.set_index("dtype")
    assert list(rows["verdict"]) == ["rounding", "rounding", "suspect", "suspect"]
    assert rows.loc["tf32", "rtol"] == rows.loc["float32", "rtol"]  # a sum has no use for TF32
    assert rows.loc["float16", "atol"] < rows.loc["float16", "max_error"]
    assert repr(result).startswith("More than rounding in float16, bfloat16.")


def test_overflows_and_underflows_are_counted():
    rows = tolerance(torch.exp, (torch.tensor([-30.0, -25, -20, 0, 12, 13]),)).df.set_index("dtype")
    assert list(rows.loc["float16", ["verdict", "overflows", "underflows"]]) == ["overflow", 2, 3]
    assert list(rows.loc["bfloat16", ["verdict", "overflows", "underflows"]]) == ["rounding", 0, 0]


def test_a_kernel_with_few_dtypes():
    def kernel(x):
        if x.dtype not in (torch.float32, torch.float16):
            raise TypeError("<only> float32 and float16")
        return x.sin()

    with pytest.raises(TypeError, match="pass reference="):
        tolerance(kernel, (torch.randn(9),))
    result = tolerance(kernel, (torch.randn(9),), reference=torch.sin)
    assert list(result.df["dtype"]) == ["float32", "tf32", "float16"]
    assert result.notes[0].startswith("bfloat16 is left out")
    assert "&lt;only&gt;" in result._repr_html_()


def test_nothing_to_vary():
    with pytest.raises(ValueError, match="no floating-point tensor"):
        tolerance(torch.neg, (torch.arange(3),))
