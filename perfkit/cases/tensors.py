"""Keys such as `x.strides`, `x.dtype` and `x.requires_grad`, which alter a tensor after `inputs` has made it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.cases.case import Case, dtype_name
from perfkit.plumbing.torch_internals import pytree


def traits(case: Case) -> dict[str, dict[str, Any]]:
    """Check the dotted keys of `case`, and return them grouped by the name of their tensor."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in case.items():
        name, _, trait = key.rpartition(".")
        if not name:
            continue
        if trait == "dtype":
            value = getattr(torch, dtype_name(value))
        elif trait == "strides":
            if not isinstance(value, list | tuple) or not all(type(n) is int and n >= 0 for n in value):
                raise ValueError(f"{key} must be a list of whole numbers, from 0 up, and not {value!r:.80}")
        elif trait != "requires_grad":
            raise ValueError(f"{key} must end in .strides, .dtype or .requires_grad")
        elif value not in (True, False):
            raise ValueError(f"{key} must be true or false, and not {value!r:.80}")
        found.setdefault(name, {})[trait] = value
    return found


def named_tensors(args: Sequence[Any], names: Sequence[str]) -> dict[str, Tensor]:
    """Return the tensors among `args`, by name. Those in a list called `x` are `x.0`, `x.1` and so on."""
    found: dict[str, Tensor] = {}
    for name, arg in zip(names, args, strict=False):
        leaves = [leaf for leaf in pytree.tree_leaves(arg) if isinstance(leaf, Tensor)]
        found |= {name if leaf is arg else f"{name}.{number}": leaf for number, leaf in enumerate(leaves)}
    return found


def altered(args: Sequence[Any], names: Sequence[str], case: Case) -> tuple[Any, ...]:
    """Return `args`, which are called `names`, altered as the dotted keys of `case` ask."""
    tensors, new = named_tensors(args, names), {}
    for name, wanted in traits(case).items():
        # The case's own name for a tensor may not be the reference's. Its shape then tells which is meant.
        # It is `W` where `inputs` has a width of that name and the reference a weight `w`.
        if known := [key for key in (name, name.lower(), name.upper()) if key in tensors]:
            matches = [tensors[known[0]]]
        else:
            matches = [x for x in tensors.values() if list(x.shape) == case.get(name)]
        if len(matches) != 1:
            raise ValueError(f"{name}.{min(wanted)} names no tensor. They are: {', '.join(tensors)}.")
        new[id(matches[0])] = _remade(name, matches[0], wanted)
    return tuple(pytree.tree_map_only(Tensor, lambda x: new.get(id(x), x), args) if new else args)


def _remade(name: str, tensor: Tensor, wanted: Mapping[str, Any]) -> Tensor:
    result = tensor.detach().to(wanted.get("dtype", tensor.dtype))
    if (strides := wanted.get("strides")) is not None:
        if len(strides) != tensor.dim():
            raise ValueError(
                f"{name}.strides is {strides}, which does not fit the shape {list(tensor.shape)}."
            )
        extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
        laid_out = result.new_zeros(extent).as_strided(tensor.shape, strides)
        # A dimension of stride 0 has one element in memory, and torch refuses to write to it twice.
        distinct = tuple(slice(None) if step else slice(1) for step in strides)
        laid_out[distinct] = result[distinct]
        result = laid_out.detach()
    differentiable = result.is_floating_point() or result.is_complex()
    return result.requires_grad_(bool(wanted.get("requires_grad", tensor.requires_grad and differentiable)))
