"""Count the memory traffic and the FLOPs that each op of a torch model cannot avoid."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from perfkit.device import Traffic
from perfkit.timing.by_op import tagged_by_op
from perfkit.work import products
from perfkit.work.calls import Call, Part, dense_tensors
from perfkit.work.regions import region_of
from perfkit.work.trace import Watcher


class Work(NamedTuple):
    """Holds the unavoidable work of one op that the model called."""

    op: str
    device: torch.device | None  # None for a view, or a copy between devices
    traffic: Traffic
    dtype: str  # of its products, as `Limits` names it
    is_counted: bool = True  # false if the formula for its FLOPs raised


class _Step(NamedTuple):
    """Holds one dispatcher call. `read` and `written` map a storage's address and an offset to a count of bytes."""

    device: torch.device
    read: dict[tuple[int, int], int]
    written: dict[tuple[int, int], int]
    flops: int | None
    dtype: str


def count_work(fn: Callable[[], object]) -> list[Work]:
    """Run `fn` once, and return the work of each op. Counting is slow, so this run is not one of those timed."""
    recorder = _StepRecorder()

    def watched(tag: Callable[[], None]) -> None:
        recorder.tag = tag
        with recorder:
            fn()

    return [_work(op, [recorder.steps[n] for n in numbers]) for op, numbers in tagged_by_op(watched)]


def _work(op: str, steps: list[_Step]) -> Work:
    """Add up an op's steps. Their intermediate tensors do not count, since a fused kernel would not store them."""
    if not steps:
        return Work(op, None, Traffic(0, 0), "")
    read: dict[tuple[int, int], int] = {}
    produced: set[int] = set()
    for step in steps:
        read |= {place: size for place, size in step.read.items() if place[0] not in produced}
        produced |= {storage for storage, _ in step.written}
    flops = [step.flops or 0 for step in steps]
    traffic = Traffic(sum(read.values()), sum(steps[-1].written.values()), sum(flops))
    dtype = steps[flops.index(max(flops))].dtype
    return Work(op, steps[-1].device, traffic, dtype, all(step.flops is not None for step in steps))


class _StepRecorder(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.tag: Callable[[], None] = lambda: None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run as it does when it is timed, and see the ops that it still calls."""
        return True

    def record(self, call: Call) -> None:
        if step := _step(call):
            self.steps.append(step)
            self.tag()


def _step(call: Call) -> _Step | None:
    # Results after the first are mostly kept for the backward pass, and a limit must not be too high.
    results = call.created if call.name.startswith("_foreach_") else call.created[:1]
    writes = call.overwritten or [Part(x, region_of(x)) for x in results]
    devices = {x.device for x in dense_tensors(call.named) if x.dim()} | {
        part.tensor.device for part in writes
    }
    if "empty" in call.name or not writes or len(devices) > 1:
        return None
    try:
        flops = products.flops_of(call)
    except Exception:  # torch's formulas assert what its kernels do not require, and anyone can register one
        flops = None
    factors = products.factors(call) if flops else []
    rate = products.rate_name(call, factors[0].dtype) if factors else ""
    return _Step(devices.pop(), _bytes(call.reads()), _bytes(writes), flops, rate)


def _bytes(parts: Iterable[Part]) -> dict[tuple[int, int], int]:
    """Count the bytes of `parts`. Views that start at one address count once."""
    found: dict[tuple[int, int], int] = {}
    for x, region, share in parts:
        place = x.untyped_storage().data_ptr(), region.offset
        found[place] = max(found.get(place, 0), round(share * region.nbytes))
    return found
