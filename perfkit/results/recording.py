"""What a notebook measures that is no sweep: taken now where there is a GPU, and otherwise read from `data`."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

import torch
from pydantic import BaseModel, Field

from perfkit.device import Environment, default_device, describe, read_saved, shipped_folder, write_atomically

# A folder laid out as `data` is. Each measurement is saved there, and is taken even on a CPU, as a rehearsal.
RECORD_VARIABLE = "PERFKIT_RECORD"
STALE = "STALE: the sources have changed since."
_Value = TypeVar("_Value")


class Recording(BaseModel, Generic[_Value], ser_json_inf_nan="strings"):
    format: str = "perfkit-recording"
    version: int = 1
    environment: Environment
    source_hash: str
    value: _Value
    origin: str = Field(default="Recorded", exclude=True)
    stale: bool = Field(default=False, exclude=True)

    @property
    def provenance(self) -> str:
        return f"{self.origin} on {self.environment}." + f" {STALE}" * self.stale


def measuring() -> bool:
    return torch.cuda.is_available() or bool(os.environ.get(RECORD_VARIABLE))


def text_hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def measured_or_recorded(
    name: str, kind: type[_Value], measure: Callable[[], _Value], source_hash: str
) -> Recording[_Value]:
    """`name` is a path in `data`, such as "lerp/rungs.json". `kind` is any type that pydantic can store."""
    model = Recording[kind]  # type: ignore[valid-type]
    if not measuring():
        saved = read_saved(shipped_folder("data") / name, model, "recording")
        return saved.model_copy(update={"stale": saved.source_hash != source_hash})
    environment = describe(default_device())
    taken = model(environment=environment, source_hash=source_hash, value=measure(), origin="Measured now")
    if folder := os.environ.get(RECORD_VARIABLE):
        write_atomically(Path(folder, name), taken.model_dump_json() + "\n")
    return taken
