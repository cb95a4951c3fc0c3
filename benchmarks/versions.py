"""Record BERT's attention layer under two installs of torch, on this machine's CPU.

    python -m benchmarks.versions BEFORE_PYTHON AFTER_PYTHON [--out FOLDER] [--rounds N]

Each Python needs perfkit's dependencies. The two take turns on one thread, so that whatever else the machine is doing
falls on both, and shows as noise. Then save the notebook: `python -m tools.notebooks --only upgrade`.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import typer

import perfkit as pk
from perfkit.learn.stories import upgrade as upgrade_story

SIDES = ("before", "after")


def serve(folder: str) -> None:
    """Run in each install. Time one round for each line of input, and then answer with a line."""
    torch.set_num_threads(1)
    runs = upgrade_story.across_versions()
    print("ready", flush=True)
    for _ in sys.stdin:
        pk.snapshot(runs, budget_s=0.08).save(folder, add=True)
        print("done", flush=True)


def main(before: Path, after: Path, out: Path = upgrade_story.DATA / "versions", rounds: int = 25) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(_start(python, Path(scratch, side)))
            for python, side in zip((before, after), SIDES, strict=True)
        ]
        for worker in workers:
            _wait(worker)
        for turn in range(rounds):
            for worker in workers[:: -1 if turn % 2 else 1]:  # neither always goes first
                print(file=worker.stdin, flush=True)
                _wait(worker)
        for side in SIDES:
            pk.Snapshot.load(Path(scratch, side)).save(out / side)
    print(pk.Snapshot.load(out / "before").compare(pk.Snapshot.load(out / "after")))


def _start(python: Path, folder: Path) -> subprocess.Popen[str]:
    command = [str(python.absolute()), "-c", f"from benchmarks.versions import serve; serve({str(folder)!r})"]
    root = Path(__file__).parents[1]
    return subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _wait(worker: subprocess.Popen[str]) -> None:
    if not (worker.stdout and worker.stdout.readline()):
        raise SystemExit("One of the two installs stopped, with the error above. Nothing was saved.")


if __name__ == "__main__":
    typer.run(main)
