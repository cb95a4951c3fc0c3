"""torch's own implementations, as peers."""

import types
from typing import Any

import torch

from perfkit.op import Function


def torch_peers(fn: Function) -> dict[str, Function]:
    """Return two peers from `fn`, a function of torch ops: itself, and it compiled for each exact shape."""
    compiled: dict[tuple[Any, ...], Function] = {}

    def run_compiled(*args: Any) -> Any:
        key = tuple(
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in args
        )
        if key not in compiled:
            # Each shape gets a copy of the code, since torch.compile runs a function eagerly after eight compilations.
            copy = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
            compiled[key] = torch.compile(copy, dynamic=False, fullgraph=True)
        return compiled[key](*args)

    return {"torch eager": fn, "torch.compile": run_compiled}
