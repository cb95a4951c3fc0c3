"""Ops that are written in the obvious way get their cases from models of transformers and timm."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import perfkit as pk

pytest.importorskip("timm")
pytest.importorskip("transformers")

from corpus import model_ops, real_models
from corpus.model_ops import OPS, randn

pytestmark = pytest.mark.slow
build = functools.cache(real_models.build)

# The model, the Op, the number of calls, and some keys of the first case.
FITS = [
    ("llama", "linear", 15, {"m": 32, "n": 64, "k": 64}),
    ("llama", "matmul_nt", 15, {"M": 32, "N": 64, "K": 64}),
    ("llama", "linear_3d", 15, {"batch": 2, "seq": 16, "bias": False}),
    ("llama", "grouped_attention", 2, {"B": 2, "H": 4, "H_kv": 2, "S": 16, "D": 16}),
    ("llama", "rms_norm_eps", 5, {"tokens": 32, "hidden": 64, "eps": 1e-5}),
    ("llama", "silu", 2, {"rows": 32, "cols": 176}),
    ("gpt2", "addmm", 8, {"m": 32, "n": 192, "k": 64}),
    ("gpt2", "conv1d_gpt2", 8, {"tokens": 32, "nx": 64, "nf": 192}),
    ("gpt2", "causal_attention", 2, {"heads": 4, "seq": 16}),
    ("gpt2", "layer_norm", 5, {"rows": 32, "cols": 64}),
    ("gpt2", "gelu_tanh", 2, {"tokens": 32, "hidden": 256}),
    ("bert", "linear_bias", 14, {"tokens": 32, "in_features": 64}),
    ("bert", "attention", 2, {"batch": 2, "heads": 4}),
    ("bert", "layer_norm_eps", 6, {"M": 32, "N": 64, "eps": 1e-12}),
    ("vit", "matmul_nt_bias", 9, {"m": 20, "n": 192, "k": 64}),
    ("vit", "attention_by_hand", 2, {"seq": 10, "head_dim": 16}),
    ("vit", "any_attention", 2, {"kv_heads": 4, "causal": False}),
    ("vit", "gelu", 2, {"n": 20 * 256}),
    ("resnet", "conv2d", 13, {"c_in": 3, "k": 7, "stride": 2, "padding": 3}),
    ("resnet", "batch_norm", 13, {"N": 2, "C": 64, "H": 32}),
    ("resnet", "relu", 9, {"shape": [2, 64, 32, 32]}),
]


def quietly(model, args, op, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return pk.capture(model, args, op, **options)


def calls(cases):
    return sum(case["model calls"] for case in cases)


def op_of(inputs, reference, case, **options):
    return pk.Op("mine", inputs, reference, {"mine": lambda *args: reference(*args)}, [case], **options)


def runs(op, cases, device="cpu"):
    """Whether every case can be built, checked and timed. A reference that is spelt out may miss its budget."""
    rows = pk.sweep(op, cases, variants=["mine"], device=device, progress=False).rows
    return {row.status for row in rows} <= {"ok", "wrong"} and all(row.timings for row in rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "op", "count", "keys"), FITS, ids=[f"{fit[0]}-{fit[1]}" for fit in FITS])
def test_every_call_becomes_a_case(name, op, count, keys, dtype):
    with torch.no_grad():
        cases = quietly(*build(name, getattr(torch, dtype)), OPS[op])
    assert (calls(cases), {key: cases[0][key] for key in keys}) == (count, keys)
    assert {case["dtype"] for case in cases} == {dtype}


@pytest.mark.parametrize(("name", "op"), [fit[:2] for fit in FITS])
def test_captured_cases_can_be_swept(name, op):
    assert runs(OPS[op], quietly(*build(name), OPS[op])[:1])


@pytest.mark.parametrize(
    ("name", "op", "message"),
    [
        ("gpt2", "attention", "is_causal is True in the model and False in the Op"),
        (
            "gpt2",
            "attention_by_hand",
            "other values than scaled_dot_product_attention does with is_causal=True",
        ),
        ("bert", "causal_attention", "is_causal is False in the model and True in the Op"),
        ("llama", "causal_attention", "'heads' would have to be both 2 and 4"),
        ("bert", "linear", r"bias is a tensor of shape \[64\] in the model and None in the Op"),
        ("bert", "matmul_nt", r"bias is a tensor of shape \[64\] in the model and None in the Op"),
        ("resnet", "batch_norm_training", "training is False in the model and True in the Op"),
        ("llama", "gelu", "never called gelu"),
    ],
)
def test_a_call_that_differs_is_refused_by_name(name, op, message):
    with pytest.raises(ValueError, match=message):
        pk.capture(*build(name), OPS[op])


@pytest.mark.parametrize(
    ("name", "op", "message"),
    [
        ("bert", "layer_norm", "6 calls, although eps is 1e-12 in the model and 1e-05 in the Op"),
        ("llama", "rms_norm", "5 calls, although LlamaRMSNorm has variance_epsilon=1e-05"),
        ("resnet", "conv3x3", "8 of the model's 13 calls .* stride is 2 in the model and 1 in the Op"),
    ],
)
def test_what_is_ignored_or_left_out_is_said(name, op, message):
    with pytest.warns(UserWarning, match=message):
        assert pk.capture(*build(name), OPS[op])


def test_a_watched_module_must_compute_what_the_reference_does():
    exact = op_of(OPS["gelu"].inputs, functional.gelu, {"n": 8}, watch=OPS["gelu_tanh"].watch)
    with pytest.raises(ValueError, match="other values than NewGELUActivation"):
        pk.capture(*build("gpt2"), exact)
    relu = op_of(OPS["gelu"].inputs, torch.relu, {"n": 8}, watch=[nn.ReLU6])
    with pytest.raises(ValueError, match="other values than ReLU6"):
        pk.capture(nn.ReLU6(), torch.ones(16, 16), relu)
    rows = op_of(OPS["silu"].inputs, lambda x: x.softmax(-1), {"rows": 2, "cols": 2}, watch=[nn.Softmax])
    with pytest.raises(ValueError, match="dim=1"):
        pk.capture(nn.Softmax(1), torch.ones(4, 4, 4), rows)


@pytest.mark.parametrize(
    "reference",
    [lambda x, w: model_ops.rms_norm(x, w, 1e-5), lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)],
)
def test_a_module_that_is_named_for_the_op_needs_no_watch(reference):
    op = op_of(OPS["rms_norm"].inputs, reference, {"rows": 8, "cols": 8})
    assert calls(quietly(*build("llama"), op)) == 5


def test_a_module_class_gives_its_arguments_weights_and_settings():
    with torch.no_grad():
        (case,) = pk.capture(*build("llama"), model_ops.LLAMA_NORM)
    assert [case[key] for key in ("hidden_states", "weight", "variance_epsilon")] == [[2, 16, 64], [64], 1e-5]


def test_a_transposed_weight_and_another_layout_are_kept_as_strides():
    with torch.no_grad(), pytest.warns(UserWarning, match="1 of the model's 9 calls .* lm_head"):
        case = pk.capture(*build("gpt2"), OPS["matmul_nt_bias"])[0]
    assert [case[key] for key in ("n", "k", "w.strides")] == [192, 64, [1, 192]]

    def by_position(*qkv):
        return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    def inputs(b, s, h, d, dtype, device):
        return randn(dtype, device, *[(b, s, h, d)] * 3)

    with torch.no_grad():
        (case,) = quietly(*build("bert"), op_of(inputs, by_position, dict.fromkeys("bshd", 8)))
    assert [case[key] for key in "bshd"] == [2, 16, 4, 16]
    assert not any("strides" in key for key in case)


def test_keys_that_show_only_as_a_product_are_found():
    def inputs(batch, seq, hidden, dtype, device):
        return randn(dtype, device, (batch * seq, hidden))

    (case,) = quietly(*build("llama"), op_of(inputs, functional.silu, {"batch": 4, "seq": 8, "hidden": 8}))
    assert [case[key] for key in ("batch", "seq", "hidden")] == [2, 16, 176]


@pytest.mark.parametrize("cases", [[], [{"m": 8, "n": 8, "k": 8}]])
def test_a_plain_product_takes_linear_layers_even_with_no_cases_yet(cases):
    def inputs(m, n, k, dtype, device):
        return randn(dtype, device, (m, k), (k, n))

    op = pk.Op("gemm", inputs, lambda a, b: a @ b, {"mine": torch.mm}, cases)
    # Some versions of transformers make the rotary angles with a batched product, which is left out.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*1 call like matmul in model.rotary_emb")
        found = pk.capture(*build("llama"), op)
    assert (calls(found), [found[1][key] for key in ("m", "n", "k", "b.strides")]) == (
        15,
        [32, 32, 64, [1, 64]],
    )


def test_generation_gives_the_prefill_and_each_step():
    model, (tokens,) = build("llama")
    options = {"kwargs": {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}}
    cases = quietly(model.generate, tokens, OPS["any_attention"], **options)
    steps = [(case["q_len"], case["kv_len"], case["causal"]) for case in cases]
    assert steps == [(16, 16, True), (1, 17, False), (1, 18, False), (1, 19, False)]
    assert runs(OPS["any_attention"], cases[-1:])
    assert calls(quietly(model.generate, tokens, OPS["matmul_nt"], **options)) == 4 * 15
    with pytest.warns(UserWarning, match="6 of the model's 8 calls .* 'S' would have to be both 1 and 17"):
        pk.capture(model.generate, tokens, OPS["grouped_attention"], **options)


def test_a_training_step_has_gradients_and_its_dropout_is_not_hidden():
    def step(model, x):
        result = model.train()(x)
        getattr(result, "logits", result).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()

    model, (x,) = real_models.build("resnet")
    with pytest.warns(UserWarning, match="13 calls, although only the model updates a running_mean"):
        cases = pk.capture(step, (model, x), OPS["batch_norm_training"])
    assert all(cases[0][f"{name}.requires_grad"] for name in "xwb")
    assert runs(OPS["batch_norm_training"], cases[-1:])
    model, (x,) = real_models.build("bert")
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1 in the model and 0\.0 in the Op"):
        pk.capture(step, (model, x), OPS["attention"])


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.detach()[3:].__setitem__(0, 1),
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
        lambda layer: torch.optim.AdamW(layer.parameters(), fused=True).step(),
        lambda layer: layer.weight.detach().numpy().fill(0),  # as a kernel would, unseen by torch
    ],
)
def test_a_large_weight_is_put_back_if_it_is_written(write):
    def step(x):
        layer(x).sum().backward()
        write(layer)

    layer = nn.Linear(1024, 1024)
    before = layer.weight.detach().clone()
    pk.capture(step, torch.ones(2, 1024), functional.linear)
    assert layer.weight.equal(before)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["matmul_nt", "grouped_attention", "rms_norm_eps"])
def test_cases_from_a_gpu_are_swept_there(op):
    cases = quietly(*build("llama", torch.bfloat16, "cuda"), OPS[op])
    assert runs(OPS[op], cases[:2], "cuda")
