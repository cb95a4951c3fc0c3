"""Write an export's files into a folder, which may hold a user's files and an earlier export's."""

import hashlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from perfkit.device import write_atomically
from perfkit.device.files import unused_old_name

# A line for each file that an export wrote, by which a later one knows what is its own to replace or remove.
_LEDGER = ".perfkit-export"


def write_export(folder: str | os.PathLike[str], files: Mapping[str, bytes], kind: str) -> Path:
    """Write `files` in place of the last export of this `kind`. Any other file in the way is renamed."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / _LEDGER
    entries = set(ledger.read_text("utf-8", "replace").splitlines()) if ledger.exists() else set()
    earlier = {entry for entry in entries if entry.endswith(f"/{kind}")}

    def entry(name: str, content: bytes) -> str:
        return f"{name}/{hashlib.sha256(content).hexdigest()}/{kind}"

    def is_ours(path: Path) -> bool:
        return path.is_file() and entry(path.name, path.read_bytes()) in earlier

    written = set()
    for name, content in files.items():
        path = folder / name
        if path.exists() and not is_ours(path):
            if path.is_file() and path.read_bytes() == content:
                continue  # it stays the user's, so that no later export removes it
            _set_aside(path)
        write_atomically(path, content)
        written.add(entry(name, content))
    for name in {each.partition("/")[0] for each in earlier} - set(files):
        if is_ours(folder / name):
            (folder / name).unlink()
    write_atomically(ledger, "".join(f"{each}\n" for each in sorted(entries - earlier | written)))
    return folder


def _set_aside(path: Path) -> None:
    kept = path.rename(unused_old_name(path))
    warnings.warn(f"{path} was yours, or you had edited it. It is now {kept.name}.", stacklevel=2)
