"""data/notebooks.json: how long each notebook's own cells took, including the start of its Jupyter kernel."""

from pathlib import Path

from pydantic import BaseModel

from perfkit.device import Environment, default_device, describe
from perfkit.plumbing.files import read_saved, write_atomically

LIMIT_S = 180
_FILE = "notebooks.json"


class Duration(BaseModel, frozen=True):
    seconds: float
    environment: Environment

    @property
    def too_long(self) -> bool:
        return self.seconds > LIMIT_S


class _Durations(BaseModel):
    format: str = "perfkit-notebooks"
    version: int = 1
    notebooks: dict[str, Duration]


def read(data: Path) -> dict[str, Duration]:
    path = data / _FILE
    return read_saved(path, _Durations, "list of notebook times").notebooks if path.exists() else {}


def save(data: Path, name: str, seconds: float) -> None:
    """Store this notebook's time, and keep those of the others."""
    times = read(data) | {name: Duration(seconds=round(seconds, 1), environment=describe(default_device()))}
    write_atomically(
        data / _FILE, _Durations(notebooks=dict(sorted(times.items()))).model_dump_json(indent=1) + "\n"
    )
