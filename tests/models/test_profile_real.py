"""pk.profile on small models from transformers and timm."""

import copy

import pytest
import torch
from torch.utils.flop_counter import register_flop_formula

import perfkit as pk
from corpus.real_models import NAMES, build

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.bfloat16, torch.float32]


def flops(profile, word=""):
    return profile.df.flops[profile.df.op.str.contains(word)].sum()


def training_step(model, optimizer):
    def step(x):
        output = model(x)
        getattr(output, "logits", output).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def weight_flops(model, tokens):
    return 2 * tokens * sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_training_step_has_two_to_three_times_the_flops_of_prefill(name, dtype, device):
    model, args = build(name, dtype, device)
    prefill = pk.profile(model, args, repeats=1, limit=False)
    step = training_step(model.train(), torch.optim.AdamW(model.parameters()))
    training = pk.profile(step, args, repeats=1, limit=False)
    # The first layer's input needs no gradient, and attention with dropout may compute its masked scores too.
    assert 2 < flops(training) / flops(prefill) < 3.2
    assert not any("FLOPs" in note for note in prefill.notes + training.notes)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_generation_multiplies_each_token_by_the_weights_once(device):
    model, (prompt,) = build("llama", torch.bfloat16, device)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    profile = pk.profile(model.generate, (prompt,), options, repeats=1, limit=False)
    in_layers = weight_flops(model.model, prompt.numel() + 3 * len(prompt))
    assert flops(profile, "linear") == in_layers + weight_flops(model.lm_head, 4 * len(prompt))


@pytest.mark.slow
def test_each_run_starts_from_the_callers_kv_cache():
    model, (prompt,) = build("llama")
    with torch.no_grad():
        cache = model(prompt).past_key_values
    profile = pk.profile(model, (prompt[:, :1], None, None, cache))
    assert cache.get_seq_length() == 16
    assert flops(profile, "attention") == 2 * 4 * len(prompt) * 17 * 64  # two layers, with 17 keys each


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_optimizer_is_left_as_it_was(steps_before):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    step = training_step(model, optimizer)
    for _ in range(steps_before):
        step(x)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    pk.profile(step, (x,), repeats=1)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_products_and_attention_keep_their_flops_when_compiled(device):
    model, args = build("llama", torch.bfloat16, device)
    profile = pk.profile(torch.compile(model), args, repeats=1)
    rotary = 2 * 8 * 16  # some versions of transformers make the rotary angles with a product
    assert flops(profile, "^(?:add)?mm$") - weight_flops(model, args[0].numel()) in (0, rotary)
    assert flops(profile, "attention") >= 2 * 4 * args[0].numel() * 16 * 64 / 2
    assert ("(compiled code)" in set(profile.df.op)) == (device == "cpu")
    assert device == "cpu" or all(entry.limit_us for entry in profile.entries if entry.flops)


@pytest.mark.slow
def test_a_compiled_training_step_is_profiled_with_the_graphs_that_the_caller_has():
    model, args = build("llama")
    step = training_step(
        torch.compile(model.train(), backend="aot_eager"), torch.optim.AdamW(model.parameters())
    )
    step(*args)
    with torch.compiler.set_stance("fail_on_recompile"):
        profile = pk.profile(step, args, repeats=1)
    assert flops(profile, "^mm$") == 3 * weight_flops(model, args[0].numel())
    assert flops(profile, "attention.*backward") > 0


def test_a_flop_formula_that_raises_costs_only_its_own_figure():
    @torch.library.custom_op("perfkit_tests::uncountable", mutates_args=())
    def uncountable(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @register_flop_formula(torch.ops.perfkit_tests.uncountable)
    def _(*args, **kwargs):
        raise AssertionError("The heads do not match.")

    profile = pk.profile(lambda x: uncountable(x).mm(x), (torch.randn(8, 8),), repeats=1)
    assert profile.df.set_index("op").calls["perfkit_tests::uncountable"] == 1
    assert flops(profile) == 2 * 8**3
    assert "could not count the FLOPs of perfkit_tests::uncountable" in repr(profile)
