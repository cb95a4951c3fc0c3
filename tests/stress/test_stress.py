"""`stress` finds each planted bug, blames nothing else, and prints tests that run."""

import dataclasses
import math
import os
import time

import pytest
import torch
import torch.nn.functional as F

import perfkit as pk
from corpus.hard_inputs import BUGS, matrix, narrow_offsets, rows_and_places
from perfkit.stress import huge

pytestmark = pytest.mark.slow


def stress(op, **options):
    """Search with no time limit, so that a busy machine finds the same."""
    return pk.stress(op, **{"budget_s": 1e6, "isolate": False, "progress": False} | options)


def op_of(fn, reference=torch.neg, inputs=matrix, case=None, **options):
    return pk.Op(
        "op", inputs, reference, {"mine": fn}, [{"rows": 4, "cols": 8} if case is None else case], **options
    )


def vector(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)


def fixed(dtype, device):
    return matrix(4, 8, dtype, device)


def run_test(text, op):
    names = {"op": op}
    exec(text, names)
    [test] = [value for name, value in names.items() if name.startswith("test_")]
    test()


def outcomes(found, kind):
    return set(found.df.query("kind == @kind")["outcome"])


@pytest.mark.parametrize("kind", BUGS)
def test_each_bug_is_found_and_its_twin_is_not(kind):
    op = BUGS[kind]
    if kind == "misaligned":  # the emulator would take long over all the sizes
        op = dataclasses.replace(op, inputs=fixed, cases=[{}])
    found = stress(op)
    assert not found
    assert {finding.variant for finding in found.findings} == {"buggy"}
    assert "right" in set(found.df.query("variant == 'mended' and kind == @kind")["outcome"])
    [finding] = [finding for finding in found.findings if finding.kind == kind]
    assert math.prod(finding.case.values()) <= 256  # from 4,096
    assert finding.test in str(found)

    with pytest.raises((AssertionError, ZeroDivisionError, pk.KernelError)):
        run_test(finding.test, op)
    run_test(finding.test, dataclasses.replace(op, variants={"buggy": op.variants["mended"]}))


def test_a_right_kernel_passes_and_says_what_was_left_out():
    found = stress(op_of(torch.neg, inputs=vector, case={"n": 2**30}), device="cpu")
    assert found
    assert found.findings == []
    assert {"size", "empty", "large", "misaligned"} <= set(found.df["kind"])
    assert "Over 2³¹ elements were not tried" in str(found)


def test_the_seed_decides_the_values():
    op = dataclasses.replace(BUGS["shifted"], inputs=fixed, cases=[{}])
    first, again, other = (stress(op, seed=seed, variants=["buggy"]) for seed in (1, 1, 2))
    assert first.df.equals(again.df)
    assert first.findings[0].message != other.findings[0].message
    assert "No other sizes were tried" in str(first)


def test_no_time_is_no_pass():
    found = stress(op_of(torch.neg), budget_s=1e-9)
    assert not found
    assert not found.findings
    assert found.headline.startswith("Nothing was tested")
    assert "no time for these checks: " in str(found)


@pytest.mark.parametrize(
    ("misstep", "outcome"),
    [
        (lambda x: torch._assert(len(x) % 4 == 0, "n must be a multiple of 4"), "refused"),
        (lambda x: x.view(-1, 4), "crashed"),
        (lambda x: {0: "aligned"}[len(x) % 4], "crashed"),
    ],
)
def test_a_refusal_is_no_failure_but_an_accident_is(misstep, outcome):
    found = stress(op_of(lambda x: (misstep(x), -x)[1], inputs=vector, case={"n": 8}))
    assert outcome in outcomes(found, "size")
    assert found.passed == (outcome == "refused")


def test_a_size_that_a_kernels_parameter_cannot_hold_is_a_refusal():
    kernel = pk.Kernel(
        "__global__ void negate(const float* x, float* y, signed char n) { for (int i = 0; i < n; i++) y[i] = -x[i]; }",
        "negate",
    )

    def negate(x):
        kernel(x.contiguous(), y := torch.empty(len(x)), len(x), grid=1, block=1)
        return y

    with pk.emulate():
        found = stress(op_of(negate, inputs=vector, case={"n": 8}), device="cpu")
    assert found
    assert outcomes(found, "size") == {"right", "refused"}


