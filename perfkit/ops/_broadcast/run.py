"""Evaluate a formula over tensors: allocate its outputs, and launch once for each pattern of sums.

Choosing the launches takes far longer than making them, so it is done once for each layout of the inputs.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perfkit.kernel import Kernel, Target, Varying, bind, target
from perfkit.ops._broadcast.dims import dense_strides, summed_axes
from perfkit.ops._broadcast.odd_rows import plan_odd_rows
from perfkit.ops._broadcast.plan import Input, Launch, plan_launch
from perfkit.ops._broadcast.rule import Rule, choose
from perfkit.plumbing.torch_internals import is_dispatch_mode_active

Tensors = Sequence[torch.Tensor | None]


@dataclass(frozen=True, eq=False)
class Formula:
    """A kernel built on broadcast.cuh."""

    kernel: Kernel
    reads: tuple[tuple[int, ...], ...]  # for each output, the inputs that it depends on
    # Takes the inputs, the outputs, any scalars and the Layout, and returns them in the kernel's order.
    arrange: Callable[..., tuple[Any, ...]] = lambda *args: args
    only_copies: bool = False  # whether it is out = in, for which odd_rows.cu has kernels of its own


class Output(NamedTuple):
    """A result to compute. One that is smaller than the loop's shape is summed over the dimensions that it lacks."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Task(NamedTuple):
    """A loop over `shape` that computes the `outputs` that are not None, each laid out in `order`."""

    formula: Formula
    shape: tuple[int, ...]
    order: tuple[int, ...]
    outputs: tuple[Output | None, ...]
    rule: Rule = choose


_ADD_PARTS = Formula(Kernel(Path(__file__).with_name("add_parts.cu"), "add_parts"), ((0,),), only_copies=True)


def compute(
    task_for: Callable[[Any, Any], Task], inputs: Tensors, detail: Hashable, scalars: Sequence[float] = ()
) -> list[torch.Tensor | None]:
    """Return the outputs of `task_for(inputs, detail)`. The first input sets dtype and device.

    `task_for` is called only for a new `detail` or a new layout of the inputs, so it may depend on nothing else.
    """
    key: list[Hashable] = []
    tensors: list[Any] = []
    for x in inputs:
        if x is None:
            key.append(None)
        else:
            if x.is_neg():
                x = x.resolve_neg()
            key += (type(x), x.device, x.dtype, x.shape, x.stride(), x.data_ptr() % 16)
        tensors.append(x)
    first = tensors[0]
    emulated = None if first.is_cuda else target(first.device)
    # A dispatch mode may allocate fake tensors, which only planning would refuse.
    cached = [] if is_dispatch_mode_active() else _cached_plan(task_for, detail, emulated, *key)
    if not cached:
        task = task_for(tensors, detail)
        if 0 in task.shape:
            return [
                allocate(first, output, task.order).zero_() if output else None for output in task.outputs
            ]
        cached.append(_Plan(task, tensors, len(scalars)))

    plan = cached[0]
    for buffer in plan.buffers:
        if buffer is None:
            tensors.append(None)
        elif buffer.dtype is None:  # torch is slow to parse a keyword
            tensors.append(first.new_empty_strided(buffer.shape, buffer.strides))
        else:
            tensors.append(first.new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype))
    for launch, pick, takes_scalars in plan.launches:
        launch(*pick(tensors), numbers=scalars if takes_scalars else ())
    return tensors[plan.outputs]


def allocate(like: torch.Tensor, output: Output, order: tuple[int, ...]) -> torch.Tensor:
    """Return an empty output, laid out as `compute` does it. torch.compile needs this without a launch."""
    if order == tuple(range(len(order))):
        return like.new_empty(output.shape, dtype=output.dtype)
    return like.new_empty_strided(output.shape, dense_strides(output.shape, order), dtype=output.dtype)


@functools.lru_cache(maxsize=4096)
def _cached_plan(*key: Hashable) -> list["_Plan"]:
    """Return a list that the first caller puts the plan in. Planning needs tensors, which a key must not keep alive."""
    return []


@dataclass(frozen=True, slots=True)
class _Buffer:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype | None  # None for that of the first input


