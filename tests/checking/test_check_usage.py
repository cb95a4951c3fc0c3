"""What `check` accepts, what it leaves alone, and what it says."""

import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from corpus.check_cases import ALL, as_if_contiguous, by_hand, double, doubling, fused, serial
from perfkit.checking import Judge, check, gradcheck, tolerance


def leaf(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def lerp(x, y, weight):
    return torch.lerp(x, y, weight)


def expand_as(x, other):
    return x.expand_as(other).contiguous()


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), max_size=4), st.sampled_from(ALL), st.data())
def test_any_shape_passes_when_right_and_fails_when_wrong(shape, dtype, data):
    torch.manual_seed(0)
    broadcast = [data.draw(st.sampled_from([size, 1])) for size in shape]
    y = leaf(*shape[::-1], dtype=dtype).permute(list(range(len(shape)))[::-1])
    judge = Judge(lerp, (leaf(*broadcast, dtype=dtype), y, 0.3))
    assert judge.check(fused(lambda x, y, w: x + w * (y - x)))
    assert judge.check(lambda x, y, w: lerp(x, y, w) + 1).passed == (0 in shape)


def test_several_outputs_and_integer_and_other_arguments():
    def reference(table, rows, parts, mode):
        best = table[rows].max(-1)
        return {"values": best.values, "where": best.indices, "rest": (torch.cat(parts), len(mode), None)}

    def wrong_index(*args):
        out = reference(*args)
        return out | {"where": out["where"].roll(1)}

    args = (leaf(9, 7), torch.tensor([0, 3, 3, 8, 5]), [leaf(2), leaf(3)], "max")
    result = check(reference, reference, args)
    assert result
    assert list(result.df["tensor"]) == [
        *["output['values']", "output['where']", "output['rest'][0]", "output['rest'][1]"],
        *["grad table", "grad parts[0]", "grad parts[1]"],
    ]
    assert check(wrong_index, reference, args).failures[0].startswith("output['where'] is wrong")
    assert (
        "but the reference returns" in check(lambda *a: reference(*a)["values"], reference, args).failures[0]
    )


def test_a_python_float_is_held_to_the_precision_of_the_inputs():
    judge = Judge(lambda x: x.sum().item(), (torch.rand(99),))
    assert judge.check(lambda x: x.flip(0).sum().item())
    assert not judge.check(lambda x: x.sum().item() * 1.001)


def test_integers_too_large_for_float64_are_compared_exactly():
    x = torch.tensor([2**60, 2**60 + 2])
    assert check(lambda x: x + x, double, (x,))
    assert not check(lambda x: x + x + 1, double, (x,))


def test_a_backward_that_searches_for_its_output_keeps_a_tight_budget():
    def one_percent_large(x):
        return (x + 0.01 * (x - x.detach())).max()

    assert not check(one_percent_large, lambda x: x.max(), (leaf(50),))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 1e-2), (torch.float64, 1e-10)])
def test_a_float32_scalar_weight_does_not_set_the_precision(dtype, error):
    judge = Judge(lerp, (leaf(99, dtype=dtype), leaf(99, dtype=dtype), torch.tensor(0.3, requires_grad=True)))
    assert judge.check(lerp)
    assert not judge.check(lambda *args: lerp(*args) * (1 + error))


def test_a_tensor_that_only_gives_a_shape_is_never_filled_out():
    def reference(x, other):
        assert other.untyped_storage().nbytes() < 100
        return x * other.shape[0]

    assert check(reference, reference, (leaf(4), torch.zeros(()).expand(2**20, 2**20)))


@pytest.mark.slow
def test_a_long_serial_float32_sum_in_the_backward_passes():
    slow = by_hand(expand_as, lambda g, x, other: (serial(g)[:, None], None))
    assert check(slow, expand_as, (leaf(1, 1), torch.zeros(()).expand(1, 650_000)))


