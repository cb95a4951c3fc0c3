"""Where perfkit keeps files on this machine, and how it writes and reads them."""

import errno
import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import platformdirs
import pydantic

_PACKAGE = Path(__file__).resolve().parents[1]
_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def cache_folder() -> Path:
    """For measured limits and emulator builds. The variable PERFKIT_CACHE overrides it."""
    return Path(os.environ.get("PERFKIT_CACHE") or platformdirs.user_cache_dir("perfkit"))


def shipped_folder(name: str) -> Path:
    """`notebooks` or `data`: inside the package when it came from a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def require_folder(path: str | os.PathLike[str]) -> Path:
    """Create the folder and prove that it can be written, or raise an OSError that says what to do."""
    folder = Path(path)
    _make_folder(folder)
    with writing_to(folder), tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(b"\0")
    return folder


def _make_folder(folder: Path) -> None:
    for part in (folder, *folder.parents):
        if os.path.lexists(part) and not part.is_dir():
            problem = "is not a folder" if part == folder else f"is not a folder, so it cannot hold {folder}"
            raise NotADirectoryError(
                f"{part} exists and {problem}. Choose another folder, or move that file."
            )
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make an OSError name `path`, in place of a temporary file or of none. It keeps its type and errno."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        advice = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        message = f"Cannot write {path}: {os.strerror(error.errno)}. {advice}, or choose another place."
        raise OSError(error.errno, message) from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader finds the old file or the whole new one, even if this process dies midway.

    A lone surrogate, which an undecodable file name holds, is written as the escape that JSON has for it.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, such as {path / 'results.json'}.")
    _make_folder(path.parent)
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}")
    with writing_to(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def unused_old_name(path: Path) -> Path:
    """For a file that is in the way: `report.old-1.md` for `report.md`, or the first such name that is free."""
    names = (path.with_stem(f"{path.stem}.old-{count}") for count in itertools.count(1))
    return next(name for name in names if not name.exists())


def read_saved(path: Path, model: type[_Model], kind: str) -> _Model:
    """`model` has the fields `format` and `version`, whose defaults are what the file must say. `kind` names it."""
    name, version = (model.model_fields[field].default for field in ("format", "version"))
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != name:
        raise ValueError(f'{path} is not a perfkit {kind}: it lacks "format": "{name}".')
    if (found := content.get("version")) not in (version, str(version)):
        raise ValueError(
            f"{path} has format version {found!r}, and this perfkit reads version {version}. Upgrade perfkit."
        )
    try:
        return model.model_validate(content)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{path} is damaged at {place}: {problem['msg']}.") from None
