"""Copy a call's arguments, with a name for every tensor in them and in the module that is called."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.checking.modules import Slots, bind, module_of, slots_of
from perfkit.checking.primitives import is_dense
from perfkit.checking.tensors import Tensors, as_real, dtype_name, replica
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import pytree

Function = Callable[..., Any]


@dataclass(frozen=True)
class Arguments:
    """Holds a private, flattened copy of a call's arguments, so that other tensors can be substituted.

    A complex tensor is held as its real view, whose last dimension has the real and the imaginary part.
    """

    tensors: Tensors
    others: dict[str, Any]  # every leaf in order, with None in the place of a tensor
    structure: pytree.TreeSpec
    wants_grad: tuple[str, ...]
    inplace: tuple[str, ...]
    device: torch.device
    seed: int
    complex: frozenset[str]
    slots: Slots  # of the modules among the arguments
    own_slots: Slots  # of the module that is called
    ignored: Tensors = field(default_factory=dict)  # masks of the elements that do not matter, by result

    @property
    def weights(self) -> Slots:
        """Return the slots of all parameters and buffers."""
        return self.slots | self.own_slots

    def rebuild(self, tensors: Tensors) -> tuple[Any, ...]:
        leaves = [tensors.get(name, leaf) for name, leaf in self.others.items()]
        return pytree.tree_unflatten(leaves, self.structure)


def copy_arguments(
    fn: Function, args: Sequence[Any], inplace: Iterable[int], seed: int, checked: Function | None = None
) -> Arguments:
    """Validate and copy `args`, and the weights of `fn`. The tensors take the names that `fn` has for them.

    A weight that the `checked` function has too is copied from there, since that one may be rounded.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}: write (x,) for one")
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    if not isinstance(inplace, Iterable):
        raise TypeError(f"inplace must be a tuple of positions in args, such as (0,), not {inplace!r}")
    positions = tuple(inplace)
    parameters = argument_names(fn, len(args))
    paths, structure = pytree.tree_flatten_with_path(tuple(args))
    given, others, owners = {}, {}, {}
    slots: Slots = {}
    for path, leaf in paths:
        position = path[0].idx  # type: ignore[attr-defined]
        name = parameters[position] + pytree.keystr(path[1:])
        others[name] = None if isinstance(leaf, Tensor) else leaf
        if isinstance(leaf, Tensor):
            given[name], owners[name] = leaf, position
        elif isinstance(leaf, nn.Module):
            slots |= slots_of(leaf, f"{name}.")
    if not set(positions) <= set(owners.values()):
        raise ValueError(
            f"inplace={positions} must hold positions of tensors in args, which are "
            f"{sorted(set(owners.values()))}"
        )
    own = {f"self.{name}" if name in others else name: s for name, s in slots_of(module_of(fn)).items()}
    given |= {name: slot.tensor for name, slot in (slots | own).items()}
    trained = {name for name, tensor in given.items() if tensor.requires_grad}
    for name, slot in bind(checked, own).slots.items() if checked is not None else ():
        given[name] = slot.tensor
        if slot.tensor.requires_grad:
            trained.add(name)
            own[name] = replace(own[name], tensor=nn.Parameter(own[name].tensor.detach()))
    for name, tensor in given.items():
        require_supported(tensor, name)
    mutable = [name for name, position in owners.items() if position in positions]
    mutable += [name for name, slot in (slots | own).items() if slot.is_buffer and name not in trained]
    return Arguments(
        tensors={name: replica(as_real(tensor)) for name, tensor in given.items()},
        others=others,
        structure=structure,
        wants_grad=tuple(name for name in given if name in trained),
        inplace=tuple(mutable),
        device=next((t.device for t in given.values() if t.device.type != "cpu"), torch.device("cpu")),
        seed=seed,
        complex=frozenset(name for name, tensor in given.items() if tensor.is_complex()),
        slots=slots,
        own_slots=own,
    )


def require_callable(fn: object, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be callable, not a {type(fn).__name__}: pass the function, uncalled")


def argument_names(fn: Function, count: int, unnamed: str = "args[{}]") -> list[str]:
    """Return names for `count` positional arguments. One that `fn` does not name is `unnamed` with its position."""
    if isinstance(called := inspect.unwrap(fn), nn.Module):
        fn = getattr(called, torch_internals.COMPILED_CHILD, called).forward
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else unnamed.format(i) for i in range(count)]


def require_supported(tensor: Tensor, name: str) -> None:
    if not is_dense(tensor) or tensor.is_meta:
        raise TypeError(f"{name} must be a dense tensor with values, not a sparse, nested or meta one")
    if tensor.is_quantized or dtype_name(tensor.dtype).startswith("float4"):
        raise TypeError(
            f"{name} is {dtype_name(tensor.dtype)}, which cannot be checked: wrap the function so that it "
            "takes and returns the underlying integers"
        )
