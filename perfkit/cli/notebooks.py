"""Give the user notebooks of their own to edit, and open JupyterLab on the first."""

import shutil
from pathlib import Path

from perfkit.plumbing.files import shipped_folder

_LAB_DEFAULTS = {
    "--LabApp.default_url": "/lab/tree/start.ipynb",
    "--KernelSpecManager.kernel_spec_class": "perfkit.cli.kernel_spec.KernelSpecWithMagics",
}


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


def lab_options(folder: Path, given: list[str]) -> list[str]:
    """Return the user's options for JupyterLab, after those that open it on the first notebook in `folder`."""
    taken = {option.partition("=")[0] for option in given}  # each may be given only once
    defaults = [f"{name}={value}" for name, value in _LAB_DEFAULTS.items() if name not in taken]
    return [f"--ServerApp.root_dir={folder.resolve()}", *defaults, *given]