def test_overflow_passes_only_where_the_truth_overflows():
    x = torch.tensor([1.0, 30_000, 40_000], dtype=torch.float16)
    assert check(lambda x: x + x, double, (x,))
    assert "overflows" in check(lambda x: x * 4 / 2, double, (x,)).failures[0]
    assert not check(lambda x: (x + x).clamp(max=65504), double, (x,))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_in_place_ops_must_be_declared(requires_grad):
    args = (torch.randn(8, 5).requires_grad_(requires_grad), leaf(8, 5).detach(), 0.3)
    assert "mutates" in check(torch.Tensor.lerp_, lerp, args).failures[0]
    assert check(torch.Tensor.lerp_, lerp, args, inplace=(0,))
    assert check(torch.Tensor.lerp_, torch.Tensor.lerp_, args, inplace=(0,))
    assert "afterwards" in check(lerp, torch.Tensor.lerp_, args, inplace=(0,)).failures[0]
    with pytest.raises(ValueError, match="the reference writes to"):
        check(lerp, torch.Tensor.lerp_, args)


def test_a_result_that_is_a_view_of_an_input_is_no_reused_buffer():
    assert check(lambda x: x[1:], lambda x: x[1:], (leaf(5, 4),))
    assert check(expand_as, expand_as, (leaf(5, 4), torch.zeros(5, 4)))


def test_references_with_a_restricted_domain():
    probabilities = torch.tensor([1e-4, 0.5, 0.9999], requires_grad=True)
    loss = F.binary_cross_entropy
    assert check(loss, loss, (probabilities, torch.tensor([0.0, 1.0, 1.0])))
    assert gradcheck(loss, (probabilities, torch.tensor([0.0, 1.0, 1.0])))
    assert check(torch.sqrt, torch.sqrt, (torch.tensor([0.0, 1e-9, 4.0], requires_grad=True),))
    nearly_singular = torch.ones(6, 6) + 0.1 * torch.eye(6)
    assert check(torch.linalg.cholesky, torch.linalg.cholesky, (nearly_singular,))


def test_a_kernel_may_count_on_a_mask_being_zero_or_one():
    assert check(lambda x, mask: x * (mask > 0), torch.mul, (leaf(99), (torch.rand(99) > 0.5).float()))


def test_dropout_draws_the_same_mask_for_both_sides():
    def dropout(x):
        return x * (torch.rand(x.shape) > 0.5)

    assert check(dropout, dropout, (leaf(99),))


def test_a_custom_op_shows_its_raw_gradient_from_inside_a_graph():
    @torch.library.custom_op("perfkit_tests::shift", mutates_args=())
    def shift(x: torch.Tensor, by: float, bias: torch.Tensor) -> torch.Tensor:
        return x + by + bias

    shift.register_autograd(lambda ctx, g: (g.double(), None, g))
    result = check(
        lambda x, b: shift(2 * x, 1.0, b).sin(), lambda x, b: (2 * x + 1 + b).sin(), (leaf(5, 4), leaf(4))
    )
    assert ["float64 for a float32" in text for text in result.failures] == [True]
    assert ["shape [5, 4]" in text for text in result.warnings] == [True]


def test_refusing_one_strided_input_does_not_hide_misreading_another():
    def forward(x, y):
        assert x.is_contiguous()
        return x * as_if_contiguous(y)

    result = check(forward, lambda x, y: x * y, (torch.randn(4, 6), torch.randn(4, 6)))
    assert ["y is strided" in text for text in result.failures] == [True]


def test_insisting_on_contiguous_rows_does_not_hide_ignoring_the_row_stride():
    def forward(x):
        assert x.stride(-1) == 1
        return 2 * as_if_contiguous(x)

    assert "x is strided" in check(forward, double, (torch.randn(4, 6),)).failures[0]


def test_a_wrong_use_of_strides_is_not_said_to_ignore_them():
    def forward(x):
        return 2 * x.as_strided(x.shape, sorted(x.stride(), reverse=True))

    (failure,) = check(forward, double, (torch.randn(4, 4),)).failures
    assert "wrong when x is strided" in failure
    assert "as if contiguous" not in failure


def test_the_callers_layout_is_used_and_blamed():
    result = check(lambda x: 2 * as_if_contiguous(x), double, (torch.randn(4, 6).T,))
    assert "right for a contiguous x" in result.failures[0]


