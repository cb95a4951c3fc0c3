"""Read a results file."""

import math
import os
from pathlib import Path

import torch

from perfkit.device import cache_folder, describe, read_saved
from perfkit.results.results import Results


def recording_if_any(path: str | os.PathLike[str]) -> Path:
    """For an Op's `recorded`: `path`, or until that exists a file with no rows, so that each is "not recorded"."""
    if Path(path).exists():
        return Path(path)
    environment = describe(torch.device("cpu"))
    nothing = Results(
        op=Path(path).stem,
        baseline="",
        source_hash="",
        environment=environment,
        cache="cold",
        rows=[],
        origin="recorded",
    )
    return nothing.save(cache_folder() / "nothing-recorded" / Path(path).name)


def load(path: str | os.PathLike[str]) -> Results:
    """The results that `Results.save` wrote, or an export's folder. Any other file's error names the cause."""
    if Path(path).is_dir():
        path = Path(path) / "results.json"
    results = read_saved(Path(path), Results, "results file")
    for position, row in enumerate(results.rows):
        for phase, timing in row.timings.items():
            if not all(0 <= sample < math.inf for sample in timing.samples):
                raise ValueError(
                    f"{path} is damaged at rows.{position}.timings.{phase}: a time is negative or not finite."
                )
    return results
