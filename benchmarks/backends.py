"""Run the notebook "one backend disagrees", and record what it measured.

    python -m benchmarks.backends FOLDER

FOLDER gets the executed notebook, and each result as soon as its cell has run. Copy all but the notebook to
data/backends/, and then save the notebook as a reader without a GPU sees it:
`python -m benchmarks.notebooks --only backends`.
"""

import os
from pathlib import Path

import typer

from benchmarks.template import run_to_the_end
from perfkit.models.backends_story.recording import RECORD_VARIABLE


def main(folder: Path) -> None:
    os.environ[RECORD_VARIABLE] = str(folder.resolve())
    run_to_the_end("backends", folder)


if __name__ == "__main__":
    typer.run(main)