def test_a_kernel_that_refuses_its_own_case_fails():
    def refuses(x):
        raise ValueError("no")

    assert [finding.kind for finding in stress(op_of(refuses)).findings] == ["plain"]


def test_a_kernel_that_needs_whole_tiles_still_gets_hard_values():
    def tiled(x):
        assert len(x) % 128 == 0
        return -x.clamp(-50, 50)

    found = stress(op_of(tiled, case={"rows": 8192, "cols": 8192}), device="cpu")
    assert next(finding.case["rows"] for finding in found.findings if finding.kind == "large") == 128


def test_an_input_counts_only_if_the_reference_copes():
    def unit(x):
        return x / x.norm(dim=-1, keepdim=True)

    found = stress(op_of(lambda x: unit(x).nan_to_num(), unit, fixed, {}))
    assert found
    assert outcomes(found, "zeros") == {"reference fails"}


def test_related_sizes_move_together():
    def inputs(a, b, dtype, device):
        return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in (a, b))

    def drops_the_tail(a, b):
        whole = a.shape[1] if a.shape[1] < 32 else a.shape[1] // 32 * 32
        return a[:, :whole] @ b[:whole]

    [finding] = stress(op_of(drops_the_tail, torch.mm, inputs, {"a": [2, 64], "b": [64, 3]})).findings
    assert finding.case == {"a": [1, 33], "b": [33, 1]}


def test_indices_are_changed_only_where_the_reference_defines_the_result():
    def backwards(x, places):
        return torch.zeros_like(x).index_copy(0, places.flip(0), x.flip(0))

    def scatter(x, places):
        return torch.zeros_like(x).index_put((places,), x)

    found = stress(op_of(backwards, scatter, rows_and_places))
    assert found
    assert not {"repeated indices", "ignored indices"} & set(found.df["kind"])


def test_the_ignored_index_is_the_reference_s_own():
    def inputs(dtype, device):
        return *fixed(dtype, device), torch.arange(4, device=device)

    def loss(ignored):
        return lambda x, target: F.cross_entropy(x, target, ignore_index=ignored)

    [finding] = stress(op_of(loss(-100), loss(7), inputs, {})).findings
    assert "with 7 in" in finding.input


def test_the_contract_is_kept_and_is_in_the_printed_test():
    def kernel(x):
        out = -x.as_strided(x.shape, (8, 1)).clamp(min=-1000)
        out[0] = torch.nan
        return out

    def first_row(x):
        return (torch.arange(len(x), device=x.device) == 0)[:, None].expand(x.shape)

    op = op_of(kernel, inputs=fixed, case={}, contiguous_only=True, ignore=first_row)
    found = stress(op)
    assert {finding.kind for finding in found.findings} == {"large", "-inf"}
    assert "always contiguous" in str(found)
    run_test(found.findings[0].test.replace("1e4", "1"), op)


def test_the_search_survives_a_crash_and_a_hang():
    def fragile(x):
        if not x.any():
            os.abort()
        while x.min() > 1000:
            time.sleep(1)
        return -x

    found = stress(op_of(fragile, inputs=fixed, case={}), isolate=True, timeout_s=2)
    messages = {finding.kind: finding.message for finding in found.findings}
    assert set(messages) == {"zeros", "shifted"}
    assert "aborted" in messages["zeros"]
    assert "hung" in messages["shifted"]


@pytest.fixture
def _huge_on_the_cpu(monkeypatch):
    monkeypatch.setattr(huge, "DEVICES", ("cpu",))
    monkeypatch.setattr(huge, "ELEMENTS", 2**19)


