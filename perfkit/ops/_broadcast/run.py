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
    # From the inputs, the outputs, any scalars and the Layout, to the order of the kernel's parameters.
    arrange: Callable[..., tuple[Any, ...]] = lambda *args: args


class Output(NamedTuple):
    """One that is smaller than the loop's shape is summed over the difference."""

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
    """The `outputs` that are not None, each laid out in `order`. The first input sets dtype and device."""
    lead = inputs[0]
    assert lead is not None
    results = [allocate(lead, output, order) if output else None for output in outputs]
    if 0 in shape:
        return [None if result is None else result.zero_() for result in results]
    inputs = [None if x is None else x.resolve_neg() for x in inputs]
    _fill(formula, shape, order, inputs, outputs, results, scalars, rule)
    return results


def allocate(like: torch.Tensor, output: Output, order: tuple[int, ...]) -> torch.Tensor:
    """An output as `evaluate` lays it out. torch.compile asks for this without running anything."""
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
    lead = inputs[0]
    assert lead is not None
    described = tuple(
        None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in inputs
    )
    for launch, sums in _plan(formula, shape, order, described, outputs, target(lead.device), rule):
        splits, written = launch.grid[1], list(results)
        split_sums = [
            (place, total) for place in sums if splits > 1 and (total := results[place]) is not None
        ]
        for place, total in split_sums:
            written[place] = lead.new_empty((splits, total.numel()), dtype=launch.defines["ACC"])
        args = formula.arrange(*inputs, *written, *scalars, launch.layout)
        kernel = launch.kernel or formula.kernel
        kernel(*args, grid=launch.grid, block=launch.block, defines=launch.defines)
        for place, total in split_sums:
            flat = Output((total.numel(),), total.dtype)
            _fill(COPY, (splits, *flat.shape), (0, 1), [written[place]], (flat,), [total], (), choose)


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
    """The launches, each with the outputs that it sums. Full-size outputs ride along with the first."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, output in enumerate(outputs):
        if output:
            groups.setdefault(summed_axes(shape, output.shape), []).append(place)
    stores = groups.pop((), [])

    shortest_first = sorted(groups.items(), key=lambda group: math.prod(shape[axis] for axis in group[0]))

    launches = []
    for summed, sums in shortest_first or [((), [])]:
        roles = [
            "SUM" if place in sums else "STORE" if place in stores else "UNUSED"
            for place in range(len(outputs))
        ]
        read = {position for place in sums + stores for position in formula.reads[place]}
        used = [Input(*each) if each and position in read else None for position, each in enumerate(inputs)]
        copied = used[0] if formula is COPY and rule is choose else None
        odd = plan_odd_rows(shape, order, copied, summed, gpu) if copied else None
        launches.append((odd or plan_launch(shape, order, used, roles, summed, gpu, rule), sums))
        stores = []
    return launches
