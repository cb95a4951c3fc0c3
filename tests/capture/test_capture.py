"""The cases that a model really runs, and sweeps over them."""

import copy
import functools
import random
import sys

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import perfkit as pk
from perfkit.ops import deform_conv, expand_as, lerp
from tests import synthetic

ANYWHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def softmax_op(*variants, **options):
    def make_inputs(rows, cols, dtype, device):
        return (torch.randn(rows, cols, dtype=dtype, device=device, requires_grad=True),)

    named = {f"v{number}": fn for number, fn in enumerate(variants or [lambda x: x.log_softmax(-1).exp()])}
    options.setdefault("cases", [{"rows": 8, "cols": 8}])
    return pk.Op("mine", make_inputs, lambda x: torch.softmax(x, dim=-1), named, **options)


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def test_every_spelling_of_a_torch_function_is_one_case():
    def model(x):
        torch.softmax(x, -1), x.softmax(dim=-1), functional.softmax(x, -1), nn.Softmax(-1)(x)
        torch.softmax(input=x, dim=-1), torch.ops.aten.softmax.int(x, -1)
        return x.detach().half().t().softmax(0)

    for op in (torch.softmax, functional.softmax, torch.Tensor.softmax, "softmax", "torch.softmax"):
        first, second = pk.capture(model, (leaf(3, 5),), op)
        first.pop("label", None)
        assert first == {
            "input": [3, 5],
            "dim": -1,
            "input.requires_grad": True,
            "dtype": "float32",
            "model calls": 6,
        }
        traits = {"input.strides": [1, 5], "input.requires_grad": False}
        assert second == {"input": [5, 3], "dim": 0, **traits, "dtype": "float16", "model calls": 1}


def test_ops_inside_torchs_attention_are_seen_and_labelled():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.MultiheadAttention(8, 2) for _ in range(3))

        def forward(self, x, *, scale):
            return [head(x, x, x * scale) for head in self.heads]

    capture = functools.partial(pk.capture, Attention(), (leaf(5, 2, 8),), kwargs={"scale": 2})
    assert capture(softmax_op()) == [
        {"rows": 20, "cols": 5, "dtype": "float32", "model calls": 3, "label": "heads.0 and 2 more"}
    ]
    assert sum(case["model calls"] for case in capture(functional.linear)) == 3 * 4


@pytest.mark.slow
@ANYWHERE
def test_lerp_is_counted_once_however_it_is_called(where):
    def model(x, y, w):
        torch.lerp(x, y, 0.5), x.lerp(y, 0.5), lerp.lerp(x, y, 0.5), torch.lerp(input=x, end=y, weight=0.5)
        return lerp.lerp(x.half(), y.half().detach(), w)

    args = leaf(4, 1, device=where), leaf(4, 6, device=where), leaf(device=where)
    shapes, traits = {"x": [4, 1], "y": [4, 6]}, {"y.requires_grad": False, "weight.dtype": "float32"}
    cases = pk.capture(model, args, lerp.OP)
    assert cases == [
        {**shapes, "weight": 0.5, "dtype": "float32", "model calls": 4},
        {**shapes, "weight": [], **traits, "dtype": "float16", "model calls": 1},
    ]
    results = pk.sweep(
        lerp.OP, cases, variants=[[*lerp.OP.variants][-1] if where == "cuda" else "torch eager"], device=where
    )
    assert [row.status for row in results.rows] == ["ok", "ok"]
    assert results.weighted.total_us[0] > 0


def test_expand_as_takes_only_a_shape_from_the_other_tensor():
    def model(x, y):
        return x.expand_as(y), expand_as.expand_as(x, y.t().contiguous().t().double())

    assert pk.capture(model, (leaf(4, 1), leaf(4, 6)), expand_as.OP) == [
        {"x": [4, 1], "other": [4, 6], "dtype": "float32", "model calls": 2}
    ]


def test_deformable_convolution_as_a_function_and_a_module_and_a_drop_in():
    options = {"kernel_size": (3, 1), "stride": 2, "groups": 2}
    theirs, ours = torchvision.ops.DeformConv2d(4, 6, **options), deform_conv.DeformConv2d(4, 6, **options)

    def model(x, offset):
        theirs(x, offset), ours(x, offset)
        for function in (torchvision.ops.deform_conv2d, deform_conv.deform_conv2d):
            function(x, offset, theirs.weight, bias=theirs.bias, stride=2)

    args = leaf(1, 4, 7, 5).contiguous(memory_format=torch.channels_last), leaf(1, 12, 3, 3)
    (case,) = pk.capture(model, args, deform_conv.OP)
    made = deform_conv.OP.make(case, "float32", torch.device("cpu"))
    assert (case["model calls"], case["offset_groups"], made[-1]) == (4, 2, None)
    wanted = [(x.shape, x.stride()) for x in (*args, theirs.weight, theirs.bias)]
    assert [(x.shape, x.stride()) for x in made[:4]] == wanted
    assert deform_conv.OP.reference(*made).shape == theirs(*args).shape


