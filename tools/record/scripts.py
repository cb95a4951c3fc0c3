"""The recordings that no notebook makes. Each is a module in benchmarks/ that writes NAME.json."""

import subprocess
import sys
from pathlib import Path

import torch

from tools.notebooks import environment
from tools.record.sweeps import UNFINISHED

# The arguments of each, and those that make it small enough for a CPU. None if it cannot run on one.
SCRIPTS = {
    "timers": (["--out", "timers.json"], None),
    "gate": (["measure", ".", "--seconds", "inf"], ["--processes", "2"]),
    "planted_faults": (["planted_faults.json"], ["--faults", "1"]),
}


def record_script(name: str, data: Path) -> bool:
    """Whether all went well, in a fresh process. Only then does its file replace the one in `data`."""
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
