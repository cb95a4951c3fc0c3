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

_MOST_TRIALS = 2000
_NO_WORK = {"contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16"}


class Fitter:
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
    def stands_for(self) -> list[Function]:
        """The torch function that the reference calls, if it is only one."""
        called = _Listing()
        with contextlib.suppress(Exception):  # a reference that needs real data is no such wrapper
            args = (
                self.op.make(*self._examples[0], self._device) if self._examples else self._blank_arguments()
            )
            with called:
                self.op.reference(*args)
            return called.functions if len(called.functions) == 1 else []
        return []

    def case(self, call: Call) -> Case:
        """With dotted keys for whatever `inputs` makes otherwise. A ValueError says why there is none."""
        op, dtype = self.op, call.dtype or dtype_name(self.op.dtypes[0])
        why = "no case of the Op makes such a call."
        if op.translate:
            try:
                case = op.fitted(call.without(call.defaulted).plain())
            except ValueError as error:
                why = f"it {error}"
            else:
                return self._finished(case, dtype, call)
        for form in filter(None, (call, call.as_rows())):
            for case in itertools.islice(self._guesses(form), _MOST_TRIALS):
                if (expected := self._expected(case, dtype, form)) and _same(expected, form):
                    return self._finished(case, dtype, form)
        raise ValueError(why)

    def _blank_arguments(self) -> list[Tensor]:
        """For an Op that has no cases yet."""
        return [torch.empty(2, 2, device="meta")] * len(inspect.signature(self.op.reference).parameters)

    def _expected(self, case: Case, dtype: str, like: Call) -> Call | None:
        """The call that `case` leads to: of torch's function by the reference, or else of the Op's own."""
        calls: list[Call] = []
        try:
            args = self.op.make(case, dtype, self._device)
            if like.of_torch and self.stands_for:
                with Watcher(self.stands_for, calls.append).watching():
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
            if key in (*RESERVED, "device") or parameter.kind in (
                parameter.VAR_KEYWORD,
                parameter.VAR_POSITIONAL,
            ):
                continue
            # The places that held this key's value in the Op's own cases; with no cases, any place.
            places = [
                slot for slot in slots if all(theirs.get(slot, ...) == case[key] for case, theirs in seen)
            ]
            found = [slots[slot] for slot in sorted(places, key=lambda slot: slot != (key, None))]
            default = [self.op.defaults[key]] if key in self.op.defaults else []
            usual = [arguments(case)[key] for case, _ in self._examples[:1] if key in case]
            if any(type(each) is int for each in (*usual, *default)):
                found = [_single(each) for each in found]
            options = [*found, *usual, *default] if seen else [*default, *found]
            choices[key] = list({repr(each): each for each in options}.values())
        for values in itertools.product(*choices.values()):
            yield dict(zip(choices, values, strict=True))

    def _finished(self, case: Case, dtype: str, call: Call) -> Case:
        args = self.op.make(case, dtype, self._device)
        made = named_tensors(args, self.op.argument_names(len(args)))
        unpaired = list(call.tensors.values())
        traits: dict[str, Any] = {}
        for name, ours in made.items():
            # In order, by size: a reference may pass its tensors on in another order, and `translate` reshape them.
            fitting = [x for x in unpaired if x.shape == ours.shape] or [
                x for x in unpaired if x.numel() == ours.numel()
            ]
            if not fitting:
                continue
            unpaired = [x for x in unpaired if x is not fitting[0]]
            if ours.dim() and not any(ours.stride()):
                continue  # `inputs` gives it no memory, so it is there only for its shape
            theirs = traits_of(
                fitting[0].reshape(ours.shape) if fitting[0].shape != ours.shape else fitting[0]
            )
            theirs["requires_grad"] = fitting[0].requires_grad
            traits |= {f"{name}.{key}": each for key, each in theirs.items() if each != traits_of(ours)[key]}
        return {**case, **traits, "dtype": dtype}


class _Listing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Function] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.functions += [func] * (func.__name__ not in _NO_WORK and func.__name__ != "stride")
        return result


def _slots(call: Call) -> dict[tuple[str, int | None], Any]:
    """Each value, and each size in a shape, counted from the front and from the back."""
    slots: dict[tuple[str, int | None], Any] = {}
    for name, value in call.plain().items():
        slots[name, None] = value
        for place in range(-len(value), len(value)) if isinstance(value, list) else ():
            slots[name, place] = value[place]
    return slots


def _single(value: Any) -> Any:
    """A stride of (2, 2) is one of 2."""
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
