"""Measure where there is a GPU, and show a recording where there is none."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from perfkit.device import default_device, shipped_folder, write_atomically
from perfkit.models import Backends, Divergence
from perfkit.models.profile import Profile

RECORD_VARIABLE = "PERFKIT_RECORD"  # a folder: measure even on a CPU, and save each result there
_KINDS: dict[str, Any] = {"honest": Backends, "faulty": Divergence, "fixes": Backends, "profile": Profile}


def device() -> torch.device:
    """Where the large model goes: "meta", which holds no data, if its results will come from the recording."""
    live = torch.cuda.is_available() or os.environ.get(RECORD_VARIABLE)
    return default_device() if live else torch.device("meta")


def source_hash() -> str:
    files = (Path(__file__).with_name(name) for name in ("faults.py", "subjects.py"))
    return hashlib.sha256("".join(each.read_text(encoding="utf-8") for each in files).encode()).hexdigest()[
        :16
    ]


def result(name: str, measure: Callable[[], Any]) -> Any:
    """`measure()`, or with no GPU the result that was recorded under `name`."""
    if device().type == "meta":
        return _recorded(name)
    measured = measure()
    if folder := os.environ.get(RECORD_VARIABLE):
        write_atomically(Path(folder, f"{name}.json"), measured.model_dump_json() + "\n")
        write_atomically(Path(folder, "source-hash.txt"), source_hash() + "\n")
    return measured


def _recorded(name: str) -> Any:
    folder = shipped_folder("data") / "backends"
    if (folder / "source-hash.txt").read_text().strip() != source_hash():
        print("STALE: the sources have changed since this was recorded.")
    if _KINDS[name] is Profile:
        return Profile.load(folder / f"{name}.json")
    loaded = _KINDS[name].model_validate_json((folder / f"{name}.json").read_bytes())
    for each in (loaded, *getattr(loaded, "divergences", {}).values()):
        each.origin = "Recorded"
    return loaded
