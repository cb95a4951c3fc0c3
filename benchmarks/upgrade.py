"""Run the notebook "An upgrade changes the answer" on a GPU, and record what it measured.

    python -m benchmarks.upgrade FOLDER

FOLDER gets the executed notebook, and `gpu/`. Copy that folder into data/upgrade/, and then save the notebook as a
reader without a GPU sees it: `python -m benchmarks.notebooks --only upgrade`.
"""

from pathlib import Path

import typer

from benchmarks.template import run_to_the_end
from perfkit.models.upgrade_story import Speeds


def save(speeds: Speeds | None, folder: str) -> None:
    """In the notebook's kernel."""
    if speeds is None or speeds.ours.origin != "measured now":
        print("Not saved, since nothing was measured on a GPU.")
        return
    speeds.save(Path(folder, "gpu"))
    print(speeds.plain.compare(speeds.ours).headline, speeds.profile, sep="\n")


def main(folder: Path) -> None:
    saving = f"from benchmarks.upgrade import save\nsave(speeds, {str(folder.resolve())!r})"
    run_to_the_end("upgrade", folder, saving)


if __name__ == "__main__":
    typer.run(main)
