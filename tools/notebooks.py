"""Run the notebooks from top to bottom, and save them with their figures.

    python -m tools.notebooks [--only NAME]

Any GPU is hidden from them, so they show the recorded results. After all of them, the pages and the figure in docs/
that are made from data/ are written too.
"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import typer
from nbclient import NotebookClient

from perfkit.results.recording import RECORD_VARIABLE
from tools import sample_report as report
from tools import tables

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path: Path, variables: Mapping[str, str] | None = None) -> nbformat.NotebookNode:
    return run(nbformat.read(path, as_version=4), variables)


def environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """For a process that imports this checkout from any folder."""
    paths = [str(NOTEBOOKS.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), **(variables or {})}


def run(
    notebook: nbformat.NotebookNode, variables: Mapping[str, str] | None = None, **options: Any
) -> nbformat.NotebookNode:
    """The notebook after a run in a scratch folder, without its widgets: those are dead once the kernel is."""
    client = NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False, **options)
    with tempfile.TemporaryDirectory() as scratch:
        client.execute(cwd=scratch, env=environment(variables))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
    return notebook


def main(out: Path = NOTEBOOKS, only: str = "*") -> None:
    if not (paths := sorted(NOTEBOOKS.glob(f"{only}.ipynb"))):
        raise typer.BadParameter(f"There is no {only}.ipynb in {NOTEBOOKS}.")
    out.mkdir(parents=True, exist_ok=True)
    for path in paths:
        nbformat.write(execute(path, {"CUDA_VISIBLE_DEVICES": "", RECORD_VARIABLE: ""}), out / path.name)
        print(f"Saved {out / path.name}", flush=True)
    if only == "*" and out == NOTEBOOKS:
        tables.main()
        report.main()
        print(f"Saved {tables.PAGE}, {tables.FIGURE} and {report.PAGE}")


if __name__ == "__main__":
    typer.run(main)
