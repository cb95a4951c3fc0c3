"""Record what the notebooks and the docs show where there is no GPU. Needs a GPU.

python -m tools.record [NAME ...] [--data FOLDER] [--executed FOLDER] [--rehearse]
"""

import contextlib
import time
import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer

from perfkit import shipped
from perfkit.plumbing.files import require_folder, shipped_folder
from tools.notebooks import NOTEBOOKS
from tools.record import durations
from tools.record.notebook import record_notebook
from tools.record.scripts import SCRIPTS, record_script
from tools.record.sweeps import UNFINISHED

DATA = shipped_folder("data")


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Notebooks, or {', '.join(SCRIPTS)}. By default, all.")
    ] = None,
    data: Annotated[Path, typer.Option(help="The folder for the recordings, laid out like data/.")] = DATA,
    executed: Annotated[Path | None, typer.Option(help="A folder for the executed notebooks.")] = None,
    rehearse: Annotated[bool, typer.Option(help="Run with no GPU: sweeps replay their recordings.")] = False,
) -> None:
    """Run each notebook and keep what it measures. The status is 1 if anything failed.

    A file that would hold less than the one that it replaces goes in the folder `unfinished` instead.
    Afterwards, `python -m tools.notebooks` puts the new numbers in the notebooks and the docs.
    """
    known = [*sorted({*(path.stem for path in NOTEBOOKS.glob("*.ipynb")), *shipped.NAMES}), *SCRIPTS]
    data, executed = data.resolve(), executed and executed.resolve()
    if unknown := [name for name in names or () if name not in known]:
        raise typer.BadParameter(f"There is no {unknown[0]!r} to record. There are: {', '.join(known)}.")
    _check_arguments(data, executed, rehearse)

    lines, passed = [], True
    for name in dict.fromkeys(names or known):
        print(f"== {name}", flush=True)
        start, others = time.monotonic(), [other for other in known if other != name]
        try:
            if name in SCRIPTS:
                done = record_script(name, data)
            else:
                done = record_notebook(NOTEBOOKS / f"{name}.ipynb", data, executed, others)
            duration = _duration_note(name, data) if done else ""
        except Exception:  # the other names can still be recorded
            traceback.print_exc()
            done, duration = False, ""
        passed &= done
        lines.append(f"{name}: {'done' if done else 'FAILED'} in {time.monotonic() - start:.0f} s.{duration}")
        print(lines[-1], flush=True)
    for path in sorted([data / UNFINISHED, *(data / UNFINISHED).rglob("*")], reverse=True):
        if path.is_file():
            lines.append(f"{path} is unfinished, and has replaced nothing.")
        with contextlib.suppress(OSError):
            path.rmdir()
    print("== In all", *lines, sep="\n")
    raise typer.Exit(not passed)


def _check_arguments(data: Path, executed: Path | None, rehearse: bool) -> None:
    """Refuse bad folders before anything runs, so that a mistake costs no time on the GPU."""
    if rehearse and data.is_relative_to(DATA.resolve()):
        raise typer.BadParameter(
            "A rehearsal must not replace the recordings. Give --data a folder outside data/."
        )
    if not (rehearse or torch.cuda.is_available()):
        raise typer.BadParameter(
            "Recording needs a CUDA GPU, and torch sees none. To try it without one: --rehearse --data FOLDER."
        )
    if executed and any(executed.is_relative_to(folder.resolve()) for folder in (data, DATA, NOTEBOOKS)):
        raise typer.BadParameter("Give --executed a folder outside data/, notebooks/ and the one for --data.")
    try:
        for folder in filter(None, (data, executed)):
            require_folder(folder)
        durations.read(data)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None


def _duration_note(name: str, data: Path) -> str:
    if not (duration := durations.read(data).get(name)):
        return ""
    over = f", OVER the limit of {durations.LIMIT_S} s" if duration.too_long else ""
    return f" Its own cells took {duration.seconds:.0f} s{over}."


if __name__ == "__main__":
    typer.run(main)
