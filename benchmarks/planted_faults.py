"""Does pk.diverge name a planted fault exactly, and blame nothing in a run with no fault?

    python -m benchmarks.planted_faults FILE.json [--faults 20] [--seed 0]

The file is written again after each run. The status is 1 if any verdict is wrong.
"""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import typer

from corpus.planted_faults import Transformer, trials
from perfkit.device import default_device, describe
from perfkit.learn.stories.backends import images, resnet50
from perfkit.plumbing.files import write_atomically


def main(file: Path, faults: int = 20, seed: int = 0) -> None:
    device = default_device()
    torch.manual_seed(seed)
    subjects = {
        "transformer": (Transformer().eval().to(device), torch.randint(1000, (2, 64), device=device)),
        "ResNet-50": (resnet50(device), images(2 if device.type == "cuda" else 1, device)),
    }
    rows: list[dict[str, Any]] = []
    saved = {"environment": describe(device).model_dump(mode="json"), "seed": seed, "rows": rows}
    for name, (model, x) in subjects.items():
        for row in trials(model, x, faults, seed):
            rows.append({"model": name, **row})
            write_atomically(file, json.dumps(saved, indent=1) + "\n")
            if not row["right"]:
                print("MISSED", rows[-1], flush=True)

    table = pd.DataFrame(rows).assign(runs=lambda t: t.planted.isna().map({True: "honest", False: "planted"}))
    summary = table.groupby(["model", "runs"]).agg(
        right=("right", "sum"),
        of=("right", "size"),
        least_over_budget=("over_budget", "min"),
        most_over_budget=("over_budget", "max"),
        seconds_each=("seconds", "median"),
    )
    print(describe(device), summary.reset_index().to_markdown(index=False, floatfmt=".3g"), sep="\n")
    raise typer.Exit(not table.right.all())


if __name__ == "__main__":
    typer.run(main)
