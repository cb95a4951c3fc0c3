"""The recordings that no notebook makes. Each is a module in benchmarks/ that writes NAME.json."""

import subprocess
import sys
from pathlib import Path

import torch

from tools.notebooks import environment
from tools.record.sweeps import UNFINISHED

# Each script's arguments, and further ones that make it small enough for a CPU, or None if it needs a GPU.
SCRIPTS = {
    "timers": (["--out", "timers.json"], None),
    "gate": (["measure", ".", "--seconds", "inf"], ["--processes", "2"]),
    "planted_faults": (["planted_faults.json"], ["--faults", "1"]),
}


def record_script(name: str, data: Path) -> bool:
    """Run the script in a fresh process, and return whether it succeeded. Only then is its file in `data` replaced."""
    arguments, smaller = SCRIPTS[name]
    if not torch.cuda.is_available():
        if smaller is None:
            print(f"{name} cannot be rehearsed without a GPU, and is left out.", flush=True)
            return True
        arguments = arguments + smaller
    draft = data / UNFINISHED / f"{name}.json"
    draft.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    if subprocess.run(command, cwd=draft.parent, env=environment()).returncode:
        return False
    draft.replace(data / draft.name)
    return True