class _Plan:
    """What a task allocates and launches. A slot is an index into its inputs followed by its buffers."""

    def __init__(self, task: Task, inputs: Sequence[Any], scalars: int) -> None:
        # The outputs, and then any partial sums.
        self.buffers: list[_Buffer | None] = []
        # Each launch, a function that picks its tensors from all slots, and whether it takes the scalars.
        self.launches: list[tuple[Callable[..., None], Callable[[Tensors], Tensors], bool]] = []
        self.outputs = slice(len(inputs), len(inputs) + len(task.outputs))

        examples = list(inputs)
        described = [
            None if x is None else Input(x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in inputs
        ]
        read = [None if x is None else slot for slot, x in enumerate(inputs)]
        written = [self._add_buffer(examples, output, task.order) for output in task.outputs]
        self._add_launches(examples, task, described, read, written, scalars)

    def _add_buffer(self, examples: list[Any], output: Output | None, order: tuple[int, ...]) -> int | None:
        """Return the new buffer's slot, and add an empty tensor of its dtype to `examples`."""
        if output is None:
            self.buffers.append(None)
            examples.append(None)
            return None
        dtype = None if output.dtype == examples[0].dtype else output.dtype
        self.buffers.append(_Buffer(tuple(output.shape), dense_strides(output.shape, order), dtype))
        examples.append(examples[0].new_empty(0, dtype=output.dtype))
        return len(examples) - 1

    def _add_launches(
        self,
        examples: list[Any],
        task: Task,
        inputs: Sequence[Input | None],
        read: Sequence[int | None],
        written: Sequence[int | None],
        scalars: int,
    ) -> None:
        arrange = task.formula.arrange
        for launch, sums in _launches(task, inputs, target(examples[0].device)):
            # A sum that is split leaves its parts in a buffer, and a further launch adds those.
            splits, slots, further = launch.grid[1], list(written), []
            for position in sums:
                if splits > 1 and (total := task.outputs[position]):
                    count = math.prod(total.shape)
                    parts = Output((splits, count), launch.defines["ACC"])
                    slots[position] = self._add_buffer(examples, parts, (0, 1))
                    adding = Task(_ADD_PARTS, parts.shape, (0, 1), (Output((count,), total.dtype),))
                    further.append((adding, Input(parts.shape, (count, 1), parts.dtype, 0), position))

            tensors = [None if slot is None else examples[slot] for slot in (*read, *slots)]
            args = arrange(*tensors, *[Varying()] * scalars, launch.layout)
            kernel = launch.kernel or task.formula.kernel
            bound = bind(kernel, *args, grid=launch.grid, block=launch.block, defines=launch.defines)
            passed = [slot for slot in arrange(*read, *slots, *[None] * scalars, None) if slot is not None]
            self.launches.append((bound, operator.itemgetter(*passed), scalars > 0))
            for adding, source, position in further:
                self._add_launches(examples, adding, [source], [slots[position]], [written[position]], 0)


def _launches(task: Task, inputs: Sequence[Input | None], gpu: Target) -> list[tuple[Launch, list[int]]]:
    """Return the launches, each with the outputs that it sums. The first also writes the full-size outputs."""
    formula, shape, order, outputs, rule = task
    groups: dict[tuple[int, ...], list[int]] = {}
    for position, output in enumerate(outputs):
        if output:
            groups.setdefault(summed_axes(shape, output.shape), []).append(position)
    stores = groups.pop((), [])

    shortest_first = sorted(groups.items(), key=lambda group: math.prod(shape[axis] for axis in group[0]))

    launches = []
    for summed, sums in shortest_first or [((), [])]:
        roles = [
            "SUM" if position in sums else "STORE" if position in stores else "UNUSED"
            for position in range(len(outputs))
        ]
        read = {index for position in sums + stores for index in formula.reads[position]}
        used = [x if index in read else None for index, x in enumerate(inputs)]
        copied = used[0] if formula.only_copies and rule is choose else None
        odd = plan_odd_rows(shape, order, copied, summed, gpu) if copied else None
        launches.append((odd or plan_launch(shape, order, used, roles, summed, gpu, rule), sums))
        stores = []
    return launches
