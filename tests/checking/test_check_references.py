"""References that are random or have no float64 path, and what a user declares about a kernel."""

import random

import pytest
import torch
import torch.nn.functional as F

import perfkit as pk
from corpus.check_cases import as_if_contiguous, double, doubling, fused

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def dropout(x):
    return F.dropout(x, 0.25)


@DEVICES
@DTYPES
def test_a_dropout_passes_only_if_it_draws_the_same_mask_and_is_right(dtype, device):
    for x in (leaf(64, 48, dtype=dtype, device=device), leaf(48, 64, dtype=dtype, device=device).T):
        judge = pk.checking.Judge(dropout, (x,))
        assert judge.check(dropout)
        assert "it is random" in repr(judge.check(dropout))
        another = judge.check(lambda x: dropout(x.flip(0)).flip(0))
        assert (another.passed, another.tested) == (False, False)
        assert another.headline.startswith("Nothing was tested: the reference is random")
        for wrong in (torch.clone, lambda x: 0.75 * dropout(x), lambda x: F.dropout(x, 0.2)):
            assert not judge.check(wrong)
        assert judge.check(lambda x: 0.75 * dropout(x)).headline.startswith("FAILED")


def test_randomness_that_the_seed_does_not_repeat_is_named():
    def noisy(x):
        return x * random.random()

    result = pk.check(noisy, noisy, (leaf(9),))
    assert not result
    assert "torch's seed does not repeat it" in result.headline
    with pytest.raises(ValueError, match="the reference is random"):
        pk.tolerance(dropout, (leaf(99),))


def test_a_reference_whose_sums_vary_in_order_is_not_called_random():
    def shuffled_sum(x):
        return x[:, torch.randperm(x.shape[1])].sum(-1)

    half = torch.randn(8, 500)
    for x in (half, torch.cat([half, -half], -1)):
        result = pk.check(lambda x: x.sum(-1), shuffled_sum, (x,))
        assert (result.passed, result.weaker) == (True, None)


def mlp(x, w, factor=1.0):
    return F.silu(x @ w) * factor


@DEVICES
@pytest.mark.parametrize(
    ("dtype", "takes", "ran_in", "error"),
    [
        (torch.float32, [torch.float32], "float32", 1e-4),
        (torch.bfloat16, [torch.float32, torch.bfloat16], "float32", 0.04),
        (torch.bfloat16, [torch.bfloat16], "bfloat16", 0.05),
        (torch.float16, [torch.float16], "float16", 0.01),
    ],
)
def test_a_reference_with_no_float64_path_gives_a_weaker_verdict(dtype, takes, ran_in, error, device):
    def released(x, w):
        assert x.dtype in takes, "unsupported dtype"
        return mlp(x, w)

    judge = pk.checking.Judge(released, tuple(leaf(64, 64, dtype=dtype, device=device) for _ in range(2)))
    result = judge.check(fused(lambda x, w: mlp(x.flip(1), w.flip(0))))
    assert result.headline.startswith("Passed, with no float64 truth")
    assert f"ran in {ran_in}" in result.weaker
    assert "unsupported dtype" in result._repr_html_()
    assert not judge.check(fused(lambda x, w: mlp(x, w, 1 + error)))


def test_a_backward_with_no_float64_path_and_a_captured_weight_give_weaker_verdicts_too():
    def only_float32(g):
        assert g.dtype == torch.float32
        return 2 * g

    w = torch.randn(4, 4)
    assert pk.check(double, doubling(backward=only_float32), (leaf(9),)).weaker
    assert pk.check(lambda x: x @ w, lambda x: x @ w, (leaf(3, 4),)).weaker


