"""Score pk.compare's regression check across processes: its false alarms, and its misses of 10% slowdowns.

python -m benchmarks.gate measure data    on a GPU, in about a minute; writes data/gate.json and scores it
python -m benchmarks.gate score data      scores that file again, with no GPU
"""

import itertools
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import typer
from pydantic import TypeAdapter
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import perfkit as pk
from corpus.known_length import spin
from perfkit.cases import Case, arguments, describe
from perfkit.device import default_device
from perfkit.op import Function
from perfkit.ops import expand_as, lerp
from perfkit.plumbing.files import write_atomically

AS_IS, SLOWED = "as is", "slowed"
_FILE = TypeAdapter(list[list[pk.Results]])  # for each process, a sweep of each workload
_LAUNCH_US = 0.85  # what the timer adds to a spin
_LAUNCH_MIB = 1.7  # a streaming kernel's fixed cost, as the data that takes as long

app = typer.Typer(add_completion=False)
_shared: dict[str, Any] = {}


def _workload(
    name: str, inputs: Function, reference: Function, cases: Sequence[Case], *functions: Function
) -> pk.Op:
    """Return an Op with `functions` as peers, which skips the check of calling conventions and most of its time."""
    peers = dict(zip((AS_IS, SLOWED), functions, strict=False))
    return pk.Op(name, inputs, reference, {"reference": reference}, cases, peers=peers)


def _spinning(factor: float) -> Function:
    def run(x: Tensor, us: float) -> Tensor:
        spin(factor * us - _LAUNCH_US)
        return x.view_as(x)

    return run


