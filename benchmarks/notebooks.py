"""Run the notebooks from top to bottom, and save them with their figures.

    python -m benchmarks.notebooks

With no GPU they show the recorded results, which is how they are committed.
"""

from pathlib import Path

import nbformat
import typer
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook after a run, without its widgets: those are dead once the kernel is."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
    return notebook


def main(out: Path = NOTEBOOKS) -> None:
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        nbformat.write(execute(path), out / path.name)
        print(f"Saved {out / path.name}")


if __name__ == "__main__":
    typer.run(main)