def test_a_reference_that_is_broken_or_out_of_memory_raises():
    def too_large(x):
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("no room")
        return 2 * x

    with pytest.raises(torch.OutOfMemoryError):
        pk.check(double, too_large, (leaf(9),))
    with pytest.raises(ZeroDivisionError):
        pk.check(double, lambda x: 1 // 0, (leaf(9),))


def test_each_declaration_excuses_only_its_own_fault_and_is_reported():
    faults = {
        "contiguous_only": doubling(lambda x: 2 * as_if_contiguous(x)),
        "overwrites_upstream": doubling(backward=lambda g: g.contiguous().mul_(2)),
    }
    for keyword in faults:
        results = {
            name: pk.check(fn, double, (leaf(4, 6),), **{keyword: True}) for name, fn in faults.items()
        }
        assert {name for name, result in results.items() if result} == {keyword}
        assert f"Declared: {results[keyword].declared[0]}" in repr(results[keyword])
        assert f"{keyword}=True" in pk.check(faults[keyword], double, (leaf(4, 6),)).failures[0]


def test_autograd_makes_strided_upstream_gradients_whatever_is_declared():
    fn = doubling(backward=lambda g: 2 * as_if_contiguous(g))
    assert not pk.check(fn, double, (leaf(4, 6),), contiguous_only=True)


def test_padding_rows_may_hold_anything_and_the_others_must_be_right():
    def reference(x, w, rows):
        return x * w

    def kernel(x, w, rows, factor=1.0):
        out = torch.empty_like(x)
        out[:rows] = x[:rows] * w * factor
        return out

    def padding(x, w, rows):
        return torch.arange(len(x))[:, None] >= rows

    args = (leaf(64, 32, dtype=torch.bfloat16), leaf(32, dtype=torch.bfloat16), 4)
    assert not pk.check(kernel, reference, args)
    result = pk.check(kernel, reference, args, ignore=padding)
    assert (result.passed, result.declared) == (True, ("some elements do not matter",))
    assert not pk.check(lambda *args: kernel(*args, factor=1.03), reference, args, ignore=padding)
    assert not pk.check(lambda x, w, rows: kernel(x, w, rows - 1), reference, args, ignore=padding)


def test_a_gradient_can_be_ignored_in_part_and_ignoring_everything_does_not_pass():
    fn = doubling(backward=lambda g: (2 * g).index_fill(0, torch.tensor(0), 9))
    assert pk.check(fn, double, (leaf(9),), ignore=lambda x: {"grad x": torch.arange(9) == 0})
    result = pk.check(torch.sin, double, (torch.randn(9),), ignore=lambda x: torch.tensor(True))
    assert not result
    assert result.headline.startswith("Nothing was tested")


def test_a_rare_error_of_rounding_size_in_tiny_elements_is_a_warning_and_a_common_one_fails():
    x = torch.randn(100, 100).bfloat16()
    x[:10] *= 1e-6

    def doubled_twice(count):
        return lambda x: 2 * x * (1 + (torch.arange(x.numel()).view(x.shape) < count).to(x.dtype))

    result = pk.check(doubled_twice(5), double, (x,))
    assert result
    assert "5 of 10,000 elements" in result.warnings[0]
    assert not pk.check(doubled_twice(100), double, (x,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_wide_budgets_of_small_elements_do_not_hide_an_error_in_the_large_ones(dtype):
    targets = torch.randint(5000, (32,))
    judge = pk.checking.Judge(lambda x: F.cross_entropy(x, targets), (leaf(32, 5000, dtype=dtype),))
    assert judge.check(lambda x: F.cross_entropy(x, targets), conventions=False)
    steeper = fused(lambda x: F.cross_entropy(x + 0.02 * (x - x.detach()), targets))
    assert not judge.check(steeper, conventions=False)


@pytest.mark.parametrize("keys", [1, 2, 16])
def test_fused_attention_passes_for_one_sharp_query_whose_gradient_cancels(keys):
    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    for seed in range(3):
        torch.manual_seed(seed)
        args = [(3 * torch.randn(1, 1, n, 64)).bfloat16().requires_grad_() for n in (1, keys, keys)]
        assert pk.checking.Judge(plain, args).check(F.scaled_dot_product_attention, conventions=False)


def test_a_reference_may_use_torch_func():
    def slope(x):
        return torch.func.grad(lambda x: x.sin().sum())(x)

    assert pk.check(torch.cos, slope, (leaf(9),))
    assert not pk.check(torch.sin, slope, (leaf(9),))


@pytest.mark.slow
def test_the_figure_says_what_was_declared_and_that_the_verdict_is_weaker():
    def released(x):
        if x.dtype != torch.float16:
            raise TypeError("it takes only float16")
        return x.sin()

    result = pk.check(torch.sin, released, (torch.randn(99).half(),), contiguous_only=True)
    caption = " ".join(result.plot().get_supxlabel().split())
    assert result.weaker in caption
    assert "the inputs are always contiguous" in caption


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_attention_passes_when_keys_and_values_have_a_mean(dtype):
    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    args = [(torch.randn(1, 1, 256, 64) + mean).to(dtype).requires_grad_() for mean in (0, 2, 2)]
    judge = pk.checking.Judge(plain, args)
    assert judge.check(F.scaled_dot_product_attention, conventions=False)
    assert not judge.check(lambda *args: F.scaled_dot_product_attention(*args, scale=1.02 / 8), False)


@pytest.mark.parametrize("seed", range(3))
def test_float32_attention_passes_for_one_key_which_gets_no_gradient(seed):
    torch.manual_seed(seed)
    args = [torch.randn(1, 2, 1, 64, requires_grad=True) for _ in range(3)]
    result = pk.check(F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, args)
    assert result
    assert "grad q and grad k: these inputs barely test it" in str(result)


def test_a_case_with_no_gradient_lends_no_budget_to_the_second_call():
    def saturated(x, bias):
        return F.layer_norm(x + bias, [16]).mul(x.abs().mean()).clamp(-1, 1)

    x = (1.5 * torch.tensor([1.0, -1.0]).repeat(4, 8) + 0.01 * torch.randn(4, 16)).requires_grad_()
    assert pk.check(saturated, saturated, (x, torch.randn(4, 1).mul(0.01).requires_grad_()))


def test_ignoring_every_element_tests_nothing():
    result = pk.check(
        lambda x: 0 * x, torch.tanh, (leaf(9),), ignore=lambda x: torch.ones(9, dtype=torch.bool)
    )
    assert not result
    assert not result.tested
