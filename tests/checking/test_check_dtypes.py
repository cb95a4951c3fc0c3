"""Float8, complex numbers, indices and quantized integers."""

import pytest
import torch
import torch.nn.functional as F

import perfkit as pk
from corpus.check_cases import as_if_contiguous, by_hand

FLOAT8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@FLOAT8
@pytest.mark.parametrize("out", [torch.float32, torch.bfloat16], ids=str)
def test_float8_arguments_are_exact_so_they_do_not_widen_the_budget(dtype, out):
    def reference(a, b, scale):
        return ((a.double() @ b.double()) * scale).to(out)

    args = (torch.randn(32, 64).to(dtype), torch.randn(64, 16).to(dtype), torch.tensor(0.37))
    judge = pk.checking.Judge(reference, args)
    assert judge.check(lambda a, b, scale: (a.float() @ b.float() * scale).to(out))
    assert not judge.check(lambda a, b, scale: (a.float() @ b.float() * scale * 1.03).to(out))


@FLOAT8
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_a_float8_result_must_be_rounded_right(dtype, given):
    largest = torch.finfo(dtype).max

    def reference(x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        scale = wide.abs().amax(-1, keepdim=True) / largest
        return (wide / scale).clamp(-largest, largest).to(dtype), scale

    def mine(x, factor=1.0, kept_bits=23):
        scale = x.float().abs().amax(-1, keepdim=True) / largest
        scaled = (x.float() * (factor / scale)).clamp(-largest, largest)
        return (scaled.view(torch.int32) & -1 << 23 - kept_bits).view(torch.float32).to(dtype), scale

    judge = pk.checking.Judge(reference, (torch.randn(64, 256).to(given),))
    assert judge.check(mine)
    assert not judge.check(lambda x: mine(x, factor=0.95))
    assert not judge.check(lambda x: mine(x, kept_bits=3 if dtype == torch.float8_e4m3fn else 2))


@FLOAT8
def test_gradients_beside_a_float8_weight(dtype):
    def product(x, w):
        return x @ w.to(x.dtype)

    args = (torch.randn(8, 32, requires_grad=True), torch.randn(32, 8).to(dtype))
    wrong = by_hand(product, lambda g, x, w: (1.1 * product(g, w.T), None))
    assert [pk.check(fn, product, args).passed for fn in (product, wrong)] == [True, False]
    assert [pk.gradcheck(fn, args).passed for fn in (product, wrong)] == [True, False]
    assert [pk.tolerance(fn, args, reference=product).passed for fn in (product, wrong)] == [True, False]


@FLOAT8
def test_a_gradient_through_float8(dtype):
    def cast(x):
        return (2 * x.float()).to(dtype)

    for x in (torch.randn(99), torch.randn(99).to(dtype)):
        assert pk.check(cast, cast, (x.requires_grad_(),))
        assert not pk.check(by_hand(cast, lambda g, x: (3 * g.float()).to(x.dtype)), cast, (x,))
        with pytest.raises(TypeError, match="too coarse"):
            pk.gradcheck(cast, (x,))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_arguments_and_results(dtype):
    args = tuple(torch.randn(6, 10, dtype=dtype, requires_grad=True) for _ in range(2))
    unconjugated = by_hand(torch.mul, lambda g, x, y: (g * y, g * x))
    for checker in (lambda fn: pk.check(fn, torch.mul, args), lambda fn: pk.gradcheck(fn, args)):
        result = checker(torch.mul)
        assert result
        assert set(result.df["dtype"]) == {str(dtype)[6:]}
        assert result.df["shape"][0] == [6, 10]
        assert not checker(unconjugated)
    assert set(pk.tolerance(torch.mul, args).df["dtype"]) == {"float32", "tf32"}
    assert not pk.tolerance(unconjugated, args, reference=torch.mul)
    assert pk.check(torch.fft.fft, torch.fft.fft, (args[0].conj(),))
    assert "it is real" in pk.check(torch.view_as_real, torch.clone, args[:1]).failures[0]
    assert (
        "strided" in pk.check(lambda x: as_if_contiguous(x) + 0, torch.clone, (args[0].detach(),)).failures[0]
    )


def test_rope_with_complex_frequencies_in_bfloat16():
    def rope(x, turns):
        pairs = torch.view_as_complex(x.to(turns.real.dtype).unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    args = (
        torch.randn(16, 32).bfloat16().requires_grad_(),
        torch.polar(torch.ones(16, 16), torch.randn(16, 16)),
    )
    assert pk.check(rope, rope, args)
    assert not pk.check(lambda x, turns: rope(x, turns.conj()), rope, args)
    assert len(set(pk.tolerance(rope, args).df["dtype"])) == 4


def from_the_other_end(select):
    """The same selection, with every tie broken the other way."""
    return lambda x: x.shape[-1] - 1 - select(x.flip(-1))


SELECTIONS = {
    "topk": lambda x: x.topk(50).indices,
    "topk as int32": lambda x: x.topk(50).indices.int(),
    "unsorted topk": lambda x: x.topk(50, sorted=False).indices,
    "topk by position": lambda x: x.topk(50).indices.sort().values,
    "head of argsort": lambda x: x.argsort(descending=True)[..., :50],
    "argsort": lambda x: x.argsort(),
    "argmax": lambda x: x.argmax(-1),
    "min": lambda x: x.min(-1, keepdim=True).indices,
    "router": lambda x: x.float().softmax(-1).topk(8).indices,
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_ties_may_go_either_way_and_junk_fails(select):
    x = (torch.randn(4, 2000) * 2).round().div(2).bfloat16()
    x[:, 100], x[:, 200] = x.amax(-1), x.amin(-1)
    judge = pk.checking.Judge(select, (x,))
    other = from_the_other_end(select)
    assert not torch.equal(other(x), select(x))
    assert judge.check(other, conventions=False).tested
    assert judge.check(other, conventions=False)
    for junk in (7, -1, 2000):
        assert not judge.check(lambda x, junk=junk: select(x).index_fill(-1, torch.tensor(0), junk))


def test_a_top_k_with_junk_or_repeats_fails_though_most_of_it_is_tied():
    def top(x):
        return x.topk(50)

    def with_indices(change):
        return lambda x: (top(x).values, change(top(x).indices))

    x = torch.randn(20_000).bfloat16()
    judge = pk.checking.Judge(top, (x,))
    assert judge.check(top)
    assert not judge.check(with_indices(lambda i: i.index_fill(0, torch.arange(20, 50), 7)))
    assert not judge.check(with_indices(lambda i: torch.cat([i[:-1], i[-2:-1]])))


def test_a_stable_sort_must_keep_the_order_of_equal_integers():
    keys = torch.randint(4, (64,))
    other = from_the_other_end(lambda x: x.argsort(stable=True))
    assert pk.check(other, torch.argsort, (keys,))
    assert not pk.check(other, lambda x: x.argsort(stable=True), (keys,))


def test_the_indices_of_a_max_pool():
    def pool(x):
        return F.max_pool2d(x, 2, return_indices=True)[1]

    x = torch.randn(1, 2, 16, 16).relu()
    assert pk.check(lambda x: 255 - pool(x.flip(-1, -2)).flip(-1, -2), pool, (x,))
    assert not pk.check(lambda x: pool(x).flip(-1), pool, (x,))


def test_a_quantized_integer_may_round_the_other_way_but_is_no_junk():
    def quantize(x):
        return (x * 30.7).round().clamp(-127, 127).to(torch.int8)

    x = torch.randn(64, 64).bfloat16()
    judge = pk.checking.Judge(quantize, (x,))
    assert judge.check(quantize)
    assert not judge.check(lambda x: (x * 30.7).clamp(-127, 127).to(torch.int8))
    near_a_half = (x.double() * 30.7 % 1 - 0.5).abs() < 0.01
    assert not judge.check(lambda x: quantize(x).masked_fill(near_a_half, 127), conventions=False)


def test_a_bool_result():
    judge = pk.checking.Judge(lambda x: x > 0, (torch.randn(99),))
    assert judge.check(lambda x: ~(x <= 0))
    assert not judge.check(lambda x: x > 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_must_follow_the_functions_own_choice_among_ties(dtype):
    def by_sorting(x):
        values, indices = x.sort(descending=True, stable=True)
        return values[:, :2].softmax(-1), indices[:, :2]

    def from_the_end(x):
        values, indices = x.flip(-1).sort(descending=True, stable=True)
        return values[:, :2].softmax(-1), 7 - indices[:, :2]

    def by_topk(x):
        values, indices = x.topk(2)
        return values.softmax(-1), indices

    def by_argsort(x):
        indices = x.argsort(descending=True)[:, :2]
        return x.gather(1, indices).softmax(-1), indices

    args = (torch.randn(64, 8).round().to(dtype).requires_grad_(),)
    for reference in (by_topk, by_argsort):
        assert pk.check(by_sorting, reference, args)
        assert pk.check(from_the_end, reference, args)
        assert not pk.check(lambda x: (by_sorting(x)[0], from_the_end(x)[1]), reference, args)


def test_an_unsorted_top_k_may_have_any_order_if_its_values_have_the_same():
    def reference(x):
        return tuple(x.topk(3, sorted=False))

    args = (torch.randn(8, 16),)
    assert pk.check(lambda x: tuple(t.flip(-1) for t in reference(x)), reference, args)
    assert not pk.check(lambda x: (reference(x)[0], reference(x)[1].flip(-1)), reference, args)


def test_a_repeated_index_is_called_that():
    x = torch.tensor([[0.0, 2, 1, 2]])
    right = x.topk(2).indices
    result = pk.check(lambda x: right[:, 1:].repeat(1, 2), lambda x: x.topk(2).indices, (x,))
    assert "is repeated" in result.headline


def test_a_maximum_may_share_its_gradient_among_equal_values():
    x = torch.randn(200, 1).repeat(1, 2).requires_grad_()
    assert pk.check(lambda x: x.amax(-1), lambda x: x.max(-1).values, (x,))
