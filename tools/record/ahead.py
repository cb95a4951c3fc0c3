"""Check every row of perfkit's own versions that a recording will hold, in several processes at once.

    python -m tools.record.ahead NAME ... [--processes N] [--rehearse]

That compiles their kernels into the cache on disk, which the recorder would do one at a time. It also shows a wrong
row before any time is spent on recording. Nothing is timed or saved. Peers are left out, since torch.compile would
tune its kernels on a busy GPU, and keep that choice.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import typer

from perfkit import shipped
from perfkit.cases import Case
from perfkit.plumbing.files import shipped_folder
from perfkit.sweep import plan
from tools.record.listener import Listener
from tools.record.sweeps import describe_failure

_Task = tuple[str, Case, list[str]]  # an op's name, one case with its dtype, and versions


def tasks(name: str) -> list[_Task]:
    own = shipped.load(name).variants
    return [
        (name, case, versions)
        for cases, names in Listener(name, str(shipped_folder("data")), []).missing(name)
        if (versions := [version for version in names or own if version in own])
        for case in cases
    ]


def failures(task: _Task) -> list[str]:
    name, case, versions = task
    torch.set_num_threads(1)
    rows = plan(shipped.load(name), [case], variants=versions, timed=False).steps()
    return [f"{name}: {describe_failure(row)}" for row in rows if row.status != "ok"]


def main(
    names: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(shipped.NAMES)}.")],
    processes: Annotated[int, typer.Option(min=1)] = 8,
    rehearse: Annotated[
        bool, typer.Option(help="Run with no GPU: one row of each op, in the emulator.")
    ] = False,
) -> None:
    if unknown := set(names) - set(shipped.NAMES):
        raise typer.BadParameter(f"There is no op {min(unknown)!r}. There are: {', '.join(shipped.NAMES)}.")
    if not (rehearse or torch.cuda.is_available()):
        raise typer.BadParameter(
            "This needs a CUDA GPU, and torch sees none. To try it without one: --rehearse."
        )
    start, work = time.monotonic(), []
    for name in names:
        found = tasks(name)
        print(f"{name} has {sum(len(versions) for *_, versions in found)} rows to check.", flush=True)
        work += [(name, found[0][1], found[0][2][-1:])] if rehearse else found
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for lines in pool.map(failures, work):
            for line in lines:
                print(f"{line:.240}", flush=True)
    print(f"Done in {time.monotonic() - start:.0f} s. Any row that is not named above is right.")


if __name__ == "__main__":
    typer.run(main)
