"""Give a module the dtype and the device of a case, and leave the user's own module as it is."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from perfkit.cases import FLOAT_DTYPES
from perfkit.checking.modules import module_of
from perfkit.checking.primitives import is_float8
from perfkit.fingerprint import reachable
from perfkit.plumbing import torch_internals

# Unlike `to`, these leave a complex buffer complex.
_CASTS = dict(zip(FLOAT_DTYPES, ("float", "half", "bfloat16", "double"), strict=True))
_COPIED = (dict, list, tuple, set, functools.partial, nn.Module)


def placed(obj: Any, dtype: str, device: torch.device) -> Any:
    """Return `obj`, or a moved copy if it is a module, or a method of one, that is not in `dtype` on `device`.

    A module that has some parameters in `dtype` or in float8 mixes dtypes by design, so it is not cast.
    """
    if (module := module_of(obj)) is None:
        return obj
    weights = [*module.parameters(), *module.buffers()]
    floats = {x.dtype for x in module.parameters() if x.is_floating_point()}
    floats = floats or {x.dtype for x in weights if x.is_floating_point()}
    is_mixed = any(is_float8(x.dtype) for x in weights) or getattr(torch, dtype) in floats
    cast = _CASTS.get(dtype) if floats and not is_mixed else None
    if not cast and all(x.device == device for x in weights):
        return obj
    copied = _copy(obj, module)
    originals = {id(member) for member in module.modules()}
    if (own := module_of(copied)) is None or any(id(found) in originals for found in reachable(own, copied)):
        raise ValueError(
            f"{type(module).__name__} is not in {dtype} on {device}, and a copy of it would still call the "
            "original through a closure. Move it there yourself, or make it in `inputs`."
        )
    (getattr(own, cast)() if cast else own).to(device)
    return copied


def _copy(obj: Any, module: nn.Module) -> Any:
    """Copy the modules and their weights. What else they hold, such as an extension, may not allow a copy."""
    attributes = [(member, *item) for member in module.modules() for item in vars(member).items()]
    memo = {
        id(value): value
        for _, _, value in attributes
        if not (isinstance(value, _COPIED) or inspect.ismethod(value))
    }
    copied = copy.deepcopy(obj, memo)
    for member, name, value in attributes:
        # A copy forgets `module.compile()`, and would be timed in eager mode.
        if (
            (parts := torch_internals.compiled_parts(value))
            and inspect.ismethod(parts[0])
            and id(member) in memo
        ):
            vars(memo[id(member)])[name] = torch_internals.compile_again(
                copy.deepcopy(parts[0], memo), *parts[1:]
            )
    return copied