@pytest.mark.parametrize("cases", [[], [{"rows": 8, "cols": 8}]])
def test_a_users_op_needs_no_ceremony(cases):
    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.softmax(-1)

    class Other(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.exp()

    def blocked(x, block):
        return x.softmax(-1)

    def model(x):
        x.softmax(1), functional.softmax(x[None], dim=-1), Mine.apply(x), Other.apply(x), blocked(x, 64)
        return x.softmax(0)

    op = softmax_op(Mine.apply, functools.partial(blocked, block=32), cases=cases)
    with pytest.warns(UserWarning, match=r"1 of the model's 5 calls .* input=\[3,5\] dim=0"):
        assert pk.capture(model, (leaf(3, 5),), op) == [
            {"rows": 3, "cols": 5, "dtype": "float32", "model calls": 4}
        ]


def test_keys_are_found_among_sizes_and_arguments():
    def make_inputs(n, c, side, k, stride, dtype, device):
        shapes = (n, c, side, side), (k, c, 3, 3)
        return *(leaf(*shape, dtype=dtype, device=device) for shape in shapes), stride

    def conv(x, weight, stride):
        return functional.conv2d(x, weight, stride=stride)

    op = pk.Op("conv", make_inputs, conv, {"mine": conv}, [{"n": 4, "c": 4, "side": 4, "k": 4, "stride": 1}])
    (case,) = pk.capture(nn.Conv2d(3, 5, 3, stride=2, bias=False), (leaf(2, 3, 9, 9),), op)
    assert [case[key] for key in ("n", "c", "side", "k", "stride", "label")] == [2, 3, 9, 5, 2, "Conv2d"]


def test_an_op_can_say_what_to_watch_and_how_to_read_it():
    op = softmax_op(
        watch=["log_softmax"], translate=lambda call: dict(zip(("cols", "rows"), call["input"], strict=True))
    )
    (case,) = pk.capture(lambda x: (x.softmax(1), x.log_softmax(0)), (leaf(3, 5),), op)
    assert (case["rows"], case["cols"], case["model calls"]) == (5, 3, 1)


@pytest.mark.slow
@ANYWHERE
def test_a_sweep_rebuilds_strides_dtypes_and_gradients(where, tmp_path):
    def outline(x):
        return x.shape, x.stride(), x.dtype, x.requires_grad

    x, seen = leaf(6, 10, device=where), set()
    views = [x.t(), x[:, ::2], x[:1].expand(6, 10), x.detach().bfloat16(), x[0].unfold(0, 4, 1), x[:0]]
    op = softmax_op(lambda x: seen.add(outline(x)) or x.softmax(-1), peers={})
    cases = pk.capture(lambda: [view.softmax(-1) for view in views * 2], (), op)
    results = pk.sweep(op, pk.read_cases(cases.save(tmp_path / "cases.json")), device=where)
    assert seen >= set(map(outline, views))
    assert [(row.status, row.calls) for row in results.rows] == [("ok", 2)] * len(views)
    assert "backward" not in results.rows[3].timings
    assert pk.read_cases(results.save(tmp_path / "results.json")) == cases


def test_a_plain_functions_cases_run_on_an_op_with_its_names():
    def make_inputs(input, dim, dtype, device):
        return torch.randn(input, dtype=dtype, device=device), dim

    cases = pk.capture(lambda x: x.t().softmax(0), (leaf(3, 5),), torch.softmax)
    op = pk.Op("softmax", make_inputs, torch.softmax, {"mine": functional.softmax}, cases)
    x, dim = op.make(cases[0], "float32", torch.device("cpu"))
    assert (x.stride(), x.requires_grad, dim) == ((1, 5), True, 0)


@pytest.mark.slow
def test_no_grad_autocast_and_compile_are_taken_into_account():
    model, x = nn.Sequential(nn.Linear(5, 4)), leaf(3, 5)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        (case,) = pk.capture(torch.compile(model, backend="eager"), x, functional.linear)
    assert (case["dtype"], case["weight"], case["weight.requires_grad"]) == ("bfloat16", [4, 5], False)
    assert "weight.dtype" not in case


@ANYWHERE
@pytest.mark.parametrize("fails", [False, True])
def test_a_training_step_leaves_no_trace(where, fails):
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Softmax(-1)
    )
    model, x = model.to(where), torch.randn(8, 5, device=where)
    model[1].weight.grad = grad = torch.ones(5, 5, device=where)
    state, given = copy.deepcopy(model.state_dict()), x.clone()

    def step(x):
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=random.random()).step()
        model.eval()
        assert not fails

    def draws():
        return random.random(), torch.rand(1, device=where).item()

    random.seed(1), torch.manual_seed(1)
    expected = draws()
    random.seed(1), torch.manual_seed(1)
    if fails:
        with pytest.raises(AssertionError):
            pk.capture(step, (x,), "softmax")
    else:
        assert pk.capture(step, (x,), "softmax")[0]["label"] == "4"
    assert draws() == expected
    torch.testing.assert_close((model.state_dict(), x), (state, given), rtol=0, atol=0)
    assert (model.training, model[1].bias.grad, sys.getprofile()) == (True, None, None)
    assert model[1].weight.grad is grad
    assert grad.eq(1).all()


