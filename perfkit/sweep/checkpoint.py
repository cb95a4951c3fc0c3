"""A results file that is whole after each row, so that a killed sweep loses nothing and can be resumed."""

import contextlib
import os
import tempfile
from pathlib import Path

from perfkit.device import cache_folder, write_atomically
from perfkit.results import Results, Row, load

# The rows come last, a line each. A new one is written over this ending, so its cost does not grow with the file.
_END = b"\n]}\n"


def begin(path: Path, results: Results) -> None:
    """`results` has a row or more."""
    head = results.model_dump_json(exclude={"rows"}).removesuffix("}")
    rows = ",\n".join(row.model_dump_json() for row in results.rows)
    write_atomically(path, f'{head},"rows":[\n{rows}'.encode() + _END)


def append(path: Path, row: Row) -> None:
    with path.open("r+b", buffering=0) as file:
        file.seek(-len(_END), os.SEEK_END)
        file.write(b",\n" + row.model_dump_json().encode() + _END)


def read(path: Path) -> Results:
    """As `load`, but a last row that a full disk or a power cut left half written is dropped."""
    try:
        return load(path)
    except ValueError:
        with contextlib.suppress(ValueError):
            results = Results.model_validate_json(path.read_bytes().rpartition(b",\n")[0] + _END)
            if results.unfinished:
                return results
        raise


def difference(saved: Results, now: Results, same_gpu: bool) -> str | None:
    """Why the rows of `saved` cannot stand beside those that are measured `now`."""
    if saved.op != now.op:
        return f"it is of {saved.op}, not {now.op}"
    if saved.cache != now.cache:
        return f"it was measured with a {saved.cache} cache, not a {now.cache} one"
    if saved.emulated != now.emulated:
        return "only one of the two is from the emulator"
    if saved.fingerprint is None:
        return "it does not say which code it measured"
    if saved.fingerprint != now.fingerprint:
        return "the Op's sources, or torch's settings, have changed since"
    for old in (saved.environments or [saved.environment]) if same_gpu else []:
        if old.gpu != now.environment.gpu:
            return f"it was measured on {old.gpu or 'the CPU'}, not {now.environment.gpu or 'the CPU'}"
        if old.model_copy(update={"date": now.environment.date}) != now.environment:
            return "the GPU's driver or a library's version has changed since"
    return None


def require_writable(folder: Path) -> None:
    """Now, so that a folder that cannot be written does not cost a sweep."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def unfinished_folder() -> Path:
    """For the rows of interrupted sweeps that were given no place of their own."""
    return cache_folder() / "unfinished"
