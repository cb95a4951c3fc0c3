"""Record the results that the notebooks show where there is no GPU. Needs a GPU.

python -m benchmarks.record lerp expand_as
"""

from pathlib import Path

import typer

import perfkit as pk
from perfkit.ops import expand_as, lerp

_EAGER, _COMPILED = "torch eager", "torch.compile"


def record(op: pk.Op) -> pk.Results:
    """Every rung on the Op's own cases, and on the notebook's further cases what it shows of them."""
    first, *_, last = op.variants
    further = {
        "lerp": [(lerp.PATTERNS, [first, last, _EAGER, _COMPILED])],
        "expand_as": [
            (expand_as.PATTERNS, [last, _EAGER, _COMPILED]),
            (expand_as.GRID, [first, last, _EAGER]),
        ],
    }
    results = pk.sweep(op, device="cuda")
    rows = list(results.rows)
    for cases, variants in further[op.name]:
        rows += pk.sweep(op, cases, variants=variants, device="cuda").rows
    return results.model_copy(update={"rows": rows})


def main(names: list[str], data: Path = Path("data")) -> None:
    ops = {op.name: op for op in (lerp.OP, expand_as.OP)}
    for op in [ops[name] for name in names]:
        results = record(op)
        print(f"Saved {results.save(data / op.name / 'results.json')}. All variants right: {results.passed}.")


if __name__ == "__main__":
    typer.run(main)
