"""pk.diverge and pk.snapshot name the right layer, in models as transformers and timm give them."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import perfkit as pk
from corpus.real_models import NAMES, build
from perfkit.models import Backend, Divergence, compare_backends

# In the order of the forward pass. Each has a weight.
LAYERS = {
    "llama": ("model.layers.0.self_attn.k_proj", "model.layers.1.input_layernorm", "lm_head"),
    "gpt2": ("transformer.wte", "transformer.h.0.ln_2", "transformer.h.1.attn.c_attn"),
    "bert": (
        "bert.embeddings.LayerNorm",
        "bert.encoder.layer.0.attention.self.query",
        "cls.predictions.decoder",
    ),
    "vit": ("blocks.0.norm1", "blocks.0.attn.qkv", "blocks.1.mlp.fc2"),
    "resnet": ("layer1.0.conv1", "layer2.0.downsample.0", "layer4.0.bn2"),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
pytestmark = pytest.mark.usefixtures("_one_thread")


def change_output(model, name, change):
    model.get_submodule(name).register_forward_hook(lambda layer, args, y: change(y))


def scale_gradient(model, name, factor):
    change_output(model, name, lambda y: y.detach() + factor * (y - y.detach()))


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32), nn.Tanh())


def snapshot_of(model, args, **options):
    return pk.snapshot({"run": (model, args)}, budget_s=0, **options)


def only_planted_layers_are_blamed(name, dtype, device):
    reference, args = build(name, device=device)
    model = copy.deepcopy(reference).to(dtype)
    found = pk.diverge(reference, model, args, gradients=True)
    assert found, found

    first, middle, last = LAYERS[name]
    scale_gradient(model, last, 0)
    scale_gradient(model, first, 1.25)
    model.get_submodule(middle).weight.register_hook(lambda gradient: gradient.roll(1, 0))
    found = pk.diverge(reference, model, args, gradients=True)
    assert (found.first, found.first_gradient, found.wrong) == (last, last, [first, middle, last])
    assert found.problem.endswith("is zero")
    assert all(weight.grad is None for weight in (*reference.parameters(), *model.parameters()))
    return reference, model, args


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("name", NAMES)
def test_only_planted_layers_are_blamed(name, dtype):
    reference, model, args = only_planted_layers_are_blamed(name, dtype, "cpu")
    change_output(model, LAYERS[name][1], lambda y: y * 1.1)
    found = pk.diverge(reference, model, args)
    assert found.wrong == [LAYERS[name][1]]
    assert "Gradients were left out" in repr(found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in NAMES), ("resnet", torch.float32)], ids=str
)
def test_only_planted_gradients_are_blamed_on_a_gpu(name, dtype):
    only_planted_layers_are_blamed(name, dtype, "cuda")


@pytest.mark.slow
def test_a_step_of_decoding_leaves_the_cache_alone_and_a_wrong_write_to_it_is_named():
    reference, (ids,) = build("llama")
    with torch.no_grad():
        cache = reference(ids, use_cache=True)[1]
    model, args = copy.deepcopy(reference), (ids[:, :1], None, None, cache)
    assert pk.diverge(reference, copy.deepcopy(reference).bfloat16(), args)

    def corrupt(layer, args, kwargs, result):
        (given,) = [value for value in kwargs.values() if isinstance(value, type(cache))]
        given.layers[1].values = given.layers[1].values * 1.1

    attention = "model.layers.1.self_attn"
    before = snapshot_of(model, args)
    model.get_submodule(attention).register_forward_hook(corrupt, with_kwargs=True)
    assert pk.diverge(reference, model, args).wrong == [attention]
    changes = before.compare(snapshot_of(model, args))
    assert changes.df[["values", "first_layer"]].values.tolist() == [["changed", attention]]
    assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.slow
def test_keywords_reach_the_model_and_a_loss_is_differentiated():
    reference, (ids,) = build("bert")
    kwargs = {"input_ids": ids, "attention_mask": (ids > 20).long(), "labels": ids}
    assert pk.diverge(
        reference, Backend(reference, autocast=torch.bfloat16), (), kwargs=kwargs, gradients=True
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda y: y.detach(), "is missing"),
        (lambda y: y.detach() + 0 * y, "is zero"),
        (lambda y: 2 * y - y.detach(), "is 2 times the reference's"),
    ],
)
def test_a_wrong_gradient_is_described(change, problem):
    reference, args = mlp(), (torch.randn(8, 32),)
    change_output(model := copy.deepcopy(reference), "2", change)
    forward = pk.diverge(reference, model, args)
    assert forward
    assert forward.headline.endswith("Gradients were left out.")
    found = pk.diverge(reference, model, args, gradients=True)
    assert found.df.verdict.tolist() == ["ok", "ok", "wrong gradient", "ok", "ok"]
    assert found.problem.endswith(problem)
    assert "left out" not in repr(found)
    assert Divergence.model_validate_json(found.model_dump_json()).df.equals(found.df)


@pytest.mark.slow
def test_a_wrong_gradient_goes_on_to_check_and_to_a_figure():
    reference, args = mlp(), (torch.randn(8, 32),)
    scale_gradient(model := copy.deepcopy(reference), "2", 2)
    table = compare_backends(reference, {"doubled": model}, args, budget_s=0.01, gradients=True)
    assert table.df.worst_over_budget[0] > 1
    assert "constant factor, 2" in repr(pk.check(*table["doubled"].suspect))
    assert table["doubled"].plot().get_suptitle() == "The first wrong gradient is that of 2"


def test_a_fault_in_the_forward_pass_comes_before_one_in_the_backward_pass():
    reference = mlp()
    change_output(model := copy.deepcopy(reference), "0", lambda y: y + 0.1)
    scale_gradient(model, "3", 0)
    found = pk.diverge(reference, model, (torch.randn(8, 32),), gradients=True)
    assert (found.first, found.first_gradient) == ("0", "3")
    assert "The first wrong gradient is that of 3." in repr(found)


def test_weights_are_matched_through_a_wrapper_and_under_inference_mode():
    reference = mlp()
    model = copy.deepcopy(reference)
    model[0].bias.register_hook(torch.neg)
    with torch.inference_mode():
        found = pk.diverge(
            reference, nn.Sequential(nn.Sequential(model)), (torch.randn(8, 32),), gradients=True
        )
    assert (found.wrong, found.problem) == (["0"], "its gradient for 0.bias is -1 times the reference's")


def test_no_gradient_at_all_does_not_pass_and_onnx_has_none():
    frozen, args = nn.Sequential(nn.Embedding(8, 8), nn.Tanh()).requires_grad_(False), (torch.arange(8),)
    found = pk.diverge(frozen, frozen, args, gradients=True)
    assert (bool(found), found.verdict) == (False, "not tested")
    assert found.headline.startswith("No gradient was tested")
    with pytest.raises(TypeError, match="no backward pass"):
        pk.diverge(frozen, "model.onnx", args, gradients=True)


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NAMES)
def test_a_snapshot_names_the_first_layer_that_changed(name, device, dtype, tmp_path):
    model, args = build(name, dtype, device)
    before = pk.Snapshot.load(snapshot_of(model, args).save(tmp_path))
    same = before.compare(snapshot_of(model, args))
    assert (same.passed, same.notes, same.df.first_layer[0]) == (True, [], "")
    _, middle, last = LAYERS[name]
    for layer in (middle, last):
        change_output(model, layer, lambda y: y * 3)
    changes = before.compare(snapshot_of(model, args))
    assert changes.df.first_layer[0] == middle
    assert f"the first layer that changed is {middle}: its output" in repr(changes)


def test_layers_take_little_room_and_one_wrong_element_is_still_found(tmp_path):
    model, args = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1)), (torch.randn(512, 8),)
    before = snapshot_of(model, args)
    assert sum(path.stat().st_size for path in before.save(tmp_path).iterdir()) < 40_000
    change_output(model, "1", lambda y: y.index_put((torch.tensor(77), torch.tensor(5)), torch.tensor(3.0)))
    findings = before.compare(snapshot_of(model, args)).findings
    assert findings[0].startswith("run: output changed")
    assert findings[1].startswith("run: the first layer that changed is 1:")


def test_a_change_between_layers_is_the_callers_and_one_that_cancels_is_only_a_note():
    class Block(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.sign = factor, nn.Hardtanh(-1e-9, 1e-9)

        def forward(self, x):
            return self.sign(x * self.factor)

    args = (torch.randn(8, 32),)
    before, after = (snapshot_of(nn.Sequential(nn.Tanh(), Block(factor)), args) for factor in (1, 2))
    changes = before.compare(after)
    assert changes
    assert "the outputs agree, but the first layer that changed is 1: the input" in changes.notes[0]


def test_a_snapshot_with_no_layers_says_so(tmp_path):
    old = pk.Snapshot.load(Path(__file__).parents[1] / "fixtures" / "snapshot-v1")
    now = pk.snapshot(
        {"clone(t(w))": (lambda w: w.t().clone(), (torch.arange(6.0).reshape(2, 3),))}, budget_s=0
    )
    assert old.compare(now)
    assert "The earlier snapshot has no layers" in repr(old.compare(now))
    model, args = mlp(), (torch.randn(8, 32),)
    changes = snapshot_of(model, args).compare(snapshot_of(model, args, layers=False))
    assert changes.notes == ["The later snapshot has no layers, so only outputs are compared."]


def test_a_layer_whose_summary_is_missing_is_damage(tmp_path):
    index = snapshot_of(mlp(), (torch.randn(8, 32),)).save(tmp_path) / "snapshot.json"
    content = json.loads(index.read_text())
    content["runs"]["run"]["layers"][0]["key"] = "gone"
    index.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="is damaged"):
        pk.Snapshot.load(tmp_path)


def test_a_snapshot_gives_a_model_its_keyword_arguments_in_any_order():
    model, (ids,) = build("bert")
    mask = torch.ones_like(ids)

    def take(**kwargs):
        return pk.snapshot({"run": (model, (), kwargs)}, budget_s=0)

    before = take(input_ids=ids, attention_mask=mask)
    assert before.compare(take(attention_mask=mask, input_ids=ids)).df["values"][0] == "identical"
    padded = mask.index_fill(1, torch.tensor([15]), 0)
    assert before.compare(take(input_ids=ids, attention_mask=padded)).df["values"][0] == "other inputs"
    change_output(model, LAYERS["bert"][1], lambda y: 2 * y)
    assert before.compare(take(input_ids=ids, attention_mask=mask)).df.first_layer[0] == LAYERS["bert"][1]
