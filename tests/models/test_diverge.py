"""pk.diverge on torch modules."""

import copy
import dataclasses
import multiprocessing
import sys
import threading
import weakref

import pytest
import torch
import torchvision
from torch import nn

import perfkit as pk
from corpus.planted_faults import Transformer, trials
from perfkit.learn.stories import backends as backends_story
from perfkit.models import Backend, Divergence, compare_backends

pytestmark = pytest.mark.usefixtures("_one_thread")


def convnet():
    block = torchvision.models.resnet.BasicBlock  # calls one in-place ReLU twice, and adds between modules
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(inplace=True), block(16, 16), block(16, 16)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)).eval()


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def with_fault(model, name, corrupt=lambda y: y * 1.05):
    model = copy.deepcopy(model)
    model.get_submodule(name).register_forward_hook(lambda module, args, y: corrupt(y))
    return model


class Calls(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("subject", ["convnet", "transformer"])
def test_planted_faults_are_named_and_correct_runs_are_not_blamed(subject, where):
    model, x = convnet(), torch.randn(2, 3, 12, 12)
    if subject == "transformer":
        model, x = Transformer(2, 32).eval(), torch.randint(1000, (2, 16))
    rows = list(trials(model.to(where), x.to(where), faults=15, seed=0))
    assert len(rows) >= 20
    assert [row for row in rows if not row["right"] or row["first"] != row["planted"]] == []


def test_rounding_that_piles_up_past_every_budget_is_not_a_fault():
    model = nn.Sequential(*(layer for _ in range(30) for layer in (nn.Linear(64, 64), nn.Tanh())))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.4)
    found = pk.diverge(model, copy.deepcopy(model).bfloat16(), (torch.randn(8, 64),))
    assert found.first is None
    assert found.output_error > 5 * found.df.budget.max()


def test_a_layer_whose_terms_cancel_gets_a_wider_budget():
    model, x = nn.Sequential(nn.LayerNorm(64)), torch.randn(8, 64) + 50
    found = pk.diverge(model, copy.deepcopy(model).bfloat16(), (x,))
    assert found.passed
    assert found.df.own_error[0] > 0.03


def test_half_precision_that_nobody_asked_for_is_a_fault():
    model = mlp()
    assert pk.diverge(
        model, with_fault(model, "1", lambda y: y.half().float()), (torch.randn(8, 64),)
    ).wrong == ["1"]


