"""Where `perfkit run` keeps its rows until it has finished."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfkit.fingerprint import digest
from perfkit.plumbing.files import unused_old_name
from perfkit.results import load
from perfkit.results.folder import RESULTS, UNFINISHED
from perfkit.sweep.checkpoint import claimed, unfinished_folder


@contextlib.contextmanager
def checkpoint_for(command: Sequence[str], out: Path | None, resume: bool) -> Iterator[Path]:
    """Yield the checkpoint's path, and refuse any other run that would write there.

    It is `results.json` in `out`, unless that would replace finished results.
    """
    if out is None:
        results = beside = unfinished_folder() / f"{digest(Path.cwd(), command)}.json"
    else:
        results, beside = out / RESULTS, out / UNFINISHED
    with claimed(results):
        path = beside if beside.exists() or (results.exists() and not _is_unfinished(results)) else results
        if path.exists() and not resume:
            kept = path.rename(unused_old_name(beside))
            print(
                f"perfkit: Starting afresh, without --resume. An unfinished run is now {kept}. "
                f"To go on from it instead, move it to {beside} and add --resume.",
                file=sys.stderr,
            )
        yield path


def _is_unfinished(path: Path) -> bool:
    try:
        return load(path).unfinished
    except ValueError:
        return False
