"""Record the results that the notebooks and the explorer show where there is no GPU. Needs a GPU.

python -m benchmarks.record lerp expand_as deform_conv
"""

import importlib
from collections.abc import Sequence
from pathlib import Path

import typer

import perfkit as pk
from perfkit.cases import Case
from perfkit.sweep import plan
from perfkit.sweep.engine import Known
from perfkit.timing.result import Cache

Sweeps = Sequence[tuple[Sequence[Case], Sequence[str] | None]]


def record(op: pk.Op, sweeps: Sweeps, cache: Cache, device: str = "cuda") -> pk.Results:
    """The rows of all of `sweeps`, which are pairs of cases and variants. A row that two share is there once."""
    known: Known = {}
    runs = [
        plan(op, cases, variants=names, cache=cache, device=device, known=known) for cases, names in sweeps
    ]
    rows: Known = {}
    for run in runs:
        for row in run.steps():
            rows.setdefault((op.identity(row.case), row.dtype, row.variant, cache), row)
    return runs[0].results().model_copy(update={"rows": list(rows.values())})


def main(names: list[str], data: Path = Path("data")) -> None:
    """Every rung on each Op's own cases, then its investigation's FURTHER sweeps, and any WARM ones."""
    for name in names:
        module = importlib.import_module(f"perfkit.ops.{name}.investigation")
        op = module.OP
        wanted: dict[Cache, Sweeps] = {"cold": [(op.cases, None), *module.FURTHER]}
        wanted |= {"warm": module.WARM} if hasattr(module, "WARM") else {}
        for cache, sweeps in wanted.items():
            results = record(op, sweeps, cache)
            path = results.save(data / name / op.recording(cache).name)
            print(
                f"Saved {len(results.rows)} rows in {path}. All variants right: {results.passed}.", flush=True
            )
        if hasattr(module, "record_more"):
            module.record_more(data / name)


if __name__ == "__main__":
    typer.run(main)
