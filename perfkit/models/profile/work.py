"""Count the memory traffic and the FLOPs that each op of a torch model cannot avoid."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from perfkit.checking.primitives import is_dense
from perfkit.checking.tensors import dtype_name
from perfkit.device import Traffic
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import TorchDispatchMode, pytree
from perfkit.timing.by_op import tagged_by_op

_MOVE_NOTHING = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "resize_", "set_")
_IGNORE_FIRST = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_")
_READ_IN_PART = ("embedding", "index", "index_select", "gather", "take")


class Work(NamedTuple):
    """Holds the unavoidable work of one op that the model called."""

    op: str
    device: torch.device | None  # None for a view, or a copy between devices
    traffic: Traffic
    dtype: str  # of its products, as `Limits` names it


class _Step(NamedTuple):
    """Holds one dispatcher call. `read` and `written` map a storage's address and an offset to a count of bytes."""

    device: torch.device
    read: dict[tuple[int, int], int]
    written: dict[tuple[int, int], int]
    flops: int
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
    traffic = Traffic(sum(read.values()), sum(steps[-1].written.values()), sum(step.flops for step in steps))
    return Work(op, steps[-1].device, traffic, max(steps, key=lambda step: step.flops).dtype)


class _StepRecorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.tag: Callable[[], None] = lambda: None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch_internals.OpOverload):  # torch.cond, flex_attention and their like
            return func(*args, **kwargs)
        if func.overloadpacket not in flop_registry and torch.is_inference_mode_enabled():
            with self:  # in inference mode, `linear` arrives whole, and only `addmm` has a formula
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if step := _step(func, args, kwargs, result):
            self.steps.append(step)
            self.tag()
        return result


def _step(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> _Step | None:
    name = func.overloadpacket.__name__
    # Results after the first are mostly kept for the backward pass, and a limit must not be too high.
    inputs, outputs = _tensors((args, {**kwargs, "out": None})), _tensors(result)[:1]
    devices = {x.device for x in inputs if x.dim()} | {x.device for x in outputs}
    if func.is_view or name.startswith(_MOVE_NOTHING) or not outputs or len(devices) > 1:
        return None
    flops = 0
    if not any(getattr(x, "is_nested", False) for x in args):
        flops = _flops(func, args, kwargs, result)
    dtype = dtype_name((inputs or outputs)[0].dtype)
    backends: Any = torch.backends
    if dtype == "float32" and "conv" in name and backends.cudnn.conv.fp32_precision == "tf32":
        dtype = "tf32"
    read, written = _bytes(inputs[name.startswith(_IGNORE_FIRST) :]), _bytes(outputs)
    if name in _READ_IN_PART:
        read = {place: min(size, sum(written.values())) for place, size in read.items()}
    return _Step(outputs[0].device, read, written, flops, dtype)


def _flops(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Count FLOPs by torch's formulas, except for attention, where they miss kernels and ignore a causal mask."""
    match func.overloadpacket.__name__:
        case name if name.startswith("_scaled_dot_product") and "backward" not in name:
            named = {
                arg.name: value for arg, value in zip(torch_internals.arguments(func), args, strict=False)
            }
            q, k, v = args[:3]
            pairs = math.prod(q.shape[:-1]) * k.shape[-2]
            if (named | kwargs).get("is_causal"):
                pairs = pairs * min(q.shape[-2], k.shape[-2]) // (2 * k.shape[-2])
            return int(2 * pairs * (q.shape[-1] + v.shape[-1]))
        case "_native_multi_head_attention" | "_transformer_encoder_layer_fwd":
            x, weights = args[0], [arg for arg in _tensors(args[:17]) if arg.dim() == 2]
            weights = weights[: 2 if "native" in func.__name__ else 4]  # a mask may follow them
            return int(2 * x[..., 0].numel() * sum(map(torch.numel, weights)) + 4 * x.numel() * x.shape[-2])
    formula = flop_registry.get(func.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if type(x) in (Tensor, torch.nn.Parameter) and is_dense(x)]


def _bytes(tensors: Sequence[Tensor]) -> dict[tuple[int, int], int]:
    """Count the bytes of `tensors`. A broadcast dimension counts once, and so do views that start at one address."""
    found: dict[tuple[int, int], int] = {}
    for x in tensors:
        place = x.untyped_storage().data_ptr(), int(x.storage_offset())
        count = math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        found[place] = max(found.get(place, 0), count * x.element_size())
    return found
