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


def shown(notebook, model, again=()):
    """Run the notebook on a real model, then the cells that start as `again` once more, and return each cell's text."""
    cells = (edited := nbformat.read(NOTEBOOKS / f"{notebook}.ipynb", as_version=4)).cells
    (cell,) = [cell for cell in cells if "model" in cell.metadata.get("tags", ())]
    for old, new in MODELS[notebook].items():
        assert old in cell.source
        cell.source = cell.source.replace(old, new)
    cell.source = f"from corpus.real_models import build\nown, (own_input,) = build({model!r})\n{cell.source}"
    cells += [nbformat.v4.new_code_cell(cell.source) for cell in cells if cell.source.startswith(again)]
    return [
        "".join(output.get("text", output.get("data", {}).get("text/plain", "")) for output in cell.outputs)
        for cell in run(edited).cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize(
    ("model", "layer"), [("llama", "model.layers.1.self_attn.q_proj"), ("vit", "blocks.1.attn.qkv")]
)
def test_backends(model, layer):
    cells = shown("backends", model)
    text = "\n".join(cells)
    assert "Recorded" not in text
    assert "Rounding explains every difference" in cells[1]
    assert ("ONNX Runtime is skipped, since the model returns a cache" in cells[1]) == (model == "llama")
    assert "No fault is planted" in text
    assert "The cost of the fixes is skipped" in text
    assert f"The first wrong layer is {layer}: its gradient" in text


@pytest.mark.parametrize(
    ("model", "layer"), [("llama", "model.layers.0.self_attn.q_proj"), ("vit", "blocks.0.attn.qkv")]
)
def test_upgrade(model, layer):
    *cells, second_time = shown("upgrade", model, again="if story.is_shipped")
    text = "\n".join(cells)
    assert f"the first layer that changed is {layer}:" in text
    assert "The queries per second are skipped" in text
    assert "Your model's snapshot is now in before-upgrade" in text
    assert "Recorded on NVIDIA" not in text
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
