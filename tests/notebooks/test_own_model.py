"""backends.ipynb and upgrade.ipynb take the reader's own model, by a change to one cell."""

import nbformat
import pytest
import torch

import perfkit as pk
from perfkit.learn.stories import backends, upgrade
from tools.notebooks import NOTEBOOKS, run

pytestmark = pytest.mark.slow
MODELS = {
    "backends": {"story.resnet50(device)": "own", "story.images(64, device)": "own_input"},
    "upgrade": {"story.Attention(width=64, heads=4)": "own", "story.normal(2, 9, 64)": "own_input"},
}


def shown(notebook, again=()):
    """Return the text of each code cell, for each real model. The cells that start as `again` run once more."""
    edited = nbformat.read(NOTEBOOKS / f"{notebook}.ipynb", as_version=4)
    sources = [cell.source for cell in edited.cells if cell.cell_type == "code"]
    for old, new in MODELS[notebook].items():
        assert old in sources[0]
        sources[0] = sources[0].replace(old, new)
    sources += [source for source in sources if source.startswith(again)]
    # The models share a kernel, since importing transformers takes longer than a notebook. Each has its own folder.
    setup = "%reset -f\n%mkdir {0}\n%cd -q {0}\n"
    setup += "from corpus.real_models import build\nown, (own_input,) = build('{0}')\n"
    edited.cells = [
        nbformat.v4.new_code_cell(source)
        for model in ("llama", "vit")
        for source in (setup.format(model) + sources[0], *sources[1:])
    ]
    texts = [
        "".join(output.get("text", output.get("data", {}).get("text/plain", "")) for output in cell.outputs)
        for cell in run(edited).cells
    ]
    return texts[: len(sources)], texts[len(sources) :]


def test_backends():
    llama, vit = shown("backends")
    assert "ONNX Runtime is skipped, since the model returns a cache" in llama[1]
    assert "ExecutionProvider" in vit[1]
    for cells, layer in [(llama, "model.layers.1.self_attn.q_proj"), (vit, "blocks.1.attn.qkv")]:
        text = "\n".join(cells)
        assert "Recorded" not in text
        assert "Rounding explains every difference" in cells[1]
        assert "No fault is planted" in text
        assert "The cost of the fixes is skipped" in text
        assert f"The first wrong layer is {layer}: its gradient" in text


def test_upgrade():
    llama, vit = shown("upgrade", again="if story.is_shipped")
    for (*cells, second_time), layer in [
        (llama, "model.layers.0.self_attn.q_proj"),
        (vit, "blocks.0.attn.qkv"),
    ]:
        text = "\n".join(cells)
        assert f"the first layer that changed is {layer}:" in text
        assert "The queries per second are skipped" in text
        assert "Your model's snapshot is now in before-upgrade" in text
        assert "as many queries" not in text
        assert "16 tokens" not in text
        assert "identical" in second_time


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, no recording is shown")
def test_the_shipped_resnet_with_other_weights_is_run_and_not_shown_as_recorded():
    model = backends.resnet50(backends.device()).to_empty(device="cpu")
    for weight in model.state_dict().values():
        weight.fill_(0)
    reference, x = backends.prepared(model, backends.images(64, backends.device()))
    faulty = backends.engine(reference, cache=True, shortcut=True)
    assert not backends.is_shipped(reference)
    assert backends.result("faulty", lambda: pk.diverge(reference, faulty, (x,))).origin == "Measured now"


def test_a_model_with_no_linear_layer_says_that_the_kernel_is_left_out(capsys):
    weight, bias = upgrade.first_weights(torch.nn.Conv2d(3, 4, 3))
    assert (weight.shape, bias.shape) == ((64, 64), (64,))
    assert "has no nn.Linear" in capsys.readouterr().out
