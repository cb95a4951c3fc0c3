"""Find, copy and replace the tensors in what a model is given and what it returns."""

import contextlib
import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from perfkit.checking.primitives import flatten
from perfkit.models.divergence.rounding import is_plain
from perfkit.plumbing.torch_internals import pytree

_DEPTH = 3  # of objects within objects: an encoder-decoder cache holds caches, which hold layers


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested tuples, lists, dicts and dataclasses, by their paths."""
    tensors = {}
    for leaf_path, leaf in flatten(value, path).items():
        if is_plain(leaf):
            tensors[leaf_path] = leaf
        elif _is_dataclass(leaf):
            tensors |= tensors_in(_fields(leaf), leaf_path)
    return tensors


def is_object(value: Any) -> bool:
    """Return whether `value` may keep tensors in its attributes, as a key-value cache does."""
    special = callable(value) or isinstance(value, Tensor | types.ModuleType | enum.Enum)
    return hasattr(value, "__dict__") and not special


def state_in(value: Any) -> dict[str, Tensor]:
    """Return the tensors that objects in `value` keep, by paths such as `DynamicCache.layers[0].keys`."""

    def kept(owner: Any, path: str, depth: int) -> dict[str, Tensor]:
        tensors = {}
        for name, member in vars(owner).items():
            for leaf_path, leaf in flatten(member, f"{path}.{name}").items():
                if is_plain(leaf):
                    tensors[leaf_path] = leaf
                elif depth > 1 and is_object(leaf):
                    tensors |= kept(leaf, leaf_path, depth - 1)
        return tensors

    owners = [leaf for leaf in flatten(value).values() if is_object(leaf) and not _is_dataclass(leaf)]
    return {path: x for owner in owners for path, x in kept(owner, type(owner).__name__, _DEPTH).items()}


def copied(value: Any, convert: Callable[[Tensor], Tensor] = lambda x: x, depth: int = _DEPTH) -> Any:
    """Copy the containers and objects in `value`, so that a call may add to them, and convert each tensor."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if depth and is_object(leaf):
            with contextlib.suppress(TypeError):  # an open file, say, which is then shared
                if (duplicate := copy.copy(leaf)) is not leaf:
                    vars(duplicate).update(copied(dict(vars(leaf)), convert, depth - 1))
                return duplicate
        return leaf

    return pytree.tree_map(copy_leaf, value)


def with_tensors(value: Any, new: Mapping[str, Tensor], path: str = "") -> Any:
    """Put `new` at the paths that `tensors_in` gave. A mutable container stays the same object."""
    if path in new or not any(other.startswith(path) for other in new):
        return new.get(path, value)
    if isinstance(value, tuple):
        items = [with_tensors(item, new, f"{path}[{i}]") for i, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping | list):
        for key, item in list(enumerate(value) if isinstance(value, list) else value.items()):
            value[key] = with_tensors(item, new, f"{path}[{key!r}]")
    elif _is_dataclass(value):
        for name, item in with_tensors(_fields(value), new, path).items():
            object.__setattr__(value, name, item)
    return value


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
