"""Evaluate a formula over tensors: allocate its outputs, and launch once for each pattern of sums."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perfkit.kernel import Kernel, Target, target
from perfkit.ops._broadcast.dims import dense_strides, summed_axes
from perfkit.ops._broadcast.odd_rows import plan_odd_rows
from perfkit.ops._broadcast.plan import Input, Launch, plan_launch
from perfkit.ops._broadcast.rule import Rule, choose


@dataclass(frozen=True, eq=False)
class Formula:
    """A kernel built on broadcast.cuh."""

    kernel: Kernel
    reads: tuple[tuple[int, ...], ...]  # for each output, the inputs that it depends on
    # Takes the inputs, the outputs, any scalars and the Layout, and returns them in the kernel's order.
    arrange: Callable[..., tuple[Any, ...]] = lambda *args: args


class Output(NamedTuple):
    """A result to compute. One that is smaller than the loop's shape is summed over the dimensions that it lacks."""

    shape: tuple[int, ...]
    dtype: torch.dtype


COPY = Formula(Kernel(Path(__file__).with_name("copy.cu"), "expand_or_sum"), reads=((0,),))


def evaluate(
    formula: Formula,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: Sequence[torch.Tensor | None],
    outputs: tuple[Output | None, ...],
    scalars: Sequence[float] = (),
    rule: Rule = choose,
) -> list[torch.Tensor | None]:
    """Compute the `outputs` that are not None, each laid out in `order`. The first input sets dtype and device."""
    first = inputs[0]
    assert first is not None
    results = [allocate(first, output, order) if output else None for output in outputs]
    if 0 in shape:
        return [None if result is None else result.zero_() for result in results]
    inputs = [None if x is None else x.resolve_neg() for x in inputs]
    _fill(formula, shape, order, inputs, outputs, results, scalars, rule)
    return results


def allocate(like: torch.Tensor, output: Output, order: tuple[int, ...]) -> torch.Tensor:
    """Return an empty output, laid out as `evaluate` does it. torch.compile needs this without a launch."""
    if order == tuple(range(len(order))):
        return like.new_empty(output.shape, dtype=output.dtype)
    return like.new_empty_strided(output.shape, dense_strides(output.shape, order), dtype=output.dtype)


def _fill(
    formula: Formula,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: Sequence[torch.Tensor | None],
    outputs: tuple[Output | None, ...],
    results: Sequence[torch.Tensor | None],
    scalars: Sequence[float],
    rule: Rule,
) -> None:
    first = inputs[0]
    assert first is not None
    described = tuple(
        None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in inputs
    )
    for launch, sums in _plan(formula, shape, order, described, outputs, target(first.device), rule):
        splits, written = launch.grid[1], list(results)
        split_sums = [(slot, total) for slot in sums if splits > 1 and (total := results[slot]) is not None]
        for slot, total in split_sums:
            written[slot] = first.new_empty((splits, total.numel()), dtype=launch.defines["ACC"])
        args = formula.arrange(*inputs, *written, *scalars, launch.layout)
        kernel = launch.kernel or formula.kernel
        kernel(*args, grid=launch.grid, block=launch.block, defines=launch.defines)
        for slot, total in split_sums:
            flat = Output((total.numel(),), total.dtype)
            _fill(COPY, (splits, *flat.shape), (0, 1), [written[slot]], (flat,), [total], (), choose)


@functools.lru_cache(maxsize=4096)
def _plan(
    formula: Formula,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    inputs: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int] | None, ...],
    outputs: tuple[Output | None, ...],
    gpu: Target,
    rule: Rule,
) -> list[tuple[Launch, list[int]]]:
    """Return the launches, each with the outputs that it sums. The first also writes the full-size outputs."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for slot, output in enumerate(outputs):
        if output:
            groups.setdefault(summed_axes(shape, output.shape), []).append(slot)
    stores = groups.pop((), [])

    shortest_first = sorted(groups.items(), key=lambda group: math.prod(shape[axis] for axis in group[0]))

    launches = []
    for summed, sums in shortest_first or [((), [])]:
        roles = [
            "SUM" if slot in sums else "STORE" if slot in stores else "UNUSED" for slot in range(len(outputs))
        ]
        read = {index for slot in sums + stores for index in formula.reads[slot]}
        used = [Input(*x) if x and index in read else None for index, x in enumerate(inputs)]
        copied = used[0] if formula is COPY and rule is choose else None
        odd = plan_odd_rows(shape, order, copied, summed, gpu) if copied else None
        launches.append((odd or plan_launch(shape, order, used, roles, summed, gpu, rule), sums))
        stores = []
    return launches
