"""Record the results that the notebooks show where there is no GPU. Needs a GPU.

python -m benchmarks.record lerp expand_as
"""

import importlib
from pathlib import Path

import typer

import perfkit as pk


def record(name: str) -> pk.Results:
    """Every rung on the Op's own cases, and then the further sweeps that its notebook shows."""
    module = importlib.import_module(f"perfkit.ops.{name}")
    results = pk.sweep(module.OP, device="cuda")
    rows = list(results.rows)
    for cases, variants in module.FURTHER:
        rows += pk.sweep(module.OP, cases, variants=variants, device="cuda").rows
    return results.model_copy(update={"rows": rows})


def main(names: list[str], data: Path = Path("data")) -> None:
    for name in names:
        results = record(name)
        print(f"Saved {results.save(data / name / 'results.json')}. All variants right: {results.passed}.")


if __name__ == "__main__":
    typer.run(main)
