"""Run the template notebook on a GPU, and record what it measured.

    python -m benchmarks.template FOLDER

FOLDER gets the executed notebook and the results files. Copy those to data/template/, and then save the notebook as a
reader without a GPU sees it: `python -m benchmarks.notebooks --only template`.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import typer

from benchmarks.notebooks import NOTEBOOKS, run


def save_results(names: Mapping[str, Any], folder: str) -> None:
    """In the notebook's kernel: a file for each Op, with the rows of all of its sweeps."""
    import torch

    import perfkit as pk
    from perfkit.sweep.axes import Axis, doubling, grid

    sweeps = [each for name, each in names.items() if isinstance(each, pk.Results) and name[0] != "_"]
    if (op := names.get("op")) and torch.cuda.is_available():  # for the explorer to browse
        cases = grid(op.cases[0], Axis(("cols",), doubling(64, 16384)))
        sweeps.append(pk.sweep(op, cases, variants=names["quick"], progress=False))
    for name in dict.fromkeys(results.op for results in sweeps):
        same = [results for results in sweeps if results.op == name]
        if same[0].origin != "measured now" or not same[0].environment.gpu:
            print(f"{name}: not saved, since it was not measured on a GPU.")
            continue
        rows = {
            (repr(row.case), row.dtype, row.variant): row.model_copy(update={"calls": None})
            for results in reversed(same)
            for row in results.rows
        }
        path = same[0].model_copy(update={"rows": list(rows.values())}).save(Path(folder, f"{name}.json"))
        print(f"Saved {len(rows)} rows in {path}.")
        for row in rows.values():
            if row.status != "ok":
                print(f"  {row.variant} is {row.status} on {row.case}: {row.message:.300}")


def main(folder: Path) -> None:
    saving = f"from benchmarks.template import save_results\nsave_results(dict(globals()), {str(folder.resolve())!r})"
    run_to_the_end("template", folder, saving)


def run_to_the_end(name: str, folder: Path, saving: str = "pass") -> None:
    """Run a notebook and then the code `saving`, and write the executed copy in `folder`.

    A cell that fails does not stop the rest, so that one run shows every fault. The status is then 1.
    """
    folder.mkdir(parents=True, exist_ok=True)
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(saving))
    start, errors = time.monotonic(), []

    def report(cell: nbformat.NotebookNode, **_: Any) -> None:
        print(f"{time.monotonic() - start:5.1f} s  {cell.source.splitlines()[0]:.80}", flush=True)
        for output in cell.outputs:
            if output.output_type == "error":
                errors.append(output)
                print("\n".join(output.traceback)[-2000:], flush=True)
            elif output.get("name") == "stderr" or (output.get("name") and cell.source == saving):
                print(output.text[-3000:], flush=True)

    run(notebook, allow_errors=True, on_cell_executed=report).cells.pop()
    nbformat.write(notebook, folder / f"{name}.ipynb")
    raise typer.Exit(bool(errors))


if __name__ == "__main__":
    typer.run(main)
