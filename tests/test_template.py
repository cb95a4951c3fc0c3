"""The Op that the template notebook defines, taken out of its cells as the notebook says to."""

import functools
import os
import runpy
import subprocess
import sys

import nbformat
import pytest

import perfkit as pk
from benchmarks.notebooks import NOTEBOOKS
from perfkit.results import recording_if_any

CELLS = nbformat.read(NOTEBOOKS / "template.ipynb", as_version=4).cells
SOURCE = "\n\n".join(cell.source for cell in CELLS if "op" in cell.metadata.get("tags", ()))


def defined(folder, source=SOURCE, name="softmax.py"):
    (folder / name).write_text(source, encoding="utf-8")
    return runpy.run_path(str(folder / name))


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return defined(tmp_path_factory.mktemp("template"))


def test_only_the_block_size_that_is_no_power_of_two_is_wrong(names, device):
    args = names["with_grad"](2, 1001, None, device)
    checks = {
        size: pk.check(functools.partial(names["softmax"], block=size), names["reference"], args)
        for size in (32, 384, 1024)
    }
    assert [size for size, check in checks.items() if not check] == [384]


def test_its_exercise_is_caught(tmp_path, device):
    names = defined(tmp_path, SOURCE.replace("dy.contiguous()", "dy"))
    assert not pk.check(names["softmax"], names["reference"], names["with_grad"](2, 40, None, device))


def test_triton_is_right(tmp_path):
    pytest.importorskip("triton")
    check = "x = with_grad(3, 101, None, device)\nprint(pk.check(TritonSoftmax.apply, reference, x).passed)"
    (tmp_path / "peer.py").write_text(f"{SOURCE}\n{check}\n", encoding="utf-8")
    variables = os.environ | {
        "PYTHONPATH": str(NOTEBOOKS.parent),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, tmp_path / "peer.py"], env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == "True", done.stderr


def test_an_edit_to_the_cuda_makes_a_recording_stale(names, tmp_path):
    same, edited = defined(tmp_path), defined(tmp_path, SOURCE.replace("A dot = 0", "A dot = 1"), "edited.py")
    assert names["op"].source_hash() == same["op"].source_hash() != edited["op"].source_hash()


def test_a_recording_that_is_not_made_yet_gives_no_times(tmp_path):
    nothing = pk.load(recording_if_any(tmp_path / "results.json"))
    assert (nothing.rows, nothing.provenance[:23]) == ([], "Nothing is recorded yet")
    path = nothing.save(tmp_path / "results.json")
    assert recording_if_any(path) == path
