"""The ways to read one call in an Op's terms: with leading dimensions folded, or with its tensors rearranged."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from perfkit.capture.call import ATTENTION, Call

_ACTIVATIONS = {"gelu", "silu", "relu", "relu6", "leaky_relu", "elu", "mish", "softplus", "hardswish"}
_MAX_ORDERS = 120
_Swap = tuple[int, int] | None


@dataclass(frozen=True)
class Form:
    call: Call
    sources: dict[str, Tensor]  # its tensors before any dimensions were folded, by the model's names
    again: Callable[[list[Tensor]], Any] | None = None  # runs the model's function on tensors of this form
    swaps: tuple[_Swap, ...] = ()

    def keeps_strides(self) -> bool:
        try:
            for source, x in zip(self.sources.values(), self.call.tensors.values(), strict=True):
                source.view(x.shape)
        except RuntimeError:
            return False
        return True


def numbered(tensors: Sequence[Tensor]) -> Call:
    """Return a call of no function, which holds only these tensors."""
    return Call({f"tensor {place + 1}": x for place, x in enumerate(tensors)}, frozenset(), of_torch=False)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """Return `x` with its leading dimensions folded into one, or with more of size 1, so that it has this rank."""
    shape = (1,) * (rank - x.dim()) + tuple(x.shape)
    cut = len(shape) - rank + 1
    with torch.inference_mode(False):
        return x.reshape(math.prod(shape[:cut]), *shape[cut:]).detach().requires_grad_(x.requires_grad)


def folded(call: Call, rank: int) -> Call | None:
    """Return the same work as a call on tensors of this rank, if the function treats leading dimensions alike."""
    tensors, values = list(call.tensors.values()), call.plain()
    if not tensors or not rank or (x := tensors[0]).dim() in (0, rank):
        return None
    along_last = values.get("dim") in (-1, x.dim() - 1)
    by_matrix = call.of_torch and call.name in ("linear", "matmul") and tensors[1].dim() <= 2
    if rank >= 2 and (by_matrix or values.get("normalized_shape") == [x.shape[-1]]):
        return replace(call, values=call.with_tensors([_with_rank(x, rank), *tensors[1:]]))
    kept = 1 if along_last else 2 if call.name == ATTENTION else 0 if _is_elementwise(call) else rank
    cut = max(x.dim() - rank + 1, 0)
    alike = [y.dim() == x.dim() and y.shape[:cut] == x.shape[:cut] for y in tensors]
    if kept >= rank or any(not same and y.dim() >= rank for y, same in zip(tensors, alike, strict=True)):
        return None
    tensors = [_with_rank(y, rank) if same else y for y, same in zip(tensors, alike, strict=True)]
    return replace(call, values=call.with_tensors(tensors) | ({"dim": -1} if along_last else {}))


def _is_elementwise(call: Call) -> bool:
    op = getattr(getattr(torch.ops.aten, call.name, None), "default", None) if call.of_torch else None
    return op is not None and (call.name in _ACTIVATIONS or torch.Tag.pointwise in op.tags)


def arrangements(call: Call, ranks: Sequence[int]) -> Iterator[Form]:
    """Yield the call's tensors in each order and layout that can be folded to these ranks."""
    tensors = list(call.tensors.values())
    for dims in (None, (0, 1), (1, 2)):
        for order in itertools.islice(itertools.permutations(range(len(tensors))), _MAX_ORDERS):
            # A weight matrix may be stored transposed, and attention's heads may come after its positions.
            able = [
                tensors[i].dim() == 4 if dims == (1, 2) else tensors[i].dim() == 2 and i != order[0]
                for i in order
            ]
            if (not dims or any(able)) and (
                form := _arranged(call, order, [dims if on else None for on in able], ranks)
            ):
                yield form


def _arranged(call: Call, order: Sequence[int], swaps: Sequence[_Swap], ranks: Sequence[int]) -> Form | None:
    def again(made: list[Tensor]) -> Any:
        assert call.run
        restored = [
            _swapped(x.reshape(y.shape), dims) for x, y, dims in zip(made, sources, swaps, strict=True)
        ]
        result = call.run(list(call.with_tensors([restored[order.index(i)] for i in sorted(order)]).values()))
        return _swapped(result, swaps[0]) if isinstance(result, Tensor) else result

    names = [list(call.tensors)[i] for i in order]
    tensors = sources = [_swapped(call.tensors[name], dims) for name, dims in zip(names, swaps, strict=True)]
    pairs = list(zip(sources, [*ranks, *(x.dim() for x in sources[len(ranks) :])], strict=False))
    # Only activations fold, which are the first tensor and any others of its rank.
    if all(x.dim() == rank or (rank and x.dim() == sources[0].dim() >= min(2, rank)) for x, rank in pairs):
        tensors = [x if x.dim() == rank else _with_rank(x, rank) for x, rank in pairs]
    elif list(order) != sorted(order):  # the model's own order is kept, to say how it differs
        return None
    return Form(numbered(tensors), dict(zip(names, sources, strict=True)), again, tuple(swaps))


def _swapped(x: Tensor, dims: _Swap) -> Tensor:
    with torch.inference_mode(x.is_inference()):
        return x.transpose(*dims).detach().requires_grad_(x.requires_grad) if dims else x