@pytest.mark.usefixtures("_huge_on_the_cpu")
def test_a_wrapped_offset_shows_in_the_last_rows():
    op = narrow_offsets(bits=20)
    found = stress(op, device="cpu")
    [finding] = found.findings
    assert (finding.variant, finding.kind) == ("buggy", "huge")
    assert "the last rows were compared" in str(found)
    with pytest.raises(AssertionError):
        run_test(finding.test, op)
    run_test(finding.test.replace("'buggy'", "'mended'"), op)


@pytest.mark.usefixtures("_huge_on_the_cpu")
@pytest.mark.parametrize(
    ("fn", "inplace", "note"),
    [
        (torch.sum, (), "only a crash would have shown"),
        (lambda x: x.cumsum(0), (), "only a crash would have shown"),
        (torch.Tensor.neg_, (0,), "the last rows were compared"),
    ],
)
def test_values_are_compared_at_scale_only_if_the_copies_are_independent(fn, inplace, note):
    found = stress(op_of(fn, fn, vector, {"n": 8}, inplace=inplace), device="cpu")
    assert found
    assert note in str(found)


@pytest.mark.gpu
def test_a_32_bit_offset_is_found_on_a_gpu():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    found = stress(narrow_offsets(bits=32), isolate=True)
    assert [(finding.variant, finding.kind) for finding in found.findings] == [("buggy", "huge")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget_s": float("nan")}, "positive number of seconds"),
        ({"seed": 0.5}, "whole number"),
        ({"variants": ["reference"]}, "must be some of"),
        ({"cases": []}, "no cases"),
        ({"cases": [{"height": 1}]}, "does not fit inputs"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        stress(op_of(torch.neg), **options)


def test_fused_attention_is_not_blamed_where_a_gradient_vanishes():
    def inputs(dtype, device):
        return tuple(torch.randn(3, 1, 2, 16, 8, dtype=dtype, device=device).requires_grad_())

    def attention(q, k, v):
        return (q @ k.mT / math.sqrt(8)).softmax(-1) @ v

    class Fused(torch.autograd.Function):
        """Like FlashAttention, its backward starts from a saved logsumexp. It rounds the scores differently."""

        @staticmethod
        def forward(ctx, q, k, v):
            scores = q @ k.mT / math.sqrt(8)
            ctx.save_for_backward(q, k, v, out := scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True))
            return out

        @staticmethod
        def backward(ctx, grad):
            q, k, v, out, logsumexp = ctx.saved_tensors
            weights = (q / math.sqrt(8) @ k.mT - logsumexp).exp()
            grad_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) / math.sqrt(8)
            return grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad

    assert stress(op_of(F.scaled_dot_product_attention, attention, inputs, {}), device="cpu")
    found = stress(op_of(Fused.apply, attention, inputs, {}), device="cpu")
    assert found
    assert "not judged" in outcomes(found, "large")


def test_nan_that_the_reference_writes_in_place_does_not_count():
    op = op_of(
        lambda x: x.mul_(0.5).sum(0), lambda x: x.sub_(x / 2).nan_to_num().sum(0), fixed, {}, inplace=[0]
    )
    found = stress(op)
    assert found
    assert outcomes(found, "-inf") == {"reference fails"}


def test_a_softmax_is_blamed_for_a_backward_that_clamps():
    def inputs(dtype, device):
        return (torch.randn(4, 8, dtype=dtype, device=device, requires_grad=True),)

    def clamping(x):
        clamped = x.clamp(-20, 20).softmax(-1)
        return x.softmax(-1).detach() + (clamped - clamped.detach())

    found = stress(op_of(clamping, lambda x: x.softmax(-1), inputs, {}))
    assert "shifted" in [finding.kind for finding in found.findings]


def test_complex_values_are_changed_too():
    found = stress(op_of(lambda z: z / z.abs(), torch.sgn, fixed, {}, dtypes=["complex64"]))
    assert [finding.kind for finding in found.findings] == ["zeros"]


def test_an_overridden_budget_and_a_weaker_verdict_are_noted():
    def released(x):
        assert x.dtype == torch.float32
        return x.tanh()

    notes = " ".join(stress(op_of(torch.tanh, released, fixed, {}, budget=100)).notes)
    assert "The budget is overridden" in notes
    assert "The verdict is weaker" in notes
