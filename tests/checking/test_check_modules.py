"""Modules are checked as they are, with their parameters' gradients and their buffers."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfkit as pk


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


class MyLinear(nn.Module):
    """A copy of `linear` under other names, whose weight gradient is multiplied by `factor`."""

    def __init__(self, linear, factor=1.0):
        super().__init__()
        self.b, self.w = (nn.Parameter(p.detach().clone()) for p in (linear.bias, linear.weight))
        self.factor = factor

    def forward(self, x):
        w = self.w.detach()
        return F.linear(x, w + self.factor * (self.w - w) if self.factor else w, self.b)


CHECKERS = {
    "check": lambda fn, reference, args: pk.check(fn, reference, args),
    "gradcheck": lambda fn, reference, args: pk.gradcheck(fn, args),
    "tolerance": lambda fn, reference, args: pk.tolerance(fn, args, reference=reference),
}


@pytest.mark.parametrize("checker", CHECKERS.values(), ids=CHECKERS)
@pytest.mark.parametrize("factor", [1, -5, 0])
def test_a_weight_gradient_is_checked_though_no_input_requires_grad(checker, factor):
    linear = nn.Linear(12, 5)
    result = checker(MyLinear(linear, factor), linear, (torch.randn(7, 12),))
    assert result.passed == (factor == 1)
    assert result.df["tensor"].str.startswith("grad ").sum() >= 2


@pytest.mark.parametrize("factor", [1, -5])
def test_a_module_among_the_arguments(factor):
    def mine(layer, x):
        w = layer.weight.detach()
        return F.linear(x, w + factor * (layer.weight - w), layer.bias)

    result = pk.check(mine, lambda layer, x: layer(x), (nn.Linear(12, 5), leaf(7, 12)))
    assert list(result.df.query("not passed")["tensor"]) == ([] if factor == 1 else ["grad layer.weight"])


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_bfloat16_module_is_held_to_a_float32_reference_on_its_own_rounded_weights(factor):
    linear = nn.Linear(64, 32)
    result = pk.check(MyLinear(linear, factor).bfloat16(), linear, (leaf(16, 64, dtype=torch.bfloat16),))
    assert result.passed == (factor == 1)
    assert set(result.df["dtype"]) == {"bfloat16"}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


MODULES = {
    "bias before batch norm": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), (4, 3, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), (2, 6, 16)),
    "lstm": (lambda: nn.LSTM(8, 8), (5, 2, 8)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), (5, 8)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), (5, 8)),
    "tied": (tied, (5, 8)),
    "checkpointed": (lambda: Checkpointed(nn.Linear(8, 8), nn.GELU()), (5, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_torchs_modules_pass_and_are_left_as_they_were(name, dtype):
    build, shape = MODULES[name]
    module = build().to(dtype)
    twin, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    parameters, x = list(module.parameters()), leaf(*shape, dtype=dtype)
    result = pk.check(module, twin, (x,))
    assert result
    assert result.df["tensor"].str.startswith("grad ").sum() == len(parameters) + 1
    assert pk.gradcheck(module, (x,))
    for checked in (module, twin):
        torch.testing.assert_close(checked.state_dict(), before, rtol=0, atol=0)
    assert all(a is b and a.grad is None for a, b in zip(parameters, module.parameters(), strict=True))


def test_running_statistics_are_compared():
    x = leaf(32, 4)
    result = pk.check(nn.BatchNorm1d(4, momentum=0.2), nn.BatchNorm1d(4), (x,))
    assert list(result.df.query("not passed")["tensor"]) == [
        "running_mean afterwards",
        "running_var afterwards",
    ]


class Centred(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.register_buffer("mean", torch.ones(4))
        self.rate = rate

    def forward(self, x):
        out = x * self.mean
        if self.rate:
            self.mean = self.mean.lerp(x.detach().mean(0), self.rate)
        return out


@pytest.mark.parametrize(
    ("mine", "theirs", "says"),
    [(0.1, 0.1, ""), (0.2, 0.1, "mean afterwards"), (0.1, 0, "mean: the module writes")],
)
def test_a_buffer_that_is_assigned_counts_as_written(mine, theirs, says):
    module = Centred(mine)
    result = pk.check(module, Centred(theirs), (leaf(8, 4),))
    assert result.passed == (not says)
    assert says in " ".join(result.failures)
    assert module.mean.tolist() == [1] * 4


def test_a_mask_in_a_buffer_does_not_widen_the_budget():
    class Causal(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.register_buffer("mask", torch.ones(16, 16).tril())
            self.scale = scale

        def forward(self, x):
            return (self.scale * x).masked_fill(self.mask == 0, -torch.inf).softmax(-1)

    assert pk.check(Causal(1), Causal(1), (leaf(16, 16),))
    assert not pk.check(Causal(1.001), Causal(1), (leaf(16, 16),))


def test_modules_with_other_weights_fail_and_the_cause_is_named():
    result = pk.check(nn.Linear(4, 4), nn.Linear(4, 4), (leaf(3, 4),))
    assert "different values in weight and bias" in result.failures[0]


def test_a_frozen_weight_fails_unless_the_reference_is_frozen_too():
    linear = nn.Linear(4, 4)
    frozen = copy.deepcopy(linear).requires_grad_(False)
    assert "requires_grad_(False) on both" in pk.check(frozen, linear, (leaf(3, 4),)).failures[0]
    assert pk.check(frozen, frozen, (leaf(3, 4),))
    assert not pk.check(MyLinear(linear, -5), frozen, (leaf(3, 4),))


def test_a_trained_weight_that_is_cached_fails():
    class Caching(nn.Linear):
        cached = None

        def forward(self, x):
            self.cached = self.weight.detach().clone() if self.cached is None else self.cached
            return F.linear(x, self.cached + (self.weight - self.weight.detach()), self.bias)

    mine, linear = Caching(4, 4), nn.Linear(4, 4)
    mine.load_state_dict(linear.state_dict())
    assert "wrong for new values" in pk.check(mine, linear, (leaf(3, 4),)).failures[0]


def test_a_gradient_that_cannot_be_checked_is_never_passed_in_silence():
    linear, x = nn.Linear(4, 4), leaf(3, 4)
    mine = MyLinear(linear, -5)

    def functional(x):
        return F.linear(x, linear.weight.detach().to(x.dtype), linear.bias.detach().to(x.dtype))

    for result in (
        pk.check(lambda x: mine(x), linear, (x,)),
        pk.check(mine, functional, (x,)),
        pk.check(lambda x: mine(x), functional, (x,)),
        pk.gradcheck(lambda x: mine(x), (x,)),
    ):
        assert "are not checked" in result.warnings[0]
        assert result.df["tensor"].str.startswith("grad ").sum() == 1


def test_an_override_may_name_a_modules_argument_by_position():
    for name in ("grad input", "grad args[0]"):
        assert pk.check(nn.ReLU(), nn.ReLU(), (leaf(9),), budget={name: 2}).override


class RunningMean(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("mean", torch.ones(8))

    def forward(self, x):
        self.mean.data = self.mean.lerp(x.detach().mean(0), self.rate)
        return 2 * x


def test_a_buffer_that_is_updated_through_its_data_is_checked():
    args = (torch.randn(32, 8),)
    assert pk.check(RunningMean(0.1), RunningMean(0.1), args)
    assert "mean afterwards" in pk.check(RunningMean(0.2), RunningMean(0.1), args).headline


def test_equal_weights_under_other_names_get_a_warning():
    def norms(*names):
        return nn.Sequential(OrderedDict((name, nn.RMSNorm(8)) for name in names))

    args = (torch.randn(4, 8),)
    assert "may be paired with the wrong weight" in str(pk.check(norms("c", "d"), norms("a", "b"), args))
    assert not pk.check(norms("a", "b"), norms("a", "b"), args).warnings
