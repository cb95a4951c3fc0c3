"""A results file that is whole after each row, so that a killed sweep loses nothing and can be resumed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from perfkit.plumbing.files import cache_folder, require_folder, write_atomically, writing_to
from perfkit.results import Results, Row, load

# The rows come last, a line each. A new one is written over this ending, so its cost does not grow with the file.
_END = b"\n]}\n"


def begin(path: Path, results: Results) -> None:
    """Write `results`, which has at least one row, in a form that `append` can add to."""
    head = results.model_dump_json(exclude={"rows"}).removesuffix("}")
    rows = ",\n".join(row.model_dump_json() for row in results.rows)
    write_atomically(path, f'{head},"rows":[\n{rows}'.encode() + _END)


def append(path: Path, row: Row) -> None:
    """Add a row. If it does not fit on the disk, the file is left as it was."""
    size = path.stat().st_size
    with writing_to(path):
        try:
            _write_ending(path, size, b",\n" + row.model_dump_json().encode() + _END)
        except OSError:
            _write_ending(path, size, _END)
            raise


def _write_ending(path: Path, size: int, ending: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(size - len(_END))
        file.write(ending)
        file.truncate()


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuse a second run that would write to `path`. The lock goes with its process, however that ends."""
    require_folder(path.parent)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another run is writing to {path}. Wait for it to end, or give this one a place of its own."
        ) from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def read(path: Path) -> Results:
    """Load a checkpoint, without a last row that a power cut left half written."""
    try:
        return load(path)
    except ValueError:
        with contextlib.suppress(ValueError):
            results = Results.model_validate_json(path.read_bytes().rpartition(b",\n")[0] + _END)
            if results.unfinished:
                return results
        raise


def difference(saved: Results, now: Results, same_gpu: bool) -> str | None:
    """Return the reason that the rows of `saved` cannot be mixed with those measured `now`, if there is one."""
    if saved.op != now.op:
        return f"it is of {saved.op}, not {now.op}"
    if saved.cache != now.cache:
        return f"it was measured with a {saved.cache} cache, not a {now.cache} one"
    if saved.emulated != now.emulated:
        return "only one of the two is from the emulator"
    if saved.checked != now.checked:
        return "only one of the two checks its rows"
    if saved.fingerprint is None:
        return "it does not say which code it measured"
    if saved.fingerprint != now.fingerprint:
        return "the Op's sources, its constants or torch's settings, have changed since"
    for old in (saved.environments or [saved.environment]) if same_gpu else []:
        if old.gpu != now.environment.gpu:
            return f"it was measured on {old.gpu or 'the CPU'}, not {now.environment.gpu or 'the CPU'}"
        if old.model_copy(update={"date": now.environment.date}) != now.environment:
            return "the GPU's driver or a library's version has changed since"
    return None


def unfinished_folder() -> Path:
    """Return the folder for interrupted sweeps that were given no checkpoint."""
    return cache_folder() / "unfinished"
