"""List an op's files for `Op(sources=...)`. New ops need not, since an Op hashes all the code that it reaches."""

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
    """Return the kernels and launch code in these folders of `ops`, and the headers that every kernel gets."""
    files = (path for folder in folders for path in sorted((Path(__file__).parent / folder).iterdir()))
    return [*(path for path in files if path.name not in _UNTIMED), INCLUDE_FOLDER]
