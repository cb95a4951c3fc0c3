"""Read and write a snapshot's folder: snapshot.json, and a safetensors file named for its checksum."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field
from torch import Tensor

from perfkit.device import Environment
from perfkit.plumbing.files import read_saved, write_atomically
from perfkit.timing.result import Method

INDEX = "snapshot.json"
_Times = Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)]


class Output(BaseModel, frozen=True):
    """Describes a tensor as it was returned. Its values are stored in row-major order, under `key`."""

    key: str
    dtype: str
    shape: list[int]
    strides: list[int]
    device: str


class LayerTensor(BaseModel, frozen=True):
    """Describes a tensor that `layer` returned or gave to another. A summary of it is stored under `key`."""

    layer: str
    place: str
    key: str
    shape: list[int]


class Times(BaseModel, frozen=True):
    method: Method
    samples_us: _Times  # of the last round
    rounds_us: _Times  # the median of each round
    wall_us: float = Field(gt=0, allow_inf_nan=False)


class Run(BaseModel, frozen=True):
    inputs: str  # a hash of the arguments' values, and of a module's weights
    outputs: dict[str, Output] = {}
    times: Times | None = None
    error: str | None = None
    layers: list[LayerTensor] | None = None  # in the order of the run; None if they were not recorded


class Index(BaseModel, frozen=True):
    format: str = "perfkit-snapshot"
    version: int = 1
    label: str
    environment: Environment
    cpu: str
    runs: dict[str, Run]
    notes: list[str] = []
    checksum: str = Field(default="", pattern="^[0-9a-f]*$")


def write(folder: Path, index: Index, tensors: dict[str, Tensor]) -> None:
    """Write a snapshot. The index goes last, so that a crash midway leaves the earlier snapshot whole."""
    from safetensors.torch import save

    earlier = read_saved(folder / INDEX, Index, "snapshot") if (folder / INDEX).exists() else None
    content = save(tensors)
    index = index.model_copy(update={"checksum": hashlib.sha256(content).hexdigest()})
    write_atomically(_values_file(folder, index), content)
    write_atomically(folder / INDEX, index.model_dump_json())
    if earlier and earlier.checksum != index.checksum:
        _values_file(folder, earlier).unlink(missing_ok=True)


def read(path: Path) -> tuple[Index, dict[str, Tensor]]:
    """Read and validate a snapshot. `path` is its folder, or the index in it."""
    from safetensors.torch import load

    path = path / INDEX if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no snapshot at {path}. Give a folder that Snapshot.save wrote.")
    index = read_saved(path, Index, "snapshot")
    values = _values_file(path.parent, index)
    if not values.is_file():
        raise FileNotFoundError(f"{path} needs {values.name} beside it. Copy the whole folder.")
    content = values.read_bytes()
    if hashlib.sha256(content).hexdigest() != index.checksum:
        raise ValueError(f"{values} is cut short or altered: its checksum is not the one in {path.name}.")
    tensors = load(content)
    for name, run in index.runs.items():
        intact = all(layer.key in tensors for layer in run.layers or ())
        for output in run.outputs.values():
            shape = [*output.shape, 2] if output.dtype.startswith("complex") else output.shape
            held = list(tensors[output.key].shape) if output.key in tensors else None
            intact = intact and held == shape and len(output.strides) == len(output.shape)
        if not intact:
            raise ValueError(f"{path} is damaged: the run {name!r} does not match {values.name}.")
    return index, tensors


def _values_file(folder: Path, index: Index) -> Path:
    return folder / f"values-{index.checksum[:12]}.safetensors"
