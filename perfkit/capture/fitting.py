"""Find the case of an Op that rebuilds a call.

An Op only says how to get from a case to arguments. The way back is found by trial: give each key the sizes and values
that it could stand for, make the arguments on the meta device, and keep the case that gives the same call.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perfkit.capture.call import Call, call_of, traits_of
from perfkit.capture.watcher import Watcher
from perfkit.cases import Case, arguments, dtype_name, stored
from perfkit.cases.case import RESERVED
from perfkit.cases.tensors import named_tensors
from perfkit.device import default_device
from perfkit.op import Function, Op

_MAX_TRIALS = 2000
# A reference may call these beside its one real op.
_NO_WORK = {"contiguous", "clone", "stride", "to", "type", "type_as", "float", "double", "half", "bfloat16"}


class Fitter:
    """Turns a model's calls into cases of one Op."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._examples = op.points([*op.small_cases, *op.cases])[:3]
        self._device = torch.device("meta")
        if self._examples:
            try:
                op.make(*self._examples[0], self._device)
            except Exception:  # inputs that read their own values
                self._device = default_device(None)

    @cached_property
    def wrapped_functions(self) -> list[Function]:
        """The torch function that the reference calls, in a list, which is empty unless there is just one."""
        called = _CallLog()
        with contextlib.suppress(Exception):  # a reference that needs real data is no such wrapper
            if self._examples:
                args = self.op.make(*self._examples[0], self._device)
            else:
                args = (torch.empty(2, 2, device="meta"),) * len(
                    inspect.signature(self.op.reference).parameters
                )
            with called:
                self.op.reference(*args)
            return called.functions if len(called.functions) == 1 else []
        return []

    def case(self, call: Call) -> Case:
        """Return the case that rebuilds `call`, or raise a ValueError that says why there is none."""
        op, dtype = self.op, call.dtype or dtype_name(self.op.dtypes[0])
        why = "no case of the Op makes such a call."
        if op.translate:
            try:
                case = op.fitted(call.without(call.defaulted).plain())
            except ValueError as error:
                why = f"it {error}"
            else:
                return self._with_traits(case, dtype, call)
        for form in filter(None, (call, call.as_rows())):
            for case in itertools.islice(self._guesses(form), _MAX_TRIALS):
                if (expected := self._expected(case, dtype, form)) and _same(expected, form):
                    return self._with_traits(case, dtype, form)
        raise ValueError(why)

    def _expected(self, case: Case, dtype: str, like: Call) -> Call | None:
        """Return the call that `case` leads to: the reference's call of torch, or else the call of the Op."""
        calls: list[Call] = []
        try:
            args = self.op.make(case, dtype, self._device)
            if like.of_torch and self.wrapped_functions:
                with Watcher(self.wrapped_functions, calls.append).watching():
                    self.op.reference(*args)
                return calls[0]
        except Exception:  # most guesses make no sense
            return None
        return call_of(dict(zip(like.values, args, strict=False)), {}, of_torch=False)

    def _guesses(self, call: Call) -> Iterator[Case]:
        slots = _slots(call)
        seen = [
            (stored({**self.op.defaults, **case}), _slots(expected))
            for case, dtype in self._examples
            if (expected := self._expected(case, dtype, call))
        ]
        choices = {}
        for key, parameter in inspect.signature(self.op.inputs).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if key in (*RESERVED, "device") or is_variadic:
                continue
            # The places that held this key's value in the Op's own cases; with no cases, any place.
            places = [
                slot for slot in slots if all(theirs.get(slot, ...) == case[key] for case, theirs in seen)
            ]
            found = [slots[slot] for slot in sorted(places, key=lambda slot: slot != (key, None))]
            default = [self.op.defaults[key]] if key in self.op.defaults else []
            usual = [arguments(case)[key] for case, _ in self._examples[:1] if key in case]
            if any(type(value) is int for value in (*usual, *default)):
                found = [_single(value) for value in found]
            options = [*found, *usual, *default] if seen else [*default, *found]
            choices[key] = list({repr(value): value for value in options}.values())
        for values in itertools.product(*choices.values()):
            yield dict(zip(choices, values, strict=True))

    def _with_traits(self, case: Case, dtype: str, call: Call) -> Case:
        """Return `case` with a dotted key for value way in which the call's tensors differ from those it makes."""
        args = self.op.make(case, dtype, self._device)
        made = named_tensors(args, self.op.argument_names(len(args)))
        unpaired = list(call.tensors.values())
        traits: dict[str, Any] = {}
        for name, ours in made.items():
            # In order, by size: a reference may pass its tensors on in another order, and `translate` reshape them.
            same_size = [x for x in unpaired if x.numel() == ours.numel()]
            if not same_size:
                continue
            match = next((x for x in same_size if x.shape == ours.shape), same_size[0])
            unpaired = [x for x in unpaired if x is not match]
            if ours.dim() and not any(ours.stride()):
                continue  # `inputs` gives it no memory, so it is there only for its shape
            theirs = traits_of(match if match.shape == ours.shape else match.reshape(ours.shape))
            theirs["requires_grad"] = match.requires_grad
            traits |= {f"{name}.{key}": theirs[key] for key in theirs if theirs[key] != traits_of(ours)[key]}
        return {**case, **traits, "dtype": dtype}


class _CallLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Function] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        gives_tensors = isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        if gives_tensors and func.__name__ not in _NO_WORK:
            self.functions.append(func)
        return result


def _slots(call: Call) -> dict[tuple[str, int | None], Any]:
    """Return each value, and each size in a shape, counted from the front and from the back."""
    slots: dict[tuple[str, int | None], Any] = {}
    for name, value in call.plain().items():
        slots[name, None] = value
        for place in range(-len(value), len(value)) if isinstance(value, list) else ():
            slots[name, place] = value[place]
    return slots


def _single(value: Any) -> Any:
    """Return 2 for a list such as [2, 2], which torch's ops take to mean the same."""
    repeats = isinstance(value, list) and value and all(type(n) is int and n == value[0] for n in value)
    return value[0] if repeats else value


def _same(expected: Call, found: Call) -> bool:
    def comparable(call: Call) -> dict[str, Any]:
        values = call.plain()
        rank = next((x.dim() for x in call.tensors.values()), 0)
        for name, value in values.items():
            if name in call.tensors:
                values[name] = tuple(value)
            elif name == "dim" and type(value) is int and rank:
                values[name] = value % rank
            else:
                values[name] = _single(value)
        return values

    ours, theirs = comparable(expected), comparable(found)
    # What a variant takes beyond the Op's arguments, such as a block size, is no part of a case.
    unmatched = theirs.keys() - ours.keys() - found.defaulted if found.of_torch else set()
    unmatched |= ours.keys() - theirs.keys() - expected.defaulted
    return not unmatched and all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
