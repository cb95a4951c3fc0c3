"""Read a results file."""

import os
from pathlib import Path

from perfkit.plumbing.files import read_saved
from perfkit.results.results import Results


def load(path: str | os.PathLike[str]) -> Results:
    """Read the results that `Results.save` wrote, or an export's folder. A bad file's error names the cause."""
    if Path(path).is_dir():
        path = Path(path) / "results.json"
    results = read_saved(Path(path), Results, "results file")
    if damage := results.damage:
        raise ValueError(f"{path} is damaged at {damage}.")
    return results