def _streaming(name: str, fn: Function, operands: int, sizes_mib: Sequence[float]) -> pk.Op:
    """Return a workload for an element-wise kernel, whose slowed version runs over 10% more elements."""

    def inputs(mib: float, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
        wanted, padded = (1024 * round(256 * size) for size in (mib, mib + 0.1 * (mib + _LAUNCH_MIB)))
        return wanted, *(torch.randn(padded, dtype=dtype, device=device) for _ in range(operands))

    def as_is(wanted: int, *tensors: Tensor) -> Any:
        return fn(*(tensor[:wanted] for tensor in tensors))

    def slowed(wanted: int, *tensors: Tensor) -> Any:
        return fn(*tensors)[:wanted]

    return _workload(name, inputs, as_is, [{"mib": mib} for mib in sizes_mib], as_is, slowed)


def workloads(on_gpu: bool) -> list[pk.Op]:
    """Return the workloads. On a CPU each has only its smallest case, and there is no spin kernel."""
    model = {"x": [16, 1, 1, 1], "y": [16, 3, 224, 224], "weight": 0.5}
    lerps = [model, model | {"dtype": "float16"}]
    expansions = expand_as.OP.cases[:3]
    few: Callable[[Any], Any] = (lambda cases: cases) if on_gpu else (lambda cases: cases[:1])
    spins = _workload(
        "spin",
        lambda us, dtype, device: (torch.ones(4, dtype=dtype, device=device), us),
        lambda x, us: x.view_as(x),
        [{"us": us} for us in (2.0, 5.2, 20.0, 300.0)],
        _spinning(1.0),
        _spinning(1.1),
    )
    ops = [
        _streaming("torch.neg", torch.neg, 1, few((7.5, 40, 160))),
        _streaming("flat lerp", lambda x, y: lerp.lerp(x, y, 0.3), 2, few((6, 48))),
        _workload("lerp", lerp.OP.inputs, lerp.OP.reference, few(lerps), lerp.lerp),
        _workload("torch.lerp", lerp.OP.inputs, lerp.OP.reference, lerps[:1], lerp.OP.reference),
        _workload(
            "expand_as", expand_as.OP.inputs, expand_as.OP.reference, few(expansions), expand_as.expand_as
        ),
    ]
    return [spins, *ops] if on_gpu else ops


def _warm_up(ops: Sequence[pk.Op], device: torch.device) -> None:
    """Compile every kernel, and start the profiler and the checker. Nothing here is kept, so the GPU is shared."""
    x = torch.randn(64, device=device, requires_grad=True)
    pk.check(torch.sin, torch.sin, (x,))
    with warnings.catch_warnings(action="ignore", category=pk.TimingWarning):
        pk.measure(x.sin, budget_s=0.01)
    with FlopCounterMode(display=False):  # its first use imports much of torch
        x.sin().sum().backward()
    for op in ops:
        for (case, dtype), fn in itertools.product(op.points(op.cases), (op.peers or {}).values()):
            output = fn(*op.inputs(**arguments(case), dtype=getattr(torch, dtype), device=device))
            if output.requires_grad:
                output.backward(torch.ones_like(output))
    if device.type == "cuda":
        torch.cuda.synchronize()


def _one_process(deadline: float) -> list[pk.Results]:
    """Warm up beside the others, measure alone, and stay until all have, since an exit disturbs the GPU too."""
    try:
        torch.set_num_threads(1)
        device = default_device()
        ops = workloads(device.type == "cuda")
        _warm_up(ops, device)
        _shared["together"].wait()
        with _shared["turn"]:
            ops = ops if time.time() < deadline else []
            found = [pk.sweep(op, variants=list(op.peers or ()), device=device, progress=False) for op in ops]
            torch.cuda.empty_cache()
        _shared["together"].wait()
    except BaseException:
        _shared["together"].abort()
        raise
    return [results.model_copy(update={"limits": None}) for results in found]


def _share(shared: dict[str, Any]) -> None:
    _shared.update(shared)


@app.command()
def measure(folder: Path, processes: int = 11, seconds: float = 60) -> None:
    """11 processes give 110 ordered pairs. One whose turn comes after SECONDS measures nothing."""
    start = time.time()
    os.environ["TQDM_DISABLE"] = "1"
    context = multiprocessing.get_context("spawn")
    shared = {"together": context.Barrier(processes), "turn": context.Lock()}
    with ProcessPoolExecutor(processes, context, _share, (shared,)) as pool:
        futures = [pool.submit(_one_process, start + seconds) for _ in range(processes)]
    # The one that failed first, and not those that it stopped.
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    runs = [run for future in futures if (run := future.result())]
    write_atomically(folder / "gate.json", _FILE.dump_json(runs))
    print(f"{len(runs)} of {processes} processes measured, in {time.time() - start:.0f} s.")
    score(folder)
    raise typer.Exit(any(row.status != "ok" for run in runs for results in run for row in results.rows))


def outcomes(runs: Sequence[Sequence[pk.Results]]) -> pd.DataFrame:
    """Return a line for each case, ordered pair of processes, and variant that is compared with the unchanged one."""
    lines = [
        {
            "workload": f"{after.op} {describe(pair.row.case)} {pair.row.dtype}",
            "planted": name == SLOWED,
            "us": pair.changes["total"].before_us,
            "change": 1 / pair.changes["total"].speedup - 1,
            "largest_move": max(abs(1 / change.speedup - 1) for change in pair.changes.values()),
            "verdict": pair.verdict,
            "fails": pair.fails,
        }
        for first, second in itertools.permutations(runs, 2)
        for before, after in zip(first, second, strict=True)
        for name in dict.fromkeys(row.variant for row in after.rows)
        for pair in pk.compare(before, after, variants=(AS_IS, name)).pairs
    ]
    return pd.DataFrame(lines)


def scores(runs: Sequence[Sequence[pk.Results]]) -> str:
    """Return Markdown tables of the false alarms and of the misses, each with its totals."""
    found = outcomes(runs).assign(
        inconclusive=lambda table: table.verdict == "inconclusive",
        missed=lambda table: table.verdict != "slower",
        called_faster=lambda table: table.verdict == "faster",
    )
    unchanged, planted = (
        found[found.planted == side].groupby("workload", sort=False) for side in (False, True)
    )
    shared = {"µs": ("us", "median"), "comparisons": ("us", "size"), "inconclusive": ("inconclusive", "sum")}
    alarms = unchanged.agg(
        **shared,
        **{"false alarms": ("fails", "sum"), "false gains": ("called_faster", "sum")},
        **{"largest move, %": ("largest_move", lambda moves: 100 * moves.max())},
    )
    misses = planted.agg(
        **shared,
        **{"missed": ("missed", "sum"), "real slowdown, %": ("change", lambda moves: 100 * moves.median())},
    )
    large = misses[misses["µs"] >= 5]
    return "\n\n".join(
        [
            f"Unchanged: {alarms['false alarms'].sum():,} false alarms and {alarms.inconclusive.sum():,} "
            f"inconclusive in {alarms.comparisons.sum():,} comparisons among {len(runs)} processes.",
            alarms.round(1).to_markdown(),
            f"Slowed, at 5 µs or more: {large.missed.sum():,} missed in {large.comparisons.sum():,} comparisons.",
            misses.round(1).to_markdown(),
        ]
    )


def read(folder: Path) -> list[list[pk.Results]]:
    return _FILE.validate_json((folder / "gate.json").read_bytes())


@app.command()
def score(folder: Path) -> None:
    runs = read(folder)
    if len(runs) < 2:
        raise typer.BadParameter(f"{folder / 'gate.json'} has fewer than two processes to compare.")
    sweeps = [results for run in runs for results in run]
    remarks = {results.provenance for results in sweeps} | {
        f"{results.op}, {row.variant}: {row.status}. {row.message}"
        for results in sweeps
        for row in results.rows
        if row.status != "ok"
    }
    print(*sorted(remarks), "", scores(runs), sep="\n")


if __name__ == "__main__":
    app()
