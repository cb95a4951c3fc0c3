"""Treat a module's parameters and buffers as arguments, so that the checks can substitute and differentiate them."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from perfkit.checking.tensors import Tensors, as_real, replica, same_bits
from perfkit.plumbing import torch_internals


@dataclass(frozen=True)
class Slot:
    """The place of one parameter or buffer in a module."""

    module: nn.Module
    key: str
    tensor: Tensor  # what the module itself holds there

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.tensor, nn.Parameter)


Slots = dict[str, Slot]


@dataclass(frozen=True)
class Bound:
    """A function, and the slots of its own module, each under the name of the argument that fills it."""

    fn: Callable[..., Any]
    slots: Slots = field(default_factory=dict)
    unpaired: Slots = field(default_factory=dict)  # these keep the module's own values
    guessed: tuple[str, ...] = ()  # the slots for which more than one had the same values


def module_of(fn: Any) -> nn.Module | None:
    """Return the module that `fn` is, or that it is a method, a partial or a `functools.wraps` wrapper of."""
    fn = inspect.unwrap(fn, stop=lambda wrapper: isinstance(wrapper, nn.Module))
    if isinstance(fn, functools.partial):
        return module_of(fn.func)
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    return owner if isinstance(owner, nn.Module) else None


def slots_of(module: nn.Module | None, prefix: str = "") -> Slots:
    """Return a module's parameters and buffers by name. A tied weight appears once."""
    members = [*module.named_parameters(), *module.named_buffers()] if module is not None else []
    return {
        prefix + key.replace(f"{torch_internals.COMPILED_CHILD}.", ""): Slot(module, key, tensor)
        for key, tensor in members
        if module is not None
    }


def bind(fn: Callable[..., Any], wanted: Mapping[str, Slot]) -> Bound:
    """Pair each `wanted` slot with one in the module of `fn` that holds the same values.

    Names need not agree, since a rewritten module often has its own. They only decide between equal tensors.
    """
    free, paired, guessed = slots_of(module_of(fn)), {}, []
    for is_match in (
        lambda name, own: name == own,
        lambda name, own: wanted[name].is_buffer == free[own].is_buffer,
        lambda name, own: True,
    ):
        for name in [name for name in wanted if name not in paired]:
            if equal := [own for own in free if is_match(name, own) and _same(free[own], wanted[name])]:
                paired[name] = free.pop(equal[0])
                guessed += [name] if len(equal) > 1 else []
    return Bound(fn, paired, free, tuple(guessed))


def _same(a: Slot, b: Slot) -> bool:
    """Return whether two slots hold the same values, or one holds the other's values rounded."""
    first, second = sorted((a.tensor.detach(), b.tensor.detach()), key=Tensor.element_size)
    kinds = [(t.shape, t.device, t.is_floating_point(), t.is_complex()) for t in (first, second)]
    return kinds[0] == kinds[1] and bool(same_bits(as_real(first), as_real(second.to(first.dtype))))


@contextmanager
def substituted(slots: Slots, tensors: Tensors, unpaired: Slots) -> Iterator[None]:
    """Put `tensors` into their slots for the length of a block, and copies into the `unpaired` buffers.

    If a module assigns a tensor of the same shape to a buffer or its `data`, `tensors` gets it, as if written in place.
    """
    states: dict[nn.Module, Tensors] = defaultdict(dict)
    for slot in unpaired.values():
        if slot.is_buffer:
            states[slot.module][slot.key] = replica(slot.tensor)
    for name, slot in slots.items():
        states[slot.module][slot.key] = tensors[name] if slot.tensor.requires_grad else tensors[name].detach()
    before = {name: states[slot.module][slot.key] for name, slot in slots.items()}
    with ExitStack() as stack:
        for module, state in states.items():
            stack.enter_context(torch_internals.with_state(module, state))
        yield
    for name, slot in slots.items():
        now, given = states[slot.module][slot.key], tensors[name]
        if now is None or now.shape != given.shape:
            continue
        if now is not before[name] or (slot.is_buffer and now.data_ptr() != given.data_ptr()):
            tensors[name] = now.detach().to(given.dtype)
