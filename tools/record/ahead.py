"""Compile the kernels of a recording in several processes at once. The recorder would compile them one by one.

    python -m tools.record.ahead NAME ... [--processes N]

Each variant and peer runs once on each case, untimed. That fills perfkit's and torch.compile's caches on disk.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated
from unittest import mock

import torch
import typer

from perfkit import shipped
from perfkit.cases import Case
from perfkit.device import default_device
from perfkit.plumbing.files import shipped_folder
from tools.record.listener import Listener

_Task = tuple[str, Case, list[str]]  # an op's name, one case with its dtype, and variants


def tasks(name: str) -> list[_Task]:
    sweeps = Listener(name, str(shipped_folder("data")), []).missing(name)
    return [(name, case, list(variants or ())) for cases, variants in sweeps for case in cases]


def run_once(task: _Task) -> None:
    name, case, variants = task
    op = shipped.load(name)
    args = op.make(case, case["dtype"], default_device())
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    # torch.compile must not keep the configuration that it finds fastest here, where the GPU is busy.
    with mock.patch("torch._inductor.runtime.autotune_cache.AutotuneCache.save"):
        for variant in variants:
            out = op.functions[variant](*args)
            torch.autograd.grad(out, leaves, torch.ones_like(out))
    torch.cuda.empty_cache()


def main(
    names: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(shipped.NAMES)}.")],
    processes: Annotated[int, typer.Option(min=1)] = 12,
) -> None:
    if unknown := set(names) - set(shipped.NAMES):
        raise typer.BadParameter(f"There is no op {min(unknown)!r}. There are: {', '.join(shipped.NAMES)}.")
    if not torch.cuda.is_available():
        raise typer.BadParameter("This needs a CUDA GPU, and torch sees none.")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    start, work = time.monotonic(), [task for name in names for task in tasks(name)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for task, done in [(task, pool.submit(run_once, task)) for task in work]:
            if error := done.exception():
                print(f"{task} failed: {error!r:.240}", flush=True)
    print(f"Ran {len(work)} cases in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    typer.run(main)
