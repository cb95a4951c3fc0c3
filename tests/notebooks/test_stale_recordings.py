"""Tests marked `recorded` skip while data/ is stale. This one always runs, and warns, so that it is not forgotten."""

import runpy
import warnings

import nbformat
import pytest
import torch

from perfkit.learn.stories import deform_conv
from perfkit.ops.deform_conv import PLAIN
from perfkit.results.recording import NotRecordedError, recorded_rows
from tests.conftest import stale_recordings
from tools.notebooks import NOTEBOOKS

# These notebooks record code that stands in their own cells. Here is how the cells start that look those up.
CELLS = {
    "start": ("%load_ext", "def ", "n = 4096", "learn.occupancy"),
    "template": ("forward_only = ", "results = ", "sizes = "),
    "deform_conv": ("%load_ext", "def by_the_clock", "def train"),
    "backends": ("import copy", "def honest_backends", "faulty = ", "engines = ", "profile = "),
    "upgrade": ("import tempfile", "SOURCE = ", "def old_pack", "def reference", "def fixed_", "speeds = "),
    "why": ("%load_ext", "%%cuda", "def ", "whole = "),
}


class StaleError(Exception):
    """Takes the place of NotRecordedError, which perfkit would catch, and then run the code slowly on the CPU."""


def raise_stale(*_):
    raise StaleError


def is_stale(look_up, *args):
    try:
        look_up(*args)
    except StaleError:
        return True
    return False


def as_python(cell):
    if cell.startswith("%%cuda\n"):
        cuda = cell.removeprefix("%%cuda\n") + "\n"
        return f"from perfkit.kernel.magic import run_cell\nrun_cell('', {cuda!r}, globals())"
    return cell.replace("%load_ext", "#")


def run_cells(name, folder):
    sources = [
        as_python(cell.source)
        for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
        if cell.source.startswith(CELLS[name]) or "op" in cell.metadata.get("tags", ())
    ]
    (folder / f"{name}.py").write_text("\n".join(sources), encoding="utf-8")
    runpy.run_path(str(folder / f"{name}.py"))


@pytest.mark.slow
def test_a_stale_recording_is_reported_as_a_warning(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(NotRecordedError, "__init__", raise_stale)
    others = {f"{name}.ipynb": is_stale(run_cells, name, tmp_path) for name in CELLS}
    others["deform_conv's training run"] = is_stale(deform_conv.training)
    others["deform_conv's plain convolution"] = is_stale(recorded_rows, PLAIN)
    if stale := [*stale_recordings(), *filter(others.get, others)]:
        message = f"data/ is stale for {', '.join(stale)}. On a GPU, run: python -m tools.record"
        warnings.warn(message, stacklevel=1)
