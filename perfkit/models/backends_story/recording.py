"""Measure where there is a GPU, and show a recording where there is none."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from perfkit.device import default_device
from perfkit.models import Backends, Divergence
from perfkit.models.profile import Profile
from perfkit.results.recording import STALE, measured_or_recorded, measuring, text_hash

_KINDS: dict[str, Any] = {"honest": Backends, "faulty": Divergence, "fixes": Backends, "profile": Profile}


def device() -> torch.device:
    """Where the large model goes: "meta", which holds no data, if its results will come from the recording."""
    return default_device() if measuring() else torch.device("meta")


def source_hash() -> str:
    files = (Path(__file__).with_name(name) for name in ("faults.py", "subjects.py"))
    return text_hash(each.read_text(encoding="utf-8") for each in files)


def result(name: str, measure: Callable[[], Any]) -> Any:
    """`measure()`, or with no GPU the result that was recorded under `name`."""
    kind = Any if measuring() else _KINDS[name]
    recording: Any = measured_or_recorded(f"backends/{name}.json", kind, measure, source_hash())
    if recording.stale:
        print(STALE)
    if isinstance(found := recording.value, Backends | Divergence):
        for each in (found, *getattr(found, "divergences", {}).values()):
            each.origin = recording.origin
    return found
