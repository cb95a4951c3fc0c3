"""Run the notebooks from top to bottom, and save them with their figures.

    python -m benchmarks.notebooks [--only NAME]

With no GPU they show the recorded results, which is how they are committed.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import typer
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path: Path) -> nbformat.NotebookNode:
    return run(nbformat.read(path, as_version=4))


def run(notebook: nbformat.NotebookNode, **options: Any) -> nbformat.NotebookNode:
    """The notebook after a run in a scratch folder, without its widgets: those are dead once the kernel is."""
    client = NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False, **options)
    paths = [str(NOTEBOOKS.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    with tempfile.TemporaryDirectory() as scratch:
        client.execute(
            cwd=scratch, env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
    return notebook


def main(out: Path = NOTEBOOKS, only: str = "*") -> None:
    for path in sorted(NOTEBOOKS.glob(f"{only}.ipynb")):
        nbformat.write(execute(path), out / path.name)
        print(f"Saved {out / path.name}")


if __name__ == "__main__":
    typer.run(main)
