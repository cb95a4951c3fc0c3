"""float8 and complex tensors in sweeps."""

import pytest
import torch

import perfkit as pk
from perfkit.device import Limits
from perfkit.device.limits import MIXES
from perfkit.sweep.limit import case_limit
from tests import synthetic

FLOAT8 = torch.float8_e4m3fn


def drawn(dtype, device):
    wide = torch.complex64 if dtype.is_complex else torch.float32
    return (torch.randn(16, 16, dtype=wide, device=device).to(dtype).requires_grad_(),)


def quantized(dtype, device):
    return (drawn(FLOAT8, device)[0].detach(),)


def two_parts(dtype, device):
    return (torch.complex(*torch.randn(2, 16, dtype=dtype, device=device)).requires_grad_(),)


def doubled(x, factor=2):
    return (x.float() * factor).to(x.dtype) if x.itemsize == 1 else x * factor


def run(inputs, reference, dtype, **options):
    variants = {"right": reference, "wrong": lambda x: doubled(reference(x), 1.5)}
    op = pk.Op("op", inputs, reference, variants, [{}], dtypes=[dtype], peers={})
    return pk.sweep(op, device="cpu", progress=False, **options)


@pytest.mark.parametrize(
    ("inputs", "reference", "dtype", "phases"),
    [
        (drawn, doubled, "e4m3", 2),
        (drawn, doubled, torch.float8_e5m2, 2),
        (drawn, lambda x: x.to(FLOAT8), "bfloat16", 2),
        (quantized, lambda x: x.to(torch.bfloat16), "bfloat16", 1),
        (drawn, torch.fft.fft, "complex64", 2),
        (drawn, torch.fft.rfft, "float32", 2),
        (two_parts, torch.conj, "float32", 2),
    ],
)
def test_float8_and_complex_are_checked_and_timed(inputs, reference, dtype, phases):
    rows = run(inputs, reference, dtype).rows
    assert [(row.status, len(row.timings)) for row in rows] == [("ok", phases), ("wrong", phases)]


@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [
        (quantized, "float16"),
        (quantized, "e5m2"),
        (lambda dtype, device: drawn(torch.cfloat, device), "float64"),
    ],
)
def test_a_row_is_not_labelled_with_a_dtype_that_nothing_is_in(inputs, dtype):
    assert "but made only" in run(inputs, doubled, dtype).rows[0].message


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "complex64"])
def test_they_can_be_compared_and_reported(dtype, tmp_path):
    results = run(drawn, doubled, dtype, variants=["right"])
    comparison = pk.compare(results, pk.load(results.save(tmp_path / "results.json")))
    assert comparison.passed
    assert dtype in (comparison.export(tmp_path / "out") / "report.md").read_text().replace("\\", "")


def test_a_change_within_one_complex_rounding_is_no_loss_of_accuracy():
    before, after = (synthetic.row(9, dtype="complex64", errors={"output": error}) for error in (0, 5e-8))
    assert pk.compare(synthetic.results(before), synthetic.results(after))


@pytest.mark.slow
@pytest.mark.parametrize("operand", [FLOAT8, torch.complex64])
def test_no_limit_is_made_up_for_products_whose_rate_was_not_measured(operand):
    limits = Limits(gpu="", total_bytes=[1], stream_us={mix: [1.0] for mix in MIXES}, tflops={"float32": 1.0})
    op, args = pk.Op("op", drawn, doubled, {"mine": doubled}, [{}]), drawn(operand, "cpu")
    assert case_limit(op, doubled, args, "float32", limits)["limit_us"]["forward"] > 0
    of_product = case_limit(op, lambda x: x @ x, args, "float32", limits)
    assert "limit_us" not in of_product
    assert "No limit is shown" in synthetic.results(synthetic.row(9, **of_product)).provenance
