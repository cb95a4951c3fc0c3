"""One call of a function, without its data: each argument's name, and each tensor's shape, strides and dtype."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.cases import dtype_name, stored
from perfkit.cases.case import free_key
from perfkit.cases.tensors import named_tensors
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import pytree

ATTENTION = "scaled_dot_product_attention"


@dataclass(frozen=True, eq=False)
class Call:
    values: dict[str, Any]  # in the function's order, with tensors on the meta device
    defaulted: frozenset[str]  # the names of those that have their default
    of_torch: bool  # whether the function is one of torch's, with torch's names for its arguments
    function: Any = None  # the function or the module that was called
    run: Callable[[list[Any]], Any] | None = (
        None  # makes the call again, given other values in the same order
    )
    ids: tuple[int, ...] = ()  # of the real tensors, in the order of `tensors`
    device: torch.device | None = None

    @property
    def name(self) -> str:
        function = getattr(self.function, "overloadpacket", self.function)
        return getattr(function, "__name__", type(function).__name__)

    @property
    def is_product(self) -> bool:
        return self.of_torch and self.name in ("linear", "addmm", "matmul")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(list(self.values.values()), list(self.values))

    @property
    def dtype(self) -> str | None:
        """The first floating tensor's dtype. A tensor with no dimensions comes last, as in type promotion."""
        ranked = sorted(self.tensors.values(), key=lambda x: (not x.is_floating_point(), x.dim() == 0))
        return dtype_name(ranked[0].dtype) if ranked else None

    def plain(self) -> dict[str, Any]:
        """Return the values as a case holds them, with a shape for each tensor."""
        return {name: _plain(value) for name, value in self.values.items()}

    def settings(self) -> dict[str, Any]:
        """Return the plain values that are not tensors."""
        return {name: value for name, value in self.plain().items() if name not in self.tensors}

    def signature(self) -> str:
        """Return a string that is the same for calls with the same values, shapes, strides and dtypes."""
        return repr((self.name, self.of_torch, self.plain(), [traits_of(x) for x in self.tensors.values()]))

    def without(self, names: frozenset[str]) -> "Call":
        return replace(self, values={key: value for key, value in self.values.items() if key not in names})

    def with_tensors(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """Return the values with these in the place of `self.tensors`."""
        remaining = iter(tensors)
        return pytree.tree_map_only(Tensor, lambda _: next(remaining), self.values)


def _plain(value: Any) -> Any:
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor):
        return list(value.shape)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return value if isinstance(value, float) else stored({"value": value})["value"]


def _meta_like(x: Tensor, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device="meta", requires_grad=requires_grad)


def traits_of(x: Tensor) -> dict[str, Any]:
    # The stride of a dimension of size 1 means nothing, so all contiguous tensors of a shape get the same strides.
    strides = torch.empty(x.shape, device="meta").stride() if x.is_contiguous() else x.stride()
    return {"strides": list(strides), "dtype": dtype_name(x.dtype), "requires_grad": x.requires_grad}


def call_of(
    given: Mapping[str, Any], defaults: Mapping[str, Any], of_torch: bool, function: Any, positional: int = 0
) -> Call:
    """Return the call of `function` with these arguments, of which the first `positional` have no keyword."""

    def run(others: list[Any]) -> Any:
        named = list(zip(names, others, strict=True))[positional:]
        keywords = {
            "input" if name == "self" else name: x for name, x in named if names[name] not in defaulted
        }
        return function(*others[:positional], **keywords)

    def without_data(x: Tensor) -> Tensor:
        if x.is_nested or x.layout != torch.strided:
            raise ValueError("capture cannot rebuild a sparse or nested tensor, and the op was given one.")
        requires_grad = x.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False):
            return _meta_like(x, x.dtype, requires_grad)

    def is_default(name: str, value: Any) -> bool:
        simple = not any(hasattr(leaf, "shape") for leaf in pytree.tree_leaves(value))
        return name in defaults and simple and value == defaults[name]

    # Where a result goes is no part of a case, and nor is an argument such as F.softmax's _stacklevel.
    dropped = {name for name in defaults if name == "out" or name.startswith("_")}
    kept = {name: value for name, value in given.items() if name not in dropped}
    names = {name: "input" if name == "self" else free_key(name) for name in kept}
    values = {names[name]: pytree.tree_map_only(Tensor, without_data, kept[name]) for name in kept}
    defaulted = frozenset(names[name] for name in kept if is_default(name, kept[name]))
    real = [x for x in pytree.tree_leaves(kept) if isinstance(x, Tensor)]
    return Call(
        values, defaulted, of_torch, function, run, tuple(map(id, real)), real[0].device if real else None
    )


def module_call(module: nn.Module, forward: Call) -> Call:
    """Return a call of `module.forward`, with the module's weights and settings as further arguments."""

    def run(others: list[Any]) -> Any:
        assert forward.run
        count = len(forward.values)
        with torch_internals.with_state(module, dict(zip(state, others[count:], strict=False))):
            return forward.run(others[:count])

    buffers = {name: x for name, x in module.named_buffers() if x.dim() or x.is_floating_point()}
    state = dict(module.named_parameters()) | buffers
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and isinstance(value, int | float | str | tuple)
    }
    members = {name.replace(".", "_"): value for name, value in (state | settings).items()}
    members = {f"self_{name}" if name in forward.values else name: value for name, value in members.items()}
    own = call_of(members, {"training": False}, False, module)
    values, defaulted = forward.values | own.values, forward.defaulted | own.defaulted
    return Call(values, defaulted, False, module, run, forward.ids + own.ids, forward.device)


def after_autocast(call: Call, result: Any) -> Call:
    """Return `call` with the dtype that autocast gave its tensors, since a sweep runs without autocast."""
    floating = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point()]
    if not floating or floating[0].is_meta or not torch.is_autocast_enabled(floating[0].device.type):
        return call

    def cast(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.dim() == 0:
            return x
        return _meta_like(x, floating[0].dtype, x.requires_grad)

    return replace(call, values=pytree.tree_map_only(Tensor, cast, call.values))


def builtin_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Name the arguments of a built-in function, which has no signature, by its first schema that fits."""
    packet = getattr(function, "overloadpacket", function)
    packet = packet if hasattr(packet, "overloads") else getattr(torch.ops.aten, function.__name__, None)
    named = {"self" if name == "input" else name: value for name, value in kwargs.items() if name != "out"}
    for overload in packet.overloads() if packet is not None else ():
        parameters = torch_internals.arguments(getattr(packet, overload))
        by_name = {"self" if spec.name == "input" else spec.name: spec for spec in parameters}
        positional = [name for name, spec in by_name.items() if not spec.kwarg_only]
        defaults = {name: spec.default_value for name, spec in by_name.items() if spec.has_default_value()}
        given = defaults | dict(zip(positional, args, strict=False)) | named
        if len(args) <= len(positional) and given.keys() == by_name.keys():
            return call_of({name: given[name] for name in by_name}, defaults, True, function, len(args))
    numbered = {f"arg{position}" if position else "self": value for position, value in enumerate(args)}
    return call_of(numbered | named, {}, True, function, len(args))
