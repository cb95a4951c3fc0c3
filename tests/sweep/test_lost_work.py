"""No finished row is lost: on a full disk, beside another run, or without --resume."""

import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perfkit as pk
from tests.cli.test_cli import perfkit
from tools.notebooks import environment

FILE = """
import os, torch, perfkit as pk

def inputs(n, dtype, device):
    if os.path.exists(f"stop at {n}"):
        raise KeyboardInterrupt
    return (torch.randn(n, dtype=dtype, device=device),)

OP = pk.Op("neg", inputs, torch.neg, {"mine": torch.neg}, [{"n": 1}, {"n": 2}], peers={})
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("neg.py").write_text(FILE)


def negation(variant=torch.neg, sizes=(1, 2, 3, 4)):
    def inputs(n, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device),)

    return pk.Op("neg", inputs, torch.neg, {"mine": variant}, [{"n": n} for n in sizes], peers={})


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


def test_a_full_disk_stops_the_sweep_and_leaves_a_checkpoint_to_resume_from():
    op, limits = negation(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pk.emulate():  # whose rows have no samples, and so a steady size
        size = len(run(op).as_json())
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, limits[1]))
        try:
            with pytest.raises(OSError, match=r"kept\.json(?s:.*)finished rows"):
                run(op, checkpoint="kept.json")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [row.case["n"] for row in pk.load("kept.json").rows] == [1, 2, 3]
        assert run(op, checkpoint="kept.json")


@pytest.mark.slow
def test_a_second_run_into_the_same_place_is_refused():
    refusals = []

    def starts_another(x):
        if not refusals:
            command = [sys.executable, "-m", "perfkit", "run", "neg.py", "--out", "out"]
            refusals.append(subprocess.run(command, capture_output=True, text=True, env=environment()))
        return -x

    assert run(negation(starts_another, [1]), checkpoint="out/results.json")
    assert (refusals[0].returncode, "Another run is writing" in refusals[0].stderr) == (2, True)
    assert [path.name for path in Path("out").iterdir()] == ["results.json"]


def test_a_run_without_resume_keeps_the_unfinished_rows_and_says_where(monkeypatch, tmp_path):
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path / "cache"))
    Path("stop at 2").touch()
    assert perfkit("run", "neg.py", "--no-isolate").exit_code == 130
    Path("stop at 1").touch()
    second = perfkit("run", "neg.py", "--no-isolate")
    (kept,) = (tmp_path / "cache" / "unfinished").iterdir()
    assert str(kept) in second.output
    assert [row.case["n"] for row in pk.load(kept).rows] == [1]


def test_an_error_that_is_not_utf8_costs_only_its_row():
    def fails(x):
        raise RuntimeError("cannot open " + b"caf\xe9.bin".decode(errors="surrogateescape"))

    results = run(negation(fails), checkpoint="kept.json")
    assert [(row.status, row.cause) for row in pk.load("kept.json").rows] == [("crashed", "exception")] * 4
    assert "udce9.bin" in (results.export("report") / "report.md").read_text()


def test_a_checkpoint_whose_hash_could_miss_an_edit_is_kept_and_measured_again():
    older = Path(__file__).parents[1] / "fixtures" / "recording-v1" / "results.json"
    shutil.copyfile(older, "kept.json")
    with pytest.warns(UserWarning, match="measured again"):
        assert run(negation(sizes=[8]), checkpoint="kept.json")
    assert Path("kept.old-1.json").read_bytes() == older.read_bytes()