def test_an_earlier_graph_can_still_run_backward():
    model, x = nn.Sequential(nn.BatchNorm1d(5), nn.Softmax(-1)), leaf(8, 5)
    loss = model(x).square().sum()
    pk.capture(model, (x,), "softmax")
    loss.backward()
    assert model[0].num_batches_tracked == 1
    assert x.grad.any()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lerp.OP, "never called lerp"),
        ("sofmax", "no function 'sofmax'"),
        (dict, "an Op or a function"),
        (softmax_op(), "1 of the model's 1 calls .* `translate`"),
    ],
)
def test_nothing_captured_is_an_error(op, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pk.capture(nn.Softmax(0), (leaf(3, 5),), op)


@pytest.mark.slow
def test_captured_cases_go_through_a_worker_and_the_explorer():
    cases = pk.capture(lambda x: x.t().lerp(x.t().detach(), 0.5), (leaf(4, 6),), lerp.OP)
    options = {"variants": ["torch eager"], "device": "cpu"}
    for results in (
        pk.sweep(lerp.OP, cases, isolate=True, **options),
        pk.explore(lerp.OP, cases, **options).results,
    ):
        (row,) = results.rows
        assert (row.status, row.calls, row.case["x.strides"], row.case["y.requires_grad"]) == (
            "ok",
            1,
            [1, 6],
            False,
        )


def counted(scale=1, **changes):
    times = {"old": (10, 100), "new": (5, 120), "torch": (8, 80)}
    return synthetic.results(
        *(
            synthetic.row(scale * us, scale * us, n=n, calls=calls, variant=name, limit_us={"forward": 2})
            .model_copy(update={"role": "peer"} if name == "torch" else {})
            .model_copy(update=changes if (name, n) == ("new", 1) else {})
            for name, both in times.items()
            for n, (us, calls) in enumerate(zip(both, (50, 1), strict=True))
        )
    )


@pytest.mark.slow
def test_time_is_weighted_by_calls_wherever_it_is_shown(tmp_path):
    results = pk.load(counted().save(tmp_path / "results.json"))
    table = results.weighted.set_index("variant")
    assert table.total_us.to_dict() == {"old": 1200, "new": 740, "torch": 960}
    assert [*table.loc["new", ["speedup", "vs_best_peer", "share_of_limit"]]] == [
        1200 / 740,
        960 / 740,
        102 / 740,
    ]
    report = (results.export(tmp_path / "out") / "report.md").read_text(encoding="utf-8")
    for text in (repr(results), results._repr_html_(), report):
        assert all(part in text.lower() for part in ("weighted by calls", "50 calls", "740", "1.62×"))
    assert "'model calls': 50" in report
    report = (pk.compare(counted(2), results).export(tmp_path / "both") / "report.md").read_text(
        encoding="utf-8"
    )
    assert "| 1,480 | 740 | 2.00× |" in report


def test_a_weighted_sum_hides_no_wrong_or_missing_case():
    wrong, crashed = (
        counted(**changes).weighted.iloc[1]
        for changes in ({"status": "wrong"}, {"status": "crashed", "timings": {}})
    )
    assert (wrong.status, wrong.total_us, crashed.status) == ("wrong", 740, "crashed")
    assert wrong[["speedup", "vs_best_peer", "share_of_limit"]].isna().all()
    assert crashed[["total_us", "speedup"]].isna().all()


def test_dtypes_are_added_up_only_when_one_model_ran_both():
    def totals(*rows):
        rows = [synthetic.row(10, n=n, dtype=dtype, calls=3) for n, dtype in rows]
        return synthetic.results(*rows).weighted.set_index("dtype").total_us.to_dict()

    assert totals((1, "float32"), (1, "float16")) == {"float32": 30, "float16": 30}
    assert totals((1, "float32"), (2, "float16")) == {"float32 and float16": 60}


@pytest.mark.slow
def test_cases_that_a_dtype_makes_equal_add_their_calls():
    cases = [{"rows": 2, "cols": 2, "dtype": dtype, "model calls": 3} for dtype in ("float16", "bfloat16")]
    assert {row.calls for row in pk.sweep(softmax_op(), cases, dtypes=["float32"], device="cpu").rows} == {6}


def test_an_op_may_have_a_key_called_calls():
    def inputs(calls, dtype, device):
        return (torch.ones(calls, dtype=dtype, device=device),)

    op = pk.Op("neg", inputs, torch.neg, {"mine": torch.neg}, [{"calls": 2}, {"calls": 3}], peers={})
    rows = pk.sweep(op, device="cpu", progress=False).rows
    assert [(row.case, row.calls, row.status) for row in rows] == [({"calls": n}, None, "ok") for n in (2, 3)]
