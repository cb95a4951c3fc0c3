"""The perfkit command, in a checkout and installed from a wheel."""

import dataclasses
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import perfkit as pk
from perfkit import shipped
from perfkit.cli import app
from perfkit.ops import lerp
from tests.synthetic import results, row

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "fixtures" / "results-v1.json"


def perfkit(*args):
    return CliRunner().invoke(app, list(map(str, args)))


@pytest.mark.recorded
def test_run_shows_and_saves_the_results(tmp_path, monkeypatch):
    first, *_, last = lerp.OP.variants.items()
    op = dataclasses.replace(lerp.OP, variants=dict([first, last]), peers={}, cases=lerp.OP.cases[2:3])
    monkeypatch.setattr(lerp, "OP", op)
    result = perfkit("run", "lerp", "--dtype", "fp32", "half", "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert "share of limit" in result.output
    assert ("in the emulator" in result.output) != torch.cuda.is_available()
    assert list(pk.load(tmp_path / "out" / "results.json").summary()["dtype"]) == ["float32", "float16"]
    assert "float16 against float32" in (tmp_path / "out" / "report.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_wrong_variant_is_status_1(monkeypatch):
    op = dataclasses.replace(lerp.OP, variants={"swapped": lambda x, y, w: torch.lerp(y, x, 0.1)}, peers={})
    monkeypatch.setattr(lerp, "OP", op)
    result = perfkit("run", "lerp")
    assert result.exit_code == 1
    assert "wrong" in result.output


@pytest.mark.parametrize(("dtype", "status"), [("float32", 0), ("float16", 1)])
def test_a_file_of_cases_is_judged_in_its_own_dtypes(tmp_path, monkeypatch, dtype, status):
    def wrong_in_half(x, y, weight):
        return torch.lerp(x, y, 0.1 if x.dtype == torch.float16 else weight)

    small = [{"x": [4], "y": [4], "weight": 0.5, "dtype": dtype} for dtype in ("float32", "float16")]
    op = dataclasses.replace(lerp.OP, variants={"mine": wrong_in_half}, peers={}, small_cases=small)
    monkeypatch.setattr(lerp, "OP", op)
    (tmp_path / "cases.csv").write_text(f"x,y,weight,dtype\n[8],[8],0.5,{dtype}\n")
    assert perfkit("run", "lerp", "--cases", tmp_path / "cases.csv", "--no-isolate").exit_code == status


@pytest.mark.slow
def test_compare_is_status_1_for_a_regression_and_still_writes_the_report(tmp_path):
    old = results(row(10, 20)).save(tmp_path / "old" / "results.json")
    new = results(row(10, 23)).save(tmp_path / "new.json")
    assert perfkit("compare", new, old).exit_code == 0
    result = perfkit("compare", old.parent, new, "--out", tmp_path / "pr")
    assert result.exit_code == 1
    assert "backward went from 20.00 to 23.00 µs (+15.0%)" in result.output
    assert perfkit("compare", tmp_path / "pr" / "results-before.json", tmp_path / "pr").exit_code == 1


def test_compare_passes_on_a_terminal_that_has_only_ascii():
    result = CliRunner(charset="ascii").invoke(app, ["compare", str(SAVED), str(SAVED)])
    assert result.exit_code == 0
    assert "before ?s" in result.output


def test_compare_never_writes_over_its_own_baseline(tmp_path):
    old = results(row(10)).save(tmp_path / "old" / "results.json")
    new = results(row(20)).save(tmp_path / "new.json")
    for given in (old, old.parent):
        assert perfkit("compare", given, new, "--out", old.parent).exit_code == 2
    assert list(old.parent.iterdir()) == [old]


def commands(folder):
    blocks = re.findall(r"```sh\nperfkit (.*?)\n```", (folder / "report.md").read_text(encoding="utf-8"))
    return [shlex.split(block) for block in blocks]


@pytest.mark.slow
def test_a_reports_compare_command_keeps_odd_names_and_the_float16_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["--out", "$(touch x); `id` 'a' | \"b\""]
    sweep = results(row(20, variant=names[0]), row(10, variant=names[1]))
    sweep.save("rerun/results.json")
    (command,) = commands(pk.compare(sweep, variants=names, float16=True).export("first"))
    result = perfkit(*command)
    assert result.exit_code == 1
    assert f"{names[1]} is without a float16 gain" in result.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU this is two whole sweeps")
@pytest.mark.parametrize("flags", [[], ["--dtype", "float16"]])
@pytest.mark.recorded
def test_a_reports_run_command_is_the_one_that_made_it(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(lerp, "OP", dataclasses.replace(lerp.OP, cases=lerp.OP.cases[2:3]))
    pk.sweep(lerp.OP, dtypes=flags[1:], progress=False).export(tmp_path)
    assert commands(tmp_path) == [["run", "lerp", *flags, "--out", "rerun"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "lurp"], f"{', '.join(shipped.NAMES)}, or give file.py:NAME"),
        (["run", "lerp", "--dtype", "float17"], "not a dtype"),
        (["run", "lerp", "--dtype", "int32"], "does not run in int32"),
        (["run", "lerp", "float16"], "There is no op 'float16'"),
        (["compare", SAVED, SAVED, "--fail-on", "time"], "not on 'time'"),
        (["run", "lerp", "--out", __file__], "exists"),
        (["lab", __file__], "exists"),
        (["compare", SAVED], "Give two results"),
        (["compare", SAVED, "absent.json"], "No such file"),
        (["compare", SAVED, SAVED.parent], "results.json"),
        (["compare", SAVED, __file__], "not JSON"),
        (["compare", ROOT / "data" / "timers.json", SAVED], "not a perfkit results file"),
        (["compare", ROOT / "data" / "lerp", ROOT / "data" / "expand_as"], "no case in common"),
        (["compare", SAVED, "--variants", "v0 original", "v99"], "no variant 'v99'"),
        (["compare", SAVED, SAVED, "--out", __file__], "exists"),
    ],
)
def test_bad_input_is_status_2(args, message):
    result = perfkit(*args)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a recording is used only with no GPU")
def test_a_failure_in_the_emulator_is_saved_in_place_of_a_recording_that_still_matches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scaled.py").write_text(
        "import os, torch, perfkit as pk\n"
        "OP = pk.Op('scaled', lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),\n"
        "    lambda x: 2 * x, {'mine': lambda x: x * int(os.environ['FACTOR'])}, [{'n': 64}], recorded='saved.json')\n"
    )
    monkeypatch.setenv("FACTOR", "2")  # which the code hash cannot see
    pk.sweep(runpy.run_path("scaled.py")["OP"], device="cpu", progress=False).save("saved.json")
    assert perfkit("run", "scaled.py", "--no-isolate", "--out", "right").exit_code == 0
    assert pk.load("right").rows == pk.load("saved.json").rows

    monkeypatch.setenv("FACTOR", "0")
    result = perfkit("run", "scaled.py", "--no-isolate", "--out", "wrong")
    assert result.exit_code == 1
    assert "Passed" not in result.output
    assert not pk.load("wrong")
    assert "wrong" in Path("wrong/report.md").read_text(encoding="utf-8")
