"""Compute masks and indices for real, beside a run on the meta device, which has no values."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.tensors import memory
from perfkit.plumbing.torch_internals import OpOverload, pytree
from perfkit.work.calls import Call, dense_tensors
from perfkit.work.masks import HIDES

_MOST_BYTES = 2**31  # of one result


class KnownValues:
    """Holds a real twin of each meta storage that depends on no floating-point argument but a mask."""

    def __init__(self, real: Any, meta: Any) -> None:
        self._twins: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._device = next((x.device for x in dense_tensors(real) if x.dim()), torch.device("cpu"))
        for x, stand_in in zip(dense_tensors(real), dense_tensors(meta), strict=False):
            if _may_steer(x):
                self._twins[stand_in.untyped_storage()] = (
                    memory(x).clone() if x.storage_offset() else memory(x)
                )

    def values(self, x: Tensor) -> Tensor | None:
        if not x.is_meta:
            return x
        if (twin := self._twins.get(x.untyped_storage())) is None:
            return None
        view = twin.new_empty(0, dtype=x.dtype)
        return view.set_(twin.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    def follow(self, call: Call) -> None:
        """Repeat a call with real values if all of its arguments have them. Otherwise forget what it wrote."""
        if not isinstance(call.func, OpOverload) or call.func.is_view:
            return
        written = [*call.created, *dense_tensors([call.named.get(name) for name in call.written_names])]
        if not any(x.is_meta for x in written):
            return
        known = all(self.values(x) is not None for x in dense_tensors(call.named))
        if known and all(x.nbytes <= _MOST_BYTES for x in call.created):
            with contextlib.suppress(RuntimeError):  # such as for want of memory
                args, kwargs = pytree.tree_map(self._real, (call.args, call.kwargs))
                results = zip(
                    dense_tensors(call.result), dense_tensors(call.func(*args, **kwargs)), strict=True
                )
                for x, real in results:
                    if x.stride() == real.stride():
                        self._twins.setdefault(x.untyped_storage(), real)
                return
        for x in written:
            self._twins.pop(x.untyped_storage(), None)

    def _real(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "meta":
            return self._device
        return self.values(value) if isinstance(value, Tensor) else value


def _may_steer(x: Tensor) -> bool:
    """Say whether `x` could be an index or a mask: it holds integers, hides scores, or has only zeros and ones."""
    if x.is_meta or x.is_complex() or x.requires_grad or not x.numel():
        return False
    if not x.is_floating_point():
        return True
    if x.itemsize == 1:
        return False
    low, high = x.aminmax()
    return bool(low <= HIDES or (low, high) == (0, 1))
