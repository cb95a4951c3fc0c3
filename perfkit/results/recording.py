"""Where there is no GPU, a recording stands in for a measurement, but only for the code that made it.

Everything that shows recorded numbers gets them here: sweeps by `recorded_rows`, and the rest by
`measured_or_recorded`. Code that differs gets no recording, and its caller runs it or says that it needs a GPU.
"""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import torch
from pydantic import BaseModel, Field

from perfkit.device import Environment, default_device, describe
from perfkit.device.usable import has_gpu
from perfkit.fingerprint import code_hash
from perfkit.fingerprint.released import source_texts, text_hash
from perfkit.op import Op
from perfkit.plumbing.files import cache_folder, read_saved, shipped_folder, write_atomically
from perfkit.plumbing.words import first_few
from perfkit.results.file import load
from perfkit.results.results import STALE as STALE
from perfkit.results.results import Results
from perfkit.timing.result import Cache, TimingWarning

# A folder laid out as `data` is. Each measurement is saved there, and is taken even on a CPU, as a rehearsal.
RECORD_VARIABLE = "PERFKIT_RECORD"
# Each is called with the Op and the results of every sweep that ends, however it ends. The recorder adds one.
sweep_listeners: list[Callable[[Op, Results], None]] = []
_WEAKER_HASH = "This older recording cannot notice an edit to a constant, to the inputs or to the reference."
_Value = TypeVar("_Value")


class NotRecordedError(LookupError):
    """There is no GPU, and no recording of this code. The text is a sentence that says which."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return [str(self)]


class Recording(BaseModel, Generic[_Value], ser_json_inf_nan="strings"):
    format: str = "perfkit-recording"
    version: int = 1
    environment: Environment
    source_hash: str
    value: _Value
    timer_warnings: list[str] = []
    origin: str = Field(default="Recorded", exclude=True)
    stale: bool = Field(default=False, exclude=True)  # a released field, which is never true

    @property
    def provenance(self) -> str:
        return " ".join([self.environment.provenance(self.origin), *self.timer_warnings])


def measuring() -> bool:
    return has_gpu() or bool(os.environ.get(RECORD_VARIABLE))


def measured_or_recorded(
    name: str,
    kind: type[_Value],
    measure: Callable[[], _Value],
    source_hash: str | None = None,
) -> Recording[_Value]:
    """`measure()`, or with no GPU its recording. Raises NotRecordedError if this code has none.

    Args:
        name: a path in `data`, such as "lerp/rungs.json".
        kind: any type that pydantic can store.
        source_hash: of the code that is measured. By default, of `measure` and all that it names.
    """
    model = Recording[kind]  # type: ignore[valid-type]
    source_hash = code_hash(measure) if source_hash is None else source_hash
    if not measuring():
        saved = read_saved(_existing(shipped_folder("data") / name), model, "recording")
        if saved.source_hash != source_hash:
            raise NotRecordedError("This is not the code that was recorded, and timing it needs a GPU.")
        return saved
    environment = describe(default_device())
    value, doubts = _with_timer_warnings(measure)
    taken = model(
        environment=environment,
        source_hash=source_hash,
        value=value,
        timer_warnings=doubts,
        origin="Measured now",
    )
    if folder := os.environ.get(RECORD_VARIABLE):
        write_atomically(Path(folder, name), taken.model_dump_json() + "\n")
    return taken


def _with_timer_warnings(measure: Callable[[], _Value]) -> tuple[_Value, list[str]]:
    """Return `measure()` and the timer's warnings, which belong beside its numbers. Other warnings pass through."""
    with warnings.catch_warnings(record=True, action="always", category=TimingWarning) as caught:
        value = measure()
    for other in (found for found in caught if found.category is not TimingWarning):
        warnings.showwarning(other.message, other.category, other.filename, other.lineno)
    return value, list(
        dict.fromkeys(str(found.message) for found in caught if found.category is TimingWarning)
    )


def recorded_rows(op: Op, cache: Cache = "cold", names: Sequence[str] = ()) -> Results:
    """The rows in the Op's recording whose code is the Op's code now.

    Raises NotRecordedError unless the recording is of each variant in `names`. A peer that differs only lacks rows.
    """
    saved = load(_existing(op.recording("cold")))
    hashes = op.code_hashes()
    if is_older := not any(row.code_hash for row in saved.rows):
        is_same = saved.op == op.name and saved.source_hash in (_older_hash(op), op.variants_hash(hashes))
        unchanged = {row.variant for row in saved.rows if is_same}
    else:
        unchanged = {row.variant for row in saved.rows if row.code_hash == hashes.get(row.variant)}
        unchanged |= set(op.variants if saved.source_hash == op.variants_hash(hashes) else ())
    if not saved.rows:
        raise NotRecordedError("Nothing is recorded yet.")
    if not unchanged:
        raise NotRecordedError("The recording is of other code, so its times are not shown.")
    if edited := [name for name in names if name in op.variants and name not in unchanged]:
        raise NotRecordedError(
            f"The recording is not of {first_few([repr(name) for name in edited])} as it is now, so no times are shown."
        )

    if (path := op.recording(cache)) and cache != "cold" and path.exists():
        saved, same_code = load(path), saved.source_hash
        is_older = is_older and saved.source_hash == same_code
    rows = [
        row
        for row in saved.rows
        if saved.cache == cache
        and row.variant in hashes
        and (is_older or row.code_hash == hashes[row.variant])
    ]
    update = {
        "op": op.name,
        "rows": rows,
        "cache": cache,
        "stale": False,
        "unfinished": False,
        "command": None,
    }
    update |= {"limits": saved.limits if saved.cache == cache else None, "subject": None}
    return saved.model_copy(update=update | {"notes": [_WEAKER_HASH] if is_older else []})


def require_times(results: Results) -> None:
    """Raise NotRecordedError, with the reason, if no row has a time."""
    if not results.timed:
        raise NotRecordedError(f"There are no times to show. {results.provenance}")


def recording_if_any(path: str | os.PathLike[str]) -> Path:
    """Return `path`, or else a file of its name in the current folder, or else a results file with no rows."""
    for candidate in (Path(path), Path(Path(path).name).absolute()):
        if candidate.exists():
            return candidate
    environment = describe(torch.device("cpu"))
    nothing = Results(
        op=Path(path).stem, baseline="", source_hash="", environment=environment, cache="cold", rows=[]
    )
    return nothing.save(cache_folder() / "nothing-recorded" / Path(path).name)


def _existing(path: Path | None) -> Path:
    if path is None or not path.exists():
        raise NotRecordedError(f"Nothing is recorded yet in {path.name}." if path else "Nothing is recorded.")
    return path


def _older_hash(op: Op) -> str:
    if op.sources:
        return hashlib.sha256(op.source_bytes()).hexdigest()[:16]
    return text_hash(text for fn in op.variants.values() for text in source_texts(fn, set()))
