"""Give the user notebooks of their own to edit."""

import shutil
from pathlib import Path

from perfkit.plumbing.files import shipped_folder


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy in the notebooks that `folder` lacks. Return those that it has in another version, left as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = []
    for source in sorted(shipped_folder("notebooks").glob("*.ipynb")):
        copy = folder / source.name
        if not copy.exists():
            shutil.copyfile(source, copy)
        elif copy.read_bytes() != source.read_bytes():
            kept.append(copy)
    return kept