def test_a_stride_0_upstream_gradient_is_tried():
    fn = doubling(backward=lambda g: 2 * (as_if_contiguous(g) if 0 in g.stride() else g))
    (failure,) = check(fn, double, (leaf(4, 6),)).failures
    assert "out.sum().backward()" in failure
    assert "ignores that stride" in failure


def test_a_backward_that_is_wrong_for_any_ones_is_not_said_to_ignore_a_stride():
    fn = doubling(backward=lambda g: 3 * g if (g == 1).all() else 2 * g)
    (failure,) = check(fn, double, (leaf(4, 6),)).failures
    assert "wrong for contiguous ones too" in failure
    assert "stride" not in failure


def test_unwritten_memory_fails_even_when_it_usually_holds_the_right_values():
    def forward(x):
        fresh = torch.empty_like(x)
        return 2 * x + (fresh if torch.are_deterministic_algorithms_enabled() else 0)

    assert "unwritten" in check(forward, double, (torch.randn(9),)).failures[0]


def test_a_wrong_path_without_gradients_fails():
    result = check(lambda x: 2 * x if torch.is_grad_enabled() else x + 0, double, (leaf(9),))
    assert "no_grad" in result.failures[0]
    assert "failure is elsewhere" in result._repr_html_()


def test_a_result_that_varies_within_its_budget_is_reported_and_passes():
    order = torch.Generator().manual_seed(0)
    result = check(
        lambda x: serial(x[:, torch.randperm(99, generator=order)]),
        lambda x: x.sum(-1),
        (torch.randn(8, 99),),
    )
    assert result
    assert "run to run" in result.warnings[0]
    assert not check(double, double, (leaf(9),)).warnings


def test_variants_share_the_reference_calls_and_need_few_of_their_own():
    calls = []

    def counted(name):
        return lambda x: calls.append(name) or x.tanh()

    judge = Judge(counted("reference"), (leaf(8, 8),))
    judge.check(counted("first"))
    before = calls.count("reference")
    assert judge.check(counted("second"))
    assert judge.check(counted("peer"), conventions=False)
    assert calls.count("reference") == before <= 50
    assert (calls.count("second"), calls.count("peer")) == (8, 1)


@pytest.mark.slow
def test_each_calls_outputs_are_freed_even_without_the_garbage_collector():
    outputs, alive = [], []

    def forward(x):
        alive.append(sum(output() is not None for output in outputs))
        outputs.append(weakref.ref((out := 2 * x).untyped_storage()))
        return out

    gc.disable()
    try:
        result = check(doubling(forward), doubling(forward), (leaf(300, 300),))
        assert not any(output() for output in outputs)
    finally:
        gc.enable()
    assert max(alive) <= 6 < 40 <= len(alive)
    assert len(pickle.dumps(result)) < 200_000


