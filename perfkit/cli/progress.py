"""Where `perfkit run` keeps its rows until it has finished."""

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from perfkit.device.files import unused_old_name
from perfkit.results import load
from perfkit.sweep.checkpoint import require_writable, unfinished_folder


def checkpoint_for(command: Sequence[str], out: Path | None, resume: bool) -> Path:
    """It is `results.json` in `out`, unless that would take the place of finished results."""
    if out is None:
        key = hashlib.sha256(repr((Path.cwd(), command)).encode()).hexdigest()[:16]
        require_writable(unfinished_folder())
        path = unfinished_folder() / f"{key}.json"
        if not resume:
            path.unlink(missing_ok=True)
        return path

    results, beside = out / "results.json", out / "unfinished.json"
    path = beside if beside.exists() or (results.exists() and not _is_unfinished(results)) else results
    if path.exists() and not resume:
        kept = path.rename(unused_old_name(beside))
        print(
            f"perfkit: Starting afresh, without --resume. An unfinished run is now {kept}.", file=sys.stderr
        )
    return path


def _is_unfinished(path: Path) -> bool:
    try:
        return load(path).unfinished
    except ValueError:
        return False
