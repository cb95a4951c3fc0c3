"""The perfkit command, in a checkout and installed from a wheel."""

import dataclasses
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import perfkit as pk
from perfkit.cli import app
from perfkit.ops import lerp

ROOT = Path(__file__).parents[1]


def perfkit(*args):
    return CliRunner().invoke(app, list(map(str, args)))


def test_run_shows_and_saves_the_results(tmp_path, monkeypatch):
    first, *_, last = lerp.OP.variants.items()
    op = dataclasses.replace(lerp.OP, variants=dict([first, last]), peers={}, cases=lerp.OP.cases[2:3])
    monkeypatch.setattr(lerp, "OP", op)
    result = perfkit("run", "lerp", "--dtype", "fp32", "half", "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert "share of limit" in result.output
    assert ("in the emulator" in result.output) != torch.cuda.is_available()
    assert list(pk.load(tmp_path / "out" / "results.json").summary()["dtype"]) == ["float32", "float16"]


def test_a_wrong_variant_is_status_1(monkeypatch):
    op = dataclasses.replace(lerp.OP, variants={"swapped": lambda x, y, w: torch.lerp(y, x, 0.1)}, peers={})
    monkeypatch.setattr(lerp, "OP", op)
    result = perfkit("run", "lerp")
    assert result.exit_code == 1
    assert "wrong" in result.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "lurp"], "Choose from: expand_as, lerp"),
        (["run", "lerp", "--dtype", "float17"], "not a dtype"),
        (["run", "lerp", "--dtype", "int32"], "does not run in int32"),
        (["run", "lerp", "expand_as"], "'expand_as' was not expected"),
        (["run", "lerp", "--out", __file__], "exists"),
        (["lab", __file__], "exists"),
    ],
)
def test_bad_input_is_status_2(args, message):
    result = perfkit(*args)
    assert result.exit_code == 2
    assert message in result.output


def test_from_a_wheel_lab_copies_the_notebooks_and_never_over_edits(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not [
            name for name in wheel.namelist() if "checkpoints" in name or not name.startswith("perfkit")
        ]
        wheel.extractall(tmp_path / "site")

    def installed(*args):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=environment, text=True)

    edited = tmp_path / "perfkit-notebooks" / "lerp.ipynb"
    edited.parent.mkdir()
    edited.write_text("my edits")
    said = installed("-m", "perfkit", "lab", "--version")  # which JupyterLab answers, and ends
    assert "Keeping your perfkit-notebooks/lerp.ipynb" in said
    assert said.splitlines()[-1].startswith("4.")
    assert edited.read_text() == "my edits"
    assert (edited.parent / "expand_as.ipynb").read_bytes() == (
        ROOT / "notebooks" / "expand_as.ipynb"
    ).read_bytes()

    code = """if True:
        import perfkit as pk, perfkit.ops.lerp as m
        with pk.emulate():
            print(m.OP.recorded, pk.load(m.OP.recorded).op, pk.sweep(m.OP, variants=["v6 fused backward"]).passed)"""
    assert installed("-c", code).split() == [
        str(tmp_path / "site/perfkit/data/lerp/results.json"),
        "lerp",
        "True",
    ]
