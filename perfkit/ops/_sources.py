"""The files whose edits make an investigation's recorded times stale."""

from pathlib import Path

from perfkit.kernel.source import INCLUDE_FOLDER

_UNTIMED = {
    "__init__.py",
    "__pycache__",
    "investigation.py",
    "story.py",
    "story",
    "paddle.py",
    "module.py",
    "composite.py",
}


def timed_sources(*folders: str) -> list[Path]:
    """The kernels and launch code in these folders of `ops`, and the headers that every kernel gets."""
    files = (path for folder in folders for path in sorted((Path(__file__).parent / folder).iterdir()))
    return [*(path for path in files if path.name not in _UNTIMED), INCLUDE_FOLDER]
