"""Write an export's files into a folder, which may hold a user's files and an earlier export's."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from perfkit.plumbing.files import require_folder, unused_old_name, write_atomically, writing_to

# It has a line for each file that an export wrote, so that a later export knows what it may replace or remove.
_MANIFEST = ".perfkit-export"


def write_export(folder: str | os.PathLike[str], files: Mapping[str, bytes], kind: str) -> Path:
    """Write `files` in place of the last export of this `kind`, and return the folder.

    Any other file in the way is renamed. If a step fails, the folder is left as it was.
    """
    folder = require_folder(Path(folder).expanduser())
    manifest = folder / _MANIFEST
    entries = _entries(folder)
    earlier = {entry for entry in entries if entry.endswith(f"/{kind}")}

    def entry(name: str, content: bytes) -> str:
        return f"{name}/{hashlib.sha256(content).hexdigest()}/{kind}"

    def is_ours(path: Path) -> bool:
        return path.is_file() and entry(path.name, path.read_bytes()) in earlier

    new: dict[str, bytes] = {}
    set_aside: dict[Path, Path] = {}
    for name, content in files.items():
        path = folder / name
        if path.exists() and not is_ours(path):
            if path.is_file() and path.read_bytes() == content:
                continue  # it stays the user's, so that no later export removes it
            set_aside[path] = unused_old_name(path)
        new[name] = content
    lines = sorted(entries - earlier | {entry(name, content) for name, content in new.items()})
    outdated = [name for name in {line.partition("/")[0] for line in earlier} if is_ours(folder / name)]
    # The old manifest is moved last and the new one first, so one lists our files even if this process is killed.
    if manifest.exists():
        outdated.append(_MANIFEST)
    new = {_MANIFEST: "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")} | new
    _swap(folder, set_aside, outdated, new)
    for path, kept in set_aside.items():
        warnings.warn(f"{path} was yours, or you had edited it. It is now {kept.name}.", stacklevel=2)
    return folder


def holds_export(folder: str | os.PathLike[str], kind: str) -> bool:
    """Say whether an export of this `kind` was written in `folder`, so that another would replace it."""
    return any(entry.endswith(f"/{kind}") for entry in _entries(Path(folder).expanduser()))


def _entries(folder: Path) -> set[str]:
    manifest = folder / _MANIFEST
    return set(manifest.read_text("utf-8", "replace").splitlines()) if manifest.exists() else set()


def _swap(
    folder: Path, set_aside: Mapping[Path, Path], outdated: list[str], new: Mapping[str, bytes]
) -> None:
    """Stage the new files, move the old ones out and the new ones in, and undo the moves on an error."""
    with writing_to(folder):
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=f"{_MANIFEST}-")
    with scratch, ExitStack() as undo:

        def move(source: Path, target: Path, shown: Path) -> None:
            with writing_to(shown):
                source.replace(target)
            undo.callback(target.replace, source)

        staged = {name: Path(scratch.name, f"new-{number}") for number, name in enumerate(new)}
        for name, path in staged.items():
            with writing_to(folder if name == _MANIFEST else folder / name):
                write_atomically(path, new[name])
        for path, kept in set_aside.items():
            move(path, kept, kept)
        for number, name in enumerate(outdated):
            move(folder / name, Path(scratch.name, f"old-{number}"), folder / name)
        for name, path in staged.items():
            move(path, folder / name, folder / name)
        undo.pop_all()
