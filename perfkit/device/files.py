"""Where perfkit keeps files on this machine, and how it writes and reads them."""

import itertools
import json
import os
import uuid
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
