"""pk.diverge on ONNX files."""

import copy

import onnx
import pytest
import torch
import torchvision
from torch import nn

import perfkit as pk
from corpus.planted_faults import Transformer
from perfkit.models import Backend, compare_backends

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def export(model, x, path, dynamo=False):
    torch.onnx.export(model, (x,), path, dynamo=dynamo, verbose=False)
    return path


@pytest.fixture
def model():
    block = torchvision.models.resnet.BasicBlock
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.Sequential(block(8, 8), block(8, 8)), nn.Flatten()
    )
    model(torch.randn(4, 3, 8, 8))  # so that the batch norms, which the exporters fold away, do something
    return model.eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_wrong_node_is_named_by_its_module(model, x, tmp_path, dynamo):
    path = export(model, x, tmp_path / "model.onnx", dynamo)
    correct = pk.diverge(model, path, (x,))
    assert correct.passed
    assert set(correct.df.ran_on) == {"CPUExecutionProvider"}
    assert correct.df.set_index("layer").kind["2.1"] == "Add"
    other = copy.deepcopy(model)
    other[2][1].conv1.weight.data *= 1.001
    assert pk.diverge(other, path, (x,)).wrong == ["2.1.conv1"]


def test_two_files_are_compared_node_by_node(model, x, tmp_path):
    good = export(model, x, tmp_path / "good.onnx")
    graph = onnx.load(good)
    node = next(node for node in graph.graph.node if node.op_type == "Add")
    node.op_type = "Sub"
    onnx.save(graph, tmp_path / "bad.onnx")
    assert pk.diverge(good, good, (x,)).passed
    assert pk.diverge(good, tmp_path / "bad.onnx", (x,)).wrong == [node.name]
    assert pk.diverge(model, tmp_path / "bad.onnx", (x,)).wrong == ["2.0"]


@pytest.mark.slow
def test_a_float16_file_is_judged_as_one(model, x, tmp_path):
    half = export(copy.deepcopy(model).half(), x.half(), tmp_path / "half.onnx")
    for reference in (model, export(model, x, tmp_path / "full.onnx")):
        found = pk.diverge(reference, half, (x,))
        assert found.passed
        assert set(found.df.precision) == {"float16"}


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_transformer(tmp_path, dynamo):
    model, ids = Transformer(2, 32).eval(), torch.randint(1000, (2, 16))
    path = export(model, ids, tmp_path / "model.onnx", dynamo)
    assert pk.diverge(model, path, (ids,)).passed
    model.blocks[1].linear1.bias.data += 0.01
    assert pk.diverge(model, path, (ids,)).wrong == ["blocks.1.linear1"]


def test_an_absent_provider_is_stated(model, x, tmp_path):
    backend = Backend(export(model, x, tmp_path / "model.onnx"), provider="QNNExecutionProvider")
    table = compare_backends(model, {"npu": backend}, (x,), budget_s=0.01)
    assert table.df.ran_on[0] == "CPUExecutionProvider"
    assert "npu: QNNExecutionProvider was asked for" in repr(table)


def test_bad_files(model, x, tmp_path):
    with pytest.raises(FileNotFoundError, match="no ONNX file"):
        pk.diverge(model, tmp_path / "absent.onnx", (x,))
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(ValueError, match="not an ONNX file"):
        pk.diverge(model, tmp_path / "text.onnx", (x,))
    with pytest.raises(ValueError, match="args has 2 items"):
        pk.diverge(model, export(model, x, tmp_path / "model.onnx"), (x, x))
