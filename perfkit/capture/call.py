"""One call of a function, without its data: each argument's name, and each tensor's shape, strides and dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from perfkit.cases import dtype_name, stored
from perfkit.cases.case import free_key
from perfkit.cases.tensors import named_tensors
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class Call:
    values: dict[str, Any]  # in the function's order, with tensors on the meta device
    defaulted: frozenset[str]  # the names of those that have their default
    of_torch: bool  # whether the function is one of torch's, with torch's names for its arguments

    @property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(list(self.values.values()), list(self.values))

    @property
    def dtype(self) -> str | None:
        """That of the first floating tensor. One without dimensions comes last, as in torch's promotion."""
        ranked = sorted(self.tensors.values(), key=lambda x: (not x.is_floating_point(), x.dim() == 0))
        return dtype_name(ranked[0].dtype) if ranked else None

    def plain(self) -> dict[str, Any]:
        """The values as a case holds them, with a shape for each tensor."""

        def plain(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return list(leaf.shape)
            if isinstance(leaf, torch.dtype):
                return dtype_name(leaf)
            return leaf if isinstance(leaf, float) else stored({"value": leaf})["value"]

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): walk(each) for key, each in value.items()}
            return [walk(each) for each in value] if isinstance(value, list | tuple) else plain(value)

        return {name: walk(value) for name, value in self.values.items()}

    def signature(self) -> str:
        """The same for calls that nothing here tells apart."""
        return repr((self.of_torch, self.plain(), [traits_of(x) for x in self.tensors.values()]))

    def without(self, names: frozenset[str]) -> "Call":
        return replace(self, values={name: each for name, each in self.values.items() if name not in names})

    def as_rows(self) -> "Call | None":
        """A call along the last dimension is the same work on a matrix, whose rows are all of the others."""
        name, x = next(iter(self.values.items()), ("", None))
        if not isinstance(x, Tensor) or x.dim() in (0, 2):
            return None
        rows = {name: x.reshape(x.shape[:-1].numel(), x.shape[-1]).detach().requires_grad_(x.requires_grad)}
        if self.plain().get("dim") in (-1, x.dim() - 1):
            return replace(self, values=self.values | rows | {"dim": -1})
        along_last = self.plain().get("normalized_shape") == [x.shape[-1]]
        return replace(self, values=self.values | rows) if along_last else None


def traits_of(x: Tensor) -> dict[str, Any]:
    """The stride of a dimension of size 1 means nothing, so a contiguous tensor has only one set."""
    strides = torch.empty(x.shape, device="meta").stride() if x.is_contiguous() else x.stride()
    return {"strides": list(strides), "dtype": dtype_name(x.dtype), "requires_grad": x.requires_grad}


def call_of(given: Mapping[str, Any], defaults: Mapping[str, Any], of_torch: bool) -> Call:
    def outline(x: Tensor) -> Tensor:
        if x.is_nested or x.layout != torch.strided:
            raise ValueError("capture cannot rebuild a sparse or nested tensor, and the op was given one.")
        wanted = x.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False):
            return torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=wanted
            )

    def is_default(name: str, value: Any) -> bool:
        simple = not any(hasattr(leaf, "shape") for leaf in pytree.tree_leaves(value))
        return name in defaults and simple and value == defaults[name]

    # Where a result goes is no part of a case, and nor is an argument such as F.softmax's _stacklevel.
    kept = {name: each for name, each in given.items() if not (name == "out" and name in defaults)}
    kept = {name: each for name, each in kept.items() if not (name.startswith("_") and name in defaults)}
    names = {name: "input" if name == "self" else free_key(name) for name in kept}
    values = {names[name]: pytree.tree_map_only(Tensor, outline, each) for name, each in kept.items()}
    return Call(values, frozenset(names[name] for name in kept if is_default(name, kept[name])), of_torch)


def after_autocast(call: Call, result: Any) -> Call:
    """A sweep runs without autocast, so its tensors must have the dtype that autocast would have given them."""
    floating = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point()]
    if not floating or floating[0].is_meta or not torch.is_autocast_enabled(floating[0].device.type):
        return call

    def cast(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.dim() == 0:
            return x
        options: dict[str, Any] = {"dtype": floating[0].dtype, "device": "meta"}
        return torch.empty_strided(x.shape, x.stride(), **options, requires_grad=x.requires_grad)

    return replace(call, values=pytree.tree_map_only(Tensor, cast, call.values))


def builtin_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """A built-in function has no signature, so the names are those of the first of its schemas that fits."""
    packet = getattr(function, "overloadpacket", function)
    packet = packet if hasattr(packet, "overloads") else getattr(torch.ops.aten, function.__name__, None)
    named = {"self" if name == "input" else name: each for name, each in kwargs.items() if name != "out"}
    for overload in packet.overloads() if packet is not None else ():
        parameters = torch_internals.arguments(getattr(packet, overload))
        by_name = {"self" if each.name == "input" else each.name: each for each in parameters}
        positional = [name for name, each in by_name.items() if not each.kwarg_only]
        defaults = {name: each.default_value for name, each in by_name.items() if each.has_default_value()}
        given = defaults | dict(zip(positional, args, strict=False)) | named
        if len(args) <= len(positional) and given.keys() == by_name.keys():
            return call_of({name: given[name] for name in by_name}, defaults, of_torch=True)
    numbered = {f"arg{position}" if position else "self": each for position, each in enumerate(args)}
    return call_of(numbered | named, {}, of_torch=True)
