"""The results of several Ops, which are a folder with an ordinary export for each."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from perfkit.cases.case import encodable
from perfkit.device import describe
from perfkit.fingerprint import digest
from perfkit.plumbing.files import unused_old_name
from perfkit.results.file import load
from perfkit.results.results import Results
from perfkit.results.rows import Row

RESULTS, UNFINISHED = "results.json", "unfinished.json"


def folder_name(op: str) -> str:
    """Return the name of an Op's folder. It is the Op's own, where that is safe in a path."""
    plain = re.sub(r"[^\w-]+", "_", op)[:50]
    return op if op and plain == op else f"{plain}-{digest(op)[:6]}"


def holds_several(path: object) -> bool:
    """Say whether `path` is a folder that has no results of its own, but has an Op's in a folder named for it."""
    if not isinstance(path, str | os.PathLike) or Path(path, RESULTS).exists():
        return False
    return any(_named_for_their_op(Path(path)))


def load_each(path: str | os.PathLike[str]) -> list[Results]:
    """Read each Op's results. Those of a run that did not end are unfinished, whatever an earlier run left."""
    found: dict[str, Results] = {}
    for folder in _folders(Path(path)):
        if (folder / UNFINISHED).exists():
            results = load(folder / UNFINISHED).model_copy(update={"unfinished": True})
        else:
            results = load(folder)
        if found.setdefault(results.op, results) is not results:
            raise ValueError(f"{path} has two folders with results of {results.op}. Move {folder} away.")
    return list(found.values())


def set_aside_others(path: Path, ops: Collection[str]) -> list[Path]:
    """Rename the results that an earlier run left in `path` for other Ops, and return their new names.

    Otherwise an Op that was deleted since would still seem to be there.
    """
    others = [path / RESULTS] if (path / RESULTS).exists() else []
    for file, results in _named_for_their_op(path):
        if load_error(results) is not None:
            file.unlink()
        elif results.op not in ops:
            others.append(file)
    return [file.rename(unused_old_name(file)) for file in others]


def not_loaded(name: str, error: str) -> Results:
    """Return the results that stand for a file or an Op that could not be loaded."""
    name, error = encodable(name), encodable(error)
    row = Row(
        case={}, dtype="", variant=name, role="variant", status="crashed", cause="not loaded", message=error
    )
    environment = describe(torch.device("cpu"))
    return Results(op=name, baseline=name, source_hash="", environment=environment, cache="cold", rows=[row])


def load_error(results: Results) -> str | None:
    """Return the error, if these results are from `not_loaded`."""
    return next((row.message for row in results.rows if row.cause == "not loaded"), None)


def _folders(path: Path) -> list[Path]:
    return sorted({file.parent for name in (RESULTS, UNFINISHED) for file in path.glob(f"*/{name}")})


def _named_for_their_op(path: Path) -> Iterator[tuple[Path, Results]]:
    for file in [folder / name for folder in _folders(path) for name in (RESULTS, UNFINISHED)]:
        with contextlib.suppress(ValueError, OSError):
            if file.parent.name == folder_name((results := load(file)).op):
                yield file, results
