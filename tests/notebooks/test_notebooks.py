"""Every notebook runs from top to bottom, and is committed ready to read."""

import nbformat
import pytest
import torch

from tools.notebooks import NOTEBOOKS, execute

EVERY_NOTEBOOK = pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem
)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@EVERY_NOTEBOOK
@pytest.mark.recorded
def test_it_runs_and_says_where_its_numbers_are_from(path):
    notebook = execute(path)
    text = "".join(
        output.get("text", output.get("data", {}).get("text/plain", "")) for output in outputs(notebook)
    )
    assert ("Measured now on" if torch.cuda.is_available() else "Recorded on") in text
    assert figures(notebook) == figures(nbformat.read(path, as_version=4)) > 0


@EVERY_NOTEBOOK
def test_it_is_committed_small_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    assert path.stat().st_size < 1.5e6
    assert "widgets" not in notebook.metadata
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr"]
