"""What perfkit needs of torch's private API. tests/test_torch_internals.py shows when torch changes any of it."""

import inspect
import types
from collections.abc import Collection
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS


def compiled_parts(obj: Any) -> tuple[Any, Any, bool, bool | None] | None:
    """For a result of `torch.compile`: what was compiled, the backend, `fullgraph` and `dynamic`."""
    if type(obj) is types.FunctionType and obj.__code__.co_name == "compile_wrapper":
        original, context = (
            vars(obj)["_torchdynamo_orig_callable"],
            inspect.getclosurevars(obj).nonlocals["self"],
        )
    elif type(obj).__name__ == "OptimizedModule":
        original, context = obj._orig_mod, obj.dynamo_ctx
    else:
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return original, backend, context.fullgraph, context._dynamic


def operator_name(obj: Any) -> str | None:
    """Such as "aten.add", if `obj` is from `torch.ops`."""
    return str(obj) if isinstance(obj, torch._ops.OpOverloadPacket | torch._ops.OpOverload) else None


def custom_ops_among(words: Collection[str]) -> list[tuple[str, Any]]:
    """The ops made by `torch.library.custom_op` whose namespace and name are both in `words`."""
    return [
        (name, OPDEFS[name]) for name in sorted(OPDEFS) if all(part in words for part in name.split("::"))
    ]


def module_members(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """A module's own attributes, weights, children and forward hooks, without torch's bookkeeping."""
    bookkeeping = vars(torch.nn.Identity()).keys() - {"training"}
    is_torchs = type(module).__module__.startswith("torch.")
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in bookkeeping and not (is_torchs and name.startswith("_"))
    }
    members = attributes | module._parameters | module._buffers | module._modules
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [*members.items(), *(("hook", hook) for hook in hooks)]