def torch_state():
    backends = torch.backends
    switches = [backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul]
    return (
        torch.get_rng_state().tolist(),
        [state.tolist() for state in torch.cuda.get_rng_state_all()],
        [switch.fp32_precision for switch in switches],
        (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_deterministic_debug_mode()),
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tool", [lambda fn, args: check(fn, fn, args), gradcheck, tolerance])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_tensors_and_torchs_state_are_left_alone(tool, mode, device):
    x = leaf(6, 5, device=device)
    values = x.detach().clone()
    with mode():
        before = torch_state()
        result = tool(lambda x: x.tanh() + 0 * torch.rand_like(x), (x,))
        assert torch_state() == before
    assert "grad x" in list(result.df["tensor"])
    assert torch.equal(x, values)
    assert (x.grad, x._version) == (None, 0)


def test_the_reference_never_runs_in_tf32_and_the_function_runs_as_the_caller_set_it(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    seen = {"fn": [], "reference": []}

    def spy(name):
        return lambda x: seen[name].append(torch.backends.cuda.matmul.fp32_precision) or 2 * x

    assert check(spy("fn"), spy("reference"), (leaf(4),))
    assert set(seen["fn"]) == {"tf32"}
    assert set(seen["reference"]) == {"ieee"}
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_the_older_tf32_switch_stays_readable_and_is_put_back(request):
    for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("medium")
    args, seen = (leaf(4),), []
    before = torch_state()
    assert check(double, lambda x: seen.append(torch.backends.cuda.matmul.allow_tf32) or 2 * x, args)
    assert set(seen) == {False}
    assert torch_state() == before


def test_under_autocast_the_working_dtype_is_the_outputs():
    with torch.autocast("cpu", torch.bfloat16):
        result = check(torch.mm, torch.mm, (leaf(9, 32), leaf(32, 9)))
    assert result
    assert list(result.df["dtype"]) == ["bfloat16", "float32", "float32"]


def test_a_verdict_does_not_depend_on_what_ran_before():
    args = (leaf(20, 30, dtype=torch.float16),)
    alone = check(F.gelu, F.gelu, args)
    torch.manual_seed(99)
    check(F.gelu, F.gelu, (leaf(20, 30),))
    judge = Judge(F.gelu, args)
    assert not judge.check(lambda x: x.data.zero_() + x)
    assert judge.check(F.gelu).df.equals(alone.df)


def test_an_override_widens_only_what_it_names_and_every_report_says_so():
    args = (leaf(99),)
    sloppy = doubling(backward=lambda g: g * 2.00001)
    assert not check(sloppy, double, args)
    assert not check(sloppy, double, args, budget={"output": 1000})
    for budget in (1000, {"grad x": 1000}, "tf32"):
        result = check(sloppy, double, args, budget=budget)
        assert result
        reports = [repr(result), str(result), result._repr_html_(), result.plot().get_supxlabel()]
        assert all(result.override in report for report in reports)
    assert not check(doubling(backward=lambda g: g * 2.02), double, args, budget="tf32")


def test_inputs_that_test_little_are_pointed_out():
    assert "barely test" in check(torch.relu, torch.relu, (torch.zeros(9, requires_grad=True),)).warnings[0]
    assert "No gradient" in check(torch.argmax, torch.argmax, (leaf(9),)).warnings[0]


def test_pytest_prints_the_reason():
    with pytest.raises(AssertionError, match=r"output is .*× its budget\. It is the right result times a"):
        assert check(lambda x: 3 * x, double, (leaf(9),))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (1,), (500,), (3, 1), (2, 70, 300), (0, 4)])
def test_results_draw_and_users_text_stays_text(shape):
    name = "<b>$\\nope$"
    result = check(lambda x: {name: 3 * x}, lambda x: {name: 2 * x}, (leaf(*shape),))
    assert "<b>$" not in result._repr_html_()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_failure_of_shape_draws_too():
    result = check(lambda x: x[1:], double, (leaf(3),))
    assert result.failures == ["output: its shape is [2], and the reference's is [3]."]
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_an_exception_from_the_function_propagates():
    with pytest.raises(ZeroDivisionError):
        check(lambda x: 1 // 0, double, (leaf(3),))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"args": torch.ones(3)}, r"write \(x,\)"),
        ({"fn": torch.ones(3)}, "fn must be callable"),
        ({"reference": None}, "reference must be callable"),
        ({"args": (torch.empty(3, dtype=torch.float4_e2m1fn_x2),)}, "x is float4_e2m1fn_x2"),
        ({"contiguous_only": "yes"}, "must be True or False"),
        ({"ignore": torch.ones(3) > 0}, "ignore must be a function"),
        ({"ignore": lambda x: x}, "a bool tensor for output, true where it does not matter, not float32"),
        ({"ignore": lambda x: x[1:] > 0}, r"shape \[2\], which does not broadcast to output"),
        ({"ignore": lambda x: {"grad x": x > 0}}, r"tensors of this case are \['output'\]"),
        ({"args": (torch.ones(3).to_sparse(),)}, "x must be a dense tensor"),
        ({"inplace": (1,)}, r"positions of tensors in args, which are \[0\]"),
        ({"inplace": 0}, "must be a tuple"),
        ({"budget": 0}, "positive multiplier"),
        ({"budget": float("nan")}, "positive multiplier"),
        ({"budget": "loose"}, "positive multiplier"),
        ({"budget": {"grad y": 2}}, r"tensors of this case are \['output'\]"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"reference": lambda x: None}, "nothing to compare"),
        ({"reference": lambda x: "two"}, "output must be a tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(**{"fn": double, "reference": double, "args": (torch.ones(3),)} | change)