def test_autocast_from_a_wrapper_or_from_the_caller_is_allowed_for():
    def under_autocast(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(x)

    model, args = mlp(), (torch.randn(8, 64),)
    assert pk.diverge(model, Calls(under_autocast, inner=model), args).passed
    assert pk.diverge(model, Calls(under_autocast, inner=with_fault(model, "1")), args).wrong == ["1"]
    with torch.autocast("cpu", torch.bfloat16):
        found = pk.diverge(model, model, args)
    assert found.passed
    assert set(found.df.precision) == {"bfloat16"}


@pytest.mark.slow
def test_every_fault_is_found_even_after_a_nan():
    model = convnet()
    faulty = with_fault(with_fault(model, "2.conv1", lambda y: y * torch.nan), "3.bn2")
    found = pk.diverge(model, faulty, (torch.randn(1, 3, 8, 8),))
    assert (found.first, found.wrong) == ("2.conv1", ["2.conv1", "3.bn2"])
    assert "NaN" in found.problem
    assert Divergence.model_validate_json(found.model_dump_json()).df.equals(found.df)
    assert found.plot()._repr_png_()


def test_an_overflow_is_named_and_a_mask_is_not_one():
    model = mlp()
    model[0].weight.data *= 1e3
    found = pk.diverge(model, copy.deepcopy(model).half(), (torch.randn(8, 64) * 1e3,))
    assert found.wrong == ["0"]
    assert "overflows" in found.problem
    masked = Calls(
        lambda self, x: self.soft(self.a(x).masked_fill(x < 0, torch.finfo(x.dtype).min)),
        a=nn.Linear(64, 64),
        soft=nn.Softmax(-1),
    )
    assert pk.diverge(masked, copy.deepcopy(masked).half(), (torch.randn(8, 64),)).passed


def test_a_fault_between_modules_is_charged_to_their_caller():
    def model(factor):
        inner = Calls(lambda self, x: self.b(self.a(x) + factor * x), a=layers[0], b=layers[2])
        return nn.Sequential(nn.Tanh(), inner)

    layers, args = mlp(), (torch.randn(8, 64),)
    found = pk.diverge(model(1), model(1.001), args)
    assert found.wrong == ["1"]
    assert "the input that it gives 1.b" in found.problem
    assert pk.diverge(model(1)[1], model(1.001)[1], args).first == "(model)"


def test_the_second_call_of_a_module_has_its_own_row():
    model = Calls(lambda self, x: self.a(self.a(x)[:4]), a=nn.Linear(64, 64))
    table = pk.diverge(model, with_fault(model, "a", lambda y: y + (len(y) == 4)), (torch.randn(8, 64),)).df
    assert table[table.layer == "a"].verdict.tolist() == ["ok", "wrong"]


def test_an_in_place_layer_whose_result_is_dropped():
    model = Calls(lambda self, x: (y := self.a(x), self.relu(y))[0], a=nn.Linear(64, 64), relu=nn.ReLU(True))
    assert pk.diverge(model, copy.deepcopy(model).half(), (torch.randn(8, 64),)).passed


def test_nested_outputs():
    box = dataclasses.make_dataclass("Box", ["value"])

    def model(shift):
        inner = Calls(lambda self, x: {"a": x.sin(), "b": [None, box(x.cos() + shift)], "c": x.argmax(1)})
        return Calls(lambda self, x: self.inner(x), inner=inner)

    found = pk.diverge(model(0), model(0.01), (torch.randn(8, 64),))
    assert found.wrong == ["inner"]
    assert "['b'][1]['value']" in found.problem


def test_a_fused_block_is_judged_whole():
    def model(scale):
        fused = Calls(
            lambda self, x: scale * torch.tanh(x @ self.a.weight.T + self.a.bias), a=plain.a, b=plain.b
        )
        return nn.Sequential(fused, nn.ReLU())

    plain, args = (
        Calls(lambda self, x: self.b(self.a(x)), a=nn.Linear(64, 64), b=nn.Tanh()),
        (torch.randn(8, 64),),
    )
    correct = pk.diverge(nn.Sequential(plain, nn.ReLU()), model(1), args)
    assert correct.passed
    assert "not called alike" in correct.notes[0]
    assert pk.diverge(nn.Sequential(plain, nn.ReLU()), model(1.01), args).wrong == ["0"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_layers_on_nested_tensors_are_judged_by_their_caller():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    model = Calls(lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask), encoder=encoder).eval()
    faulty = copy.deepcopy(model)
    faulty.encoder.layers[1].linear1.weight.data *= 1.1
    found = pk.diverge(model, faulty, (torch.randn(2, 7, 32), torch.arange(7) >= torch.tensor([[5], [7]])))
    assert found.wrong == ["encoder"]
    assert "encoder.layers.1.linear1" not in set(found.df.layer)


@pytest.mark.slow
def test_compiled_code_really_runs_and_is_judged_whole():
    def miscompile(graph, inputs):
        return lambda *args: [output * 1.01 for output in graph(*args)]

    model = nn.Sequential(Calls(lambda self, x: self.a(x).sin(), a=nn.Linear(64, 64)), nn.ReLU())
    compiled = nn.Sequential(torch.compile(model[0], backend=miscompile), model[1])
    assert pk.diverge(model, compiled, (torch.randn(8, 64),)).wrong == ["0"]


@pytest.mark.slow
def test_the_notebooks_faults_are_found_and_go_on_to_check():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    faulty = backends_story.engine(model, cache=True, shortcut=True)
    found = pk.diverge(model, faulty, (torch.randn(1, 3, 40, 40),))
    verdicts = found.df.set_index("layer").verdict
    assert verdicts[verdicts != "ok"].to_dict() == {"maxpool": "wrong on new inputs", "avgpool": "wrong"}
    assert found.inputs[0].is_contiguous(memory_format=torch.channels_last)
    assert not pk.check(*found.suspect)
    assert pk.check(model.maxpool, found.suspect[1], found.inputs)


def test_models_and_inputs_are_left_as_they_were():
    table = torch.randn(8, 64)  # outside the model, and passed through a layer
    model = Calls(
        lambda self, x: self.drop(self.norm(self.relu(x))) + self.same(table),
        relu=nn.ReLU(True),
        norm=nn.BatchNorm1d(64),
        drop=nn.Dropout(),
        same=nn.Identity(),
    )
    other, x = with_fault(model, "norm"), torch.randn(8, 64)
    other.function = lambda self, x: self.drop(self.norm(self.relu(x))) + self.same(wrong_table)
    wrong_table = table + 1

    def state():
        tensors = [x, table, wrong_table, *model.buffers(), *other.buffers(), torch.get_rng_state()]
        hooks = [
            len(m._forward_hooks) + len(m._forward_pre_hooks) for m in (*model.modules(), *other.modules())
        ]
        return [tensor.tolist() for tensor in tensors], hooks, model.training

    before = state()
    found = pk.diverge(model, other, (x,))
    assert state() == before
    assert found.wrong == ["norm", "(model)"]
    assert "Random numbers are drawn in drop" in found.notes[0]


def test_few_activations_are_alive_at_once():
    model, alive, most = nn.Sequential(*(nn.Tanh() for _ in range(40))), weakref.WeakSet(), []
    for layer in model:
        layer.register_forward_hook(
            lambda m, a, y: (alive.add(y.untyped_storage()), most.append(len(alive))) and y
        )
    assert pk.diverge(model, model, (torch.randn(64, 64),)).passed
    assert max(most) <= 12


def test_an_exception_names_its_layer_and_breaks_no_later_call():
    model, args = mlp(), (torch.randn(8, 64),)
    with pytest.raises(ZeroDivisionError) as raised:
        pk.diverge(model, with_fault(model, "1", lambda y: 1 / 0), args)
    assert raised.value.__notes__ == ["This came from the model, in 1."]
    assert pk.diverge(model, model, args).passed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: pk.diverge(m, m, x), "such as"),
        (lambda m, x: pk.diverge(m, m, ()), "no dense tensor"),
        (lambda m, x: pk.diverge(m, lambda x: x, (x,)), "not a function"),
        (lambda m, x: pk.diverge(m, nn.LazyLinear(4), (x,)), "lazy"),
        (lambda m, x: pk.diverge(m, m, (x,)).inputs, "No layer is wrong"),
        (lambda m, x: Backend(m, autocast=True), "autocast is"),
        (lambda m, x: compare_backends(m, [m], (x,)), "dict of models"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(mlp(), torch.randn(8, 64))


@pytest.mark.slow
def test_a_table_of_backends_and_names_that_stay_text():
    name = "<b>$\\oops$"
    model = Calls(lambda self, x: getattr(self, name)(x), **{name: nn.Linear(64, 64)})
    ways = {"half": copy.deepcopy(model).half(), name: with_fault(model, name)}
    table = compare_backends(model, ways, (torch.randn(8, 64),), budget_s=0.01)
    assert table.df.first_wrong.fillna("").tolist() == ["", name]
    assert table.df.output_error[1] == pytest.approx(0.05, rel=0.01)
    assert (table.df.wall_ms > 0).all()
    for shown in (table, table[name]):
        assert name not in shown._repr_html_()
        assert "Measured now on" in repr(shown)
        assert shown.plot()._repr_png_()


@pytest.mark.gpu
def test_a_fall_back_to_the_cpu_is_stated():
    model = mlp()
    detour = copy.deepcopy(model).cuda()
    detour[1] = Calls(lambda self, x: x.cpu().tanh().cuda())
    found = pk.diverge(model, Backend(detour, tf32=False), (torch.randn(8, 64),))
    assert found.passed
    assert found.df.ran_on.tolist()[:3] == ["cuda:0", "cpu + cuda:0", "cuda:0"]
    assert found.notes == ["Work ran on the CPU, not on cuda:0, in 1."]


@pytest.mark.gpu
def test_tf32_is_allowed_only_where_there_is_a_product():
    model = mlp().cuda()
    found = pk.diverge(model, Backend(model, tf32=True), (torch.randn(256, 64),))
    assert found.passed
    assert found.df.precision.tolist()[:3] == ["tf32", "float32", "tf32"]


def test_a_cache_round_a_whole_block_is_caught_though_no_address_comes_twice():
    reference = nn.Sequential(mlp(), mlp())
    model, cache = copy.deepcopy(reference), {}
    # The cache keeps each input alive, so the allocator cannot give its address again.
    model[1].register_forward_hook(
        lambda _, args, y: cache.setdefault(args[0].data_ptr(), (args[0], y.clone()))[1].clone()
    )
    assert pk.diverge(reference, model, (torch.randn(4, 64),)).wrong == ["1"]


def test_a_block_that_adds_to_a_list_is_not_called_twice():
    def add(self, x, seen):
        seen.append(self.layer(x))
        return torch.cat(seen)

    block = Calls(add, layer=nn.Linear(8, 8))
    reference = Calls(lambda self, x: self.block(x, []) + x, block=block)
    assert pk.diverge(reference, copy.deepcopy(reference), (torch.randn(3, 8),))


@pytest.mark.parametrize(
    ("model", "x", "passes"),
    [
        (mlp(), torch.full([4, 64], torch.nan), False),
        (nn.Dropout(), torch.ones(4, 64), False),
        (nn.Sequential(nn.Sequential(nn.Dropout()), nn.Dropout()), torch.ones(4, 64), False),
        (Calls(lambda self, x: None), torch.ones(4, 64), False),
        (mlp(), torch.ones(0, 64), True),
    ],
    ids=["nan", "random", "random in containers", "no output", "empty"],
)
def test_nothing_tested_is_in_every_headline(model, x, passes):
    table = compare_backends(model, {"copy": copy.deepcopy(model)}, (x,), budget_s=0.01)
    saved = Divergence.model_validate_json(table["copy"].model_dump_json())
    for shown in (table, table["copy"], saved):
        assert bool(shown) == shown.passed == passes
        assert repr(shown).startswith("Nothing was tested")
    for shown in (table, saved):
        assert shown.plot().get_suptitle().startswith("Nothing was tested")


def test_layers_of_nan_after_correct_ones_are_counted_and_numbers_there_are_wrong():
    model = nn.Sequential(nn.Tanh(), Calls(lambda self, x: (x - 2).sqrt()))
    args = (torch.randn(4, 8),)
    found = pk.diverge(model, model, args)
    assert found
    assert found.df.verdict.tolist() == ["ok", "not tested", "not tested"]
    assert "Not judged: 2 of 3 calls" in found.headline
    assert "The output is off by" not in repr(found)
    assert pk.diverge(model, with_fault(model, "1", torch.nan_to_num), args).wrong == ["1"]


def test_a_pass_that_stops_early_does_not_pass():
    def route(self, x):  # the sum rounds to 1 in bfloat16
        return self.a(x) if (self.first(x) * 0 + 1 + 2**-12).max() > 1 else self.first(x)

    reference = Calls(route, first=nn.Linear(8, 8), a=nn.Tanh())
    model = copy.deepcopy(reference).bfloat16()
    model.function = lambda self, x: (self.first(x), self.a(x))[1]
    found = pk.diverge(reference, model, (torch.randn(4, 8),))
    assert not found
    assert found.first is None
    assert repr(found).startswith("Unfinished")


def test_backends_are_false_if_one_is_wrong_and_hundreds_have_no_exponent():
    model, args = mlp(), (torch.randn(8, 64),)
    assert compare_backends(model, {"same": model}, args, budget_s=0.01)
    table = compare_backends(
        model, {"same": model, "bad": with_fault(model, "2", lambda y: y * 581)}, args, budget_s=0.01
    )
    assert not table
    assert "off by 580 of its RMS" in repr(table["bad"])
    assert "off by 580" in table["bad"].plot().get_suptitle()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_comparison_can_compare_too():
    inside, resume = threading.Event(), threading.Event()
    waiting = Calls(lambda self, x: (inside.set(), resume.wait(), x.sin())[-1])
    model, args = mlp(), (torch.randn(8, 64),)
    assert pk.diverge(model, model, args)
    parent = threading.Thread(target=pk.diverge, args=(waiting, waiting, args))
    parent.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not pk.diverge(model, model, args))
    )
    child.start()
    resume.set()
    parent.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
