"""Where perfkit keeps files on this machine, and how it writes them."""

import os
import uuid
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parents[1]


def cache_folder() -> Path:
    """For measured limits and emulator builds. The variable PERFKIT_CACHE overrides it."""
    return Path(os.environ.get("PERFKIT_CACHE") or platformdirs.user_cache_dir("perfkit"))


def shipped_folder(name: str) -> Path:
    """`notebooks` or `data`: inside the package when it came from a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader finds the old file or the whole new one, even if this process dies midway."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, such as {path / 'results.json'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
