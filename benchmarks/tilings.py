"""Compare the broadcast kernels' tiling heuristic with a search over tilings. Needs a GPU.

    python -m benchmarks.tilings --out tilings.csv

Run it after a change to the kernels, or on a new GPU, to see where rule.py leaves time on the table.
"""

import functools
import itertools
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import typer

from perfkit.cases import Case, arguments, describe
from perfkit.ops import expand_as, lerp
from perfkit.ops._broadcast import Formula, Output, Task, compute
from perfkit.ops._broadcast.rule import Problem, Rule, Tiling, choose
from perfkit.ops.expand_as.dropin import COPY
from perfkit.ops.expand_as.investigation import grid_cases, random_cases
from perfkit.ops.lerp import fused
from perfkit.timing import clocks
from perfkit.timing.bench import Bench
from perfkit.timing.records import busy_us

Pass = Callable[[Rule], list[torch.Tensor | None]]
REPEATS = 7


def candidates(problem: Problem, most: int) -> list[Tiling]:
    """Return the heuristic's choice, and a seeded sample of the other tilings that stand a chance."""
    sms, widths = problem.target.multiprocessors, problem.widths()
    if problem.kept * problem.terms > 2**21:
        widths = list({widths[0], next(width for width in widths if problem.row % width == 0)})
    if problem.terms == 1:
        found = [Tiling(*sizes) for sizes in itertools.product(widths, (1, 2), (128, 256, 512))]
    else:
        found = []
        for width, unroll, threads, lanes_log, (cluster, waves) in itertools.product(
            widths,
            (1, 2, 4, 8),
            (128, 256, 512, 1024),
            range(11),
            ((1, 0), (2, 0), (4, 0), (8, 0), (1, 1), (1, 3)),
        ):
            if threads >> lanes_log:
                tiling = Tiling(width, unroll, threads >> lanes_log, 2**lanes_log, cluster)
                tiling = tiling._replace(splits=max(1, waves * sms // tiling.blocks(problem)))
                if tiling not in found and tiling.fits(problem) and plausible(tiling, problem):
                    found.append(tiling)
    return list(dict.fromkeys([choose(problem), *random.Random(0).sample(found, min(most, len(found)))]))


def plausible(tiling: Tiling, problem: Problem) -> bool:
    """Say whether a tiling of sums neither starves the GPU, nor idles its threads, nor scatters its loads."""
    kept, terms = problem.vectors(tiling.width)
    blocks_per_sum = tiling.cluster * tiling.splits
    rounds = terms / (tiling.lanes * blocks_per_sum * tiling.unroll)
    threads = tiling.blocks(problem) * tiling.outputs_per_block * tiling.lanes
    outputs = tiling.outputs_per_block
    coalesced, available = (outputs, kept) if problem.columns else (tiling.lanes, terms / 8)
    return (
        outputs < 2 * kept
        and (rounds > 0.5 or tiling.lanes * blocks_per_sum == 1)
        and (rounds <= 2 or (threads >= 30_000 and tiling.unroll > 1))
        and (threads <= 140_000 or (blocks_per_sum == 1 and tiling.unroll > 1))
        and coalesced >= min(4, available)
        and (problem.columns or outputs == 1 or (blocks_per_sum == 1 and outputs * tiling.lanes <= 256))
        and (tiling.splits == 1 or (tiling.splits > 16 and problem.kept * problem.terms > 2**17))
        and (tiling.cluster == 1 or (problem.target.arch >= 90 and terms > 256))
    )


def evaluate(
    formula: Formula,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: list[Any],
    outputs: tuple[Output | None, ...],
    scalars: tuple[float, ...],
    rule: Rule,
) -> list[torch.Tensor | None]:
    """Run one pass with the tilings that `rule` chooses."""
    return compute(_given, inputs, Task(formula, shape, order, outputs, rule), scalars)


def _given(inputs: list[Any], task: Task) -> Task:
    return task


def passes(name: str, case: Case, dtype: str) -> Iterator[tuple[str, Pass]]:
    op = lerp.OP if name == "lerp" else expand_as.OP
    args = op.inputs(**arguments(case), dtype=getattr(torch, dtype), device="cuda")
    grad = torch.randn_like(op.reference(*args))
    loop = (grad.shape, tuple(range(grad.dim())))
    full = (Output(grad.shape, grad.dtype),)
    tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
    wanted = tuple(None if x is None else Output(x.shape, x.dtype) for x in tensors)
    if name == "lerp":
        weights, saved = (0.3, 0.7), [grad, *tensors]
        yield "forward", functools.partial(evaluate, fused.FORWARD, *loop, tensors, full, weights)
        yield "backward", functools.partial(evaluate, fused.BACKWARD, *loop, saved, wanted, weights)
    else:
        yield "forward", functools.partial(evaluate, COPY, *loop, tensors[:1], full, ())
        yield "backward", functools.partial(evaluate, COPY, *loop, [grad], wanted[:1], ())


def prepare(run: Pass, most: int) -> Iterator[tuple[Problem, Tiling, Callable[[], object]]]:
    """Compile each candidate for each launch of a pass, and check it against the rule's result."""
    problems: list[Problem] = []

    def note(problem: Problem) -> Tiling:
        problems.append(problem)
        return choose(problem)

    def only(tiling: Tiling, chosen: Problem, problem: Problem) -> Tiling:
        return tiling if problem == chosen else choose(problem)

    expected = run(note)
    for problem in problems:
        for tiling in candidates(problem, most):
            call = functools.partial(run, functools.partial(only, tiling, problem))
            for got, want in zip(call(), expected, strict=True):
                if got is None or want is None:
                    continue
                if not (got - want).abs().max() <= want.abs().max() / 50:
                    raise AssertionError(f"{tiling} gives another result for {problem}")
            yield problem, tiling, call


def search(share: list[tuple[str, Case, str]], most: int, compiled: Any, turn: Any) -> list[dict[str, Any]]:
    """Time one process's share of the cases. All processes compile at once, and then they take turns on the GPU."""
    bench = Bench(torch.device("cuda", 0), "cold", None)
    rows, calls = [], []
    try:
        for name, case, dtype in share:
            for phase, run in passes(name, case, dtype):
                for problem, tiling, call in prepare(run, most):
                    identity = {"op": name, "case": describe(case), "dtype": dtype, "phase": phase}
                    rows.append(
                        identity | problem._asdict() | tiling._asdict() | {"rule": tiling == choose(problem)}
                    )
                    calls.append(call)
        clocks.require_cupti(bench.device)
    finally:
        compiled.wait()
    with turn:
        queue = (call for call in calls for _ in range(REPEATS))
        samples = clocks.cupti(lambda: next(queue)(), bench, REPEATS * len(calls), spares=256)
    for index, row in enumerate(rows):
        row["device_us"] = statistics.median(map(busy_us, samples[index * REPEATS : (index + 1) * REPEATS]))
    return rows


def main(out: Path | None = None, most: int = 100, processes: int = 8, seed: int = 1) -> None:
    # Another seed than that of the recorded random cases, so that those stay unseen by whoever tunes the rule.
    expansions = [
        *expand_as.OP.cases,
        *random_cases(40, seed),
        *grid_cases([1, 8, 64, 1024], [2**10, 2**14, 2**20]),
    ]
    points = [("lerp", *point) for point in lerp.OP.points([*lerp.OP.cases, *lerp.PATTERNS])]
    points += [("expand_as", *point) for point in expand_as.OP.points(expansions)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        work = functools.partial(search, most=most, compiled=manager.Barrier(processes), turn=manager.Lock())
        shares = pool.map(work, [points[first::processes] for first in range(processes)])
        table = pd.DataFrame(itertools.chain.from_iterable(shares))
    if out:
        table.to_csv(out, index=False)

    keys = ["op", "case", "dtype", "phase"]
    best = table.loc[table.groupby(keys).device_us.idxmin()].set_index(keys)
    best["rule_us"] = table[table.rule].groupby(keys).device_us.min()
    best["loss"] = best.rule_us / best.device_us
    print(best.nlargest(15, "loss")[[*Tiling._fields, "device_us", "rule_us", "loss"]].to_string())
    print(
        f"The rule takes {statistics.geometric_mean(best.loss):.3f} times the best tiling's time (geometric mean)."
    )


if __name__ == "__main__":
    typer.run(main)
