"""Run one notebook so that it records what it measures."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat.v4 import new_code_cell, new_notebook

from perfkit.plumbing.files import write_atomically
from perfkit.results.recording import RECORD_VARIABLE
from tools.notebooks import run
from tools.record import durations

# Code to run after a notebook's last cell, with its variables, for sweeps that no cell makes.
EXTRAS = {
    "start": (
        "from perfkit.learn.exercises.catalogue import EXERCISES\n"
        "for exercise in EXERCISES.values():\n    pk.sweep(exercise.op(), progress=False)"
    ),
    "template": (
        "from perfkit.sweep.axes import Axis, doubling, grid\n"
        "pk.sweep(op, grid(op.cases[0], Axis(('cols',), doubling(64, 16384))), variants=quick)"
    ),
    "why": (
        "from perfkit import learn\n"
        "for name in ('banks', 'histogram'):\n    pk.sweep(learn.exercise(name).op(), progress=False)\n"
        "ladders = transposes, products, half_products, scalings\n"
        "untimed = [s for ladder in ladders for s in ladder.steps.values() if not s.outcome.device_us]\n"
        "assert not (untimed and torch.cuda.is_available()), untimed"
    ),
}


def record_notebook(path: Path, data: Path, executed: Path | None = None, others: Sequence[str] = ()) -> bool:
    """Return whether all went well. A cell that fails does not stop the rest, so one run shows every fault.

    An investigation may have no notebook yet, and then only its sweeps are recorded.
    """
    name = path.stem
    notebook = nbformat.read(path, as_version=4) if path.exists() else new_notebook()
    first = new_code_cell(
        "from tools.record.listener import Listener as _Listener\n"
        f"_listener = _Listener({name!r}, {str(data)!r}, {list(others)!r})"
    )
    extras = new_code_cell(f"# the extras\n{EXTRAS.get(name, '')}\npass")
    last = new_code_cell("_listener.finish()  # the rows that are still missing")
    whole = nbformat.from_dict({**notebook, "cells": [first, *notebook.cells, extras, last]})
    failed: list[nbformat.NotebookNode] = []
    start = time.monotonic()

    def on_start(cell: nbformat.NotebookNode, **_: Any) -> None:
        if cell.id == extras.id and path.exists() and not failed:
            durations.save(data, name, time.monotonic() - start)

    def on_end(cell: nbformat.NotebookNode, **_: Any) -> None:
        print(f"{time.monotonic() - start:6.1f} s  {cell.source.strip().splitlines()[0]:.80}", flush=True)
        for output in cell.outputs:
            if output.output_type == "error":
                failed.append(cell)
                print(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(output.traceback))[-3000:], flush=True)
            elif output.output_type == "stream" and (output.name == "stderr" or cell.id == last.id):
                print(output.text[-3000:].strip(), flush=True)
        keep_copy()

    def keep_copy() -> None:
        if executed:
            copy = nbformat.from_dict({**whole, "cells": whole.cells[1:-2]})
            write_atomically(executed / path.name, nbformat.writes(copy))

    variables = {RECORD_VARIABLE: str(data), "TQDM_DISABLE": "1"}
    try:
        run(whole, variables, allow_errors=True, on_cell_start=on_start, on_cell_executed=on_end)
    except (CellTimeoutError, DeadKernelError) as error:
        print(f"{name} stopped: {error}", flush=True)
        return False
    finally:
        keep_copy()
    return not failed
