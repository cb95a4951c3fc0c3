"""Work out a pass once for each shape, and then repeat only its allocations and launches.

A pass is written against a `Plan`, on meta tensors, which have sizes and strides but no memory. Its views, its
choice of kernels and its packing of structs therefore cost nothing in later calls.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.kernel import Kernel, Target, bind, target

MAX_PLANS = 1024  # each takes some kilobytes, and holds no tensor
Tensors = Sequence[Tensor | None]
Writer = Callable[..., Tensors]  # takes a Plan, its inputs and any settings, and returns the results


def run_planned(write: Writer, tensors: Sequence[Any], *settings: Hashable) -> list[Any]:
    """Run the pass that `write` plans. All that it depends on must be in the tensors' layouts or in `settings`."""
    layouts = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.is_neg()) for x in tensors
    ]
    device = tensors[0].device
    steps, blanks, results = _planned(write, device, target(device), settings, *layouts)
    slots: list[Any] = [*tensors, *blanks]
    for allocations, act, operands, finished in steps:
        for slot, allocate in allocations:
            slots[slot] = allocate()
        act(*[view(slots[slot]) if view else slots[slot] for slot, view in operands])
        for slot in finished:
            slots[slot] = None
    return [None if slot is None else slots[slot] for slot in results]


class _Step(NamedTuple):
    allocations: list[tuple[int, Callable[[], Tensor]]]  # of the buffers that it is the first to use
    act: Callable[..., object]
    operands: list[tuple[int, Callable[[Tensor], Tensor] | None]]  # each is a slot, or a view of one
    finished: list[int]  # the slots that it is the last to use


class Plan:
    """The steps of one pass. Each buffer lives only from its first use to its last, which keeps the peak down."""

    def __init__(self, device: torch.device, gpu: Target) -> None:
        self.device, self.gpu = device, gpu
        self._steps: list[_Step] = []
        self._buffers: list[Any] = []  # a meta tensor for each slot
        self._slots: dict[torch.UntypedStorage, int] = {}
        self._unallocated: dict[int, Callable[[], Tensor]] = {}

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
        self._unallocated[self._add(buffer)] = functools.partial(
            torch.empty_strided, buffer.shape, buffer.stride(), dtype=dtype, device=self.device
        )
        return buffer

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.call(Tensor.zero_, buffer := self.empty(shape, dtype))
        return buffer

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy, which torch makes."""
        self.call(Tensor.copy_, buffer := self.empty(tensor.shape, tensor.dtype), tensor)
        return buffer

    def call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Add a step that calls `function`, which must write its result into one of the tensors."""
        self._add_step(function, tensors, shapes_matter=True)

    def launch(self, kernel: Kernel, *args: Any, **options: Any) -> None:
        """Add a step that calls `kernel`."""
        examples = [
            torch.empty(0, dtype=arg.dtype, device=self.device) if isinstance(arg, Tensor) else arg
            for arg in args
        ]
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        self._add_step(bind(kernel, *examples, **options), tensors, shapes_matter=False)

    def _add(self, buffer: Tensor | None) -> int:
        if buffer is not None:
            self._slots[buffer.untyped_storage()] = len(self._buffers)
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _add_step(self, act: Callable[..., object], tensors: Sequence[Tensor], shapes_matter: bool) -> None:
        step = _Step([], act, [], [])
        for tensor in tensors:
            slot = self._slots[tensor.untyped_storage()]
            if slot in self._unallocated:
                step.allocations.append((slot, self._unallocated.pop(slot)))
            whole = self._buffers[slot]
            shift = tensor.storage_offset() - whole.storage_offset()
            reshaped = shapes_matter and (tensor.shape, tensor.stride()) != (whole.shape, whole.stride())
            view = functools.partial(_view, tensor.shape, tensor.stride(), shift)
            step.operands.append((slot, view if shift or reshaped else None))
        self._steps.append(step)

    def _finish(self, results: Tensors) -> tuple[list[_Step], list[None], list[int | None]]:
        slots = [None if result is None else self._slots[result.untyped_storage()] for result in results]
        if unused := [self._buffers[slot] for slot in self._unallocated if slot in slots]:
            self.call(lambda *tensors: None, *unused)
        last_uses = {slot: step for step in self._steps for slot, _ in step.operands}
        for slot, step in last_uses.items():
            if slot not in slots:
                step.finished.append(slot)
        return self._steps, [None] * len(self._buffers), slots


@functools.lru_cache(maxsize=MAX_PLANS)
def _planned(
    write: Writer, device: torch.device, gpu: Target, settings: tuple[Hashable, ...], *layouts: Any
) -> tuple[list[_Step], list[None], list[int | None]]:
    plan = Plan(device, gpu)
    inputs = [layout and _stand_in(*layout[:4]) for layout in layouts]
    for tensor in inputs:
        plan._add(tensor)
    # The memory of a lazily negated tensor does not hold its values.
    inputs = [plan.copy(x) if layout and layout[4] else x for x, layout in zip(inputs, layouts, strict=True)]
    return plan._finish(write(plan, inputs, *settings))


def misalignment(tensor: Tensor) -> int:
    """Return how many bytes past a multiple of 16 the real tensor will start, given a Plan's meta tensor."""
    return int(tensor.storage_offset()) * tensor.itemsize % 16


def _stand_in(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, misaligned_by: int) -> Tensor:
    start = misaligned_by // dtype.itemsize
    span = start + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=dtype, device="meta").as_strided(shape, strides, start)


def _view(shape: Sequence[int], strides: Sequence[int], shift: int, whole: Tensor) -> Tensor:
    return whole.as_strided(shape, strides, whole.storage_offset() + shift)
