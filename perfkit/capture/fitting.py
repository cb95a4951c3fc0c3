"""Find the case of an Op that rebuilds a call.

An Op only says how to get from a case to arguments. The way back is found by trial: give each key the sizes and values
that it could stand for, make the arguments on the meta device, and keep the case that gives the same call. Where the
model calls another function than the reference does, the shapes find the case, and running both confirms it.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perfkit.capture.call import ATTENTION, Call, call_of, traits_of
from perfkit.capture.forms import Form, arrangements, folded, numbered
from perfkit.capture.matching import Difference, differences, result_differences, single
from perfkit.capture.watcher import Watcher, torch_functions, uncompiled
from perfkit.cases import Case, arguments, dtype_name, stored
from perfkit.cases.case import RESERVED
from perfkit.cases.tensors import named_tensors
from perfkit.device import default_device
from perfkit.device.tf32 import float32_as
from perfkit.op import Function, Op
from perfkit.plumbing.words import clipped

_MAX_TRIALS = 2000
_MAX_RUNS = 48  # of the model's function on real values, for one call
# A reference may call these beside its one real op.
_NO_WORK = {"contiguous", "clone", "stride", "to", "type", "type_as", "float", "double", "half", "bfloat16"}
_PRODUCTS = {"matmul", "mm", "bmm", "einsum"}
# The functions with which a model may do what a reference spells out, if that calls one function of each set.
_SPELT_OUT: list[tuple[list[set[str]], list[str]]] = [
    ([{ATTENTION}], [ATTENTION]),
    ([_PRODUCTS, {"softmax"}], [ATTENTION]),
    ([{"conv2d"}], ["conv2d"]),
    ([{"batch_norm"}], ["batch_norm"]),
    ([_PRODUCTS | {"linear", "addmm"}, {"add", "addmm", "linear"}], ["linear", "addmm"]),
    ([_PRODUCTS], ["linear", "matmul"]),
    ([{"layer_norm", "var", "var_mean", "std"}], ["layer_norm"]),
    ([{"rsqrt", "sqrt"}, {"sub"}], ["layer_norm"]),
    ([{"rms_norm", "rsqrt", "sqrt"}], ["rms_norm"]),
    ([{"gelu", "erf", "tanh"}], ["gelu"]),
    ([{"silu", "sigmoid"}], ["silu"]),
    ([{"relu", "clamp", "clamp_min", "maximum"}], ["relu"]),
]

_Slots = dict[tuple[str, int | None], Any]


class MisfitError(ValueError):
    """Says why a call is no case of the Op. Calls that differ in the same arguments have the same `kind`."""

    def __init__(self, text: str, kind: str) -> None:
        super().__init__(text)
        self.kind = kind


class Fitter:
    """Turns a model's calls into cases of one Op."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._examples = op.points([*op.small_cases, *op.cases])[:3] or _made_up(op)
        self._device = torch.device("meta")
        self._known: dict[Any, list[tuple[dict[str, Any], _Slots, Call]]] = {}
        self._confirmed: set[str] = set()
        if self._examples:
            try:
                op.make(*self._examples[0], self._device)
            except Exception:  # inputs that read their own values
                self._device = default_device(None)
        called = self._called()
        # The torch function that the reference calls, in a list, which is empty unless there is just one.
        self.wrapped_functions = called if len(called) == 1 else []
        # Other functions that may do the same, if the Op does not say what to watch.
        used = {function.__name__.strip("_") for function in called}
        names = next((names for signs, names in _SPELT_OUT if all(used & sign for sign in signs)), [])
        unwatched = [] if op.watch else [name for name in names if len(called) > 1 or name not in used]
        self.guessed = [torch_functions(name)[0] for name in unwatched]

    def _called(self) -> list[Function]:
        """Return the torch functions that the reference calls."""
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
            return called.functions
        return []

    def resembles(self, class_name: str) -> bool:
        """Return whether a module class is named for the Op's function, as LlamaRMSNorm is for rms_norm."""
        names = {function.__name__.replace("_", "") for function in (*self.wrapped_functions, *self.guessed)}
        return not self.op.watch and any(
            name in class_name.lower() for name in names & {"rmsnorm", "layernorm", "gelu", "silu"}
        )

    def is_guess(self, call: Call) -> bool:
        """Return whether `call` was watched only because it looks like the Op's."""
        if isinstance(call.function, torch.nn.Module):
            return not self.op.watch
        return call.of_torch and call.name in {function.__name__ for function in self.guessed}

    def is_unrelated(self, call: Call) -> bool:
        """Return whether `call` is a product of two activations, which was watched only in case it was a layer's."""
        return self.is_guess(call) and call.name == "matmul" and list(call.tensors.values())[-1].dim() > 2

    def case(self, call: Call) -> tuple[Case, list[str]]:
        """Return the case that rebuilds `call`, and the differences that it ignores. Or raise a MisfitError."""
        op, dtype = self.op, call.dtype or dtype_name(self.op.dtypes[0])
        refusal = ""
        if op.translate:
            try:
                case = op.fitted(call.without(call.defaulted).plain())
            except ValueError as error:
                refusal = f" After `translate`, it {error}"
            else:
                return self._with_traits(case, dtype, call), []
        trials = []
        for case, form, found in self._trials(call, dtype):
            trials.append((case, form, found))
            if not found:
                break
        if not trials:
            raise MisfitError(f"No case of the Op makes such a call.{refusal}", call.name)
        case, form, found = min(trials, key=lambda trial: _distance(trial[2]))
        if serious := [difference for difference in found if not difference.harmless]:
            text = "; ".join(difference.text for difference in serious)
            kind = repr([call.name, *(difference.name for difference in serious)])
            raise MisfitError(f"It differs in that {text}. {self._advice(form, serious)}{refusal}", kind)
        notices = [difference.text for difference in found]
        if not form.keeps_strides():
            notices.append("its strides could not be kept when the leading dimensions were folded")
        notice = f"{'; '.join(notices)}. The cases have the Op's own instead."
        return self._with_traits(case, dtype, form.call), [notice] if notices else []

    def _trials(self, call: Call, dtype: str) -> Iterator[tuple[Case, Form, list[Difference]]]:
        """Yield the cases that are worth trying, each with the ways in which it differs from `call`."""
        runs = 0
        made: dict[str, Call | None] = {}  # since many forms lead to the same case
        for form in self._forms(call):
            for case in itertools.islice(self._guesses(form.call, call), _MAX_TRIALS):
                if (key := repr((case, form.again is None))) not in made:
                    made[key] = self._expected(case, dtype, form.call)
                if not (expected := made[key]):
                    continue
                if not form.again:
                    yield case, form, self._named_differences(expected, form.call)
                elif found := differences(expected, form.call):
                    names = dict(
                        zip(expected.values, self.op.argument_names(len(expected.values)), strict=True)
                    )
                    names |= zip(form.call.values, form.sources, strict=True)
                    yield case, form, [_renamed(item, names[item.name]) for item in found]
                elif (runs := runs + 1) <= _MAX_RUNS:
                    yield case, form, self._run_both(case, form, call)

    def _named_differences(self, expected: Call, found: Call) -> list[Difference]:
        result = differences(expected, found)
        if found.of_torch:
            other = Difference("", f"the model calls {found.name} and the Op {expected.name}", harmless=True)
            return result if found.name == expected.name else [*result, other]
        # What a variant takes beyond the Op's arguments, such as a block size, is no part of a case.
        # Another function's further arguments may be: a number is reported, and a flag or a tensor must not matter.
        watched = {str(getattr(wanted, "__name__", wanted)).rpartition(".")[2] for wanted in self.op.watch}
        return [
            item
            if item.name in expected.values
            else replace(item, harmless=type(found.values[item.name]) in (int, float))
            for item in result
            if item.name in expected.values or found.name in watched
        ]

    def _forms(self, call: Call) -> Iterator[Form]:
        """Yield the call as it is and folded. Then, if names do not decide, yield its tensors in each arrangement."""
        wraps = call.of_torch and bool(self.wrapped_functions) and not self.is_guess(call)
        if wraps or not (call.of_torch or isinstance(call.function, torch.nn.Module)):
            yield Form(call, call.tensors)
            if as_folded := folded(call, next(iter(self._ranks(call)), 2)):
                yield Form(as_folded, call.tensors)
        if call.tensors and not (wraps and call.name == self.wrapped_functions[0].__name__):
            yield from arrangements(call, self._ranks(numbered([])))

    def _ranks(self, like: Call) -> list[int]:
        return [x.dim() for *_, expected in self._seen(like)[:1] for x in expected.tensors.values()]

    def _run_both(self, case: Case, form: Form, call: Call) -> list[Difference]:
        assert form.again
        # A matrix product is the same function at every size, so a model's largest layers need not run again.
        sizes = [size for x in form.call.tensors.values() for size in x.shape]
        others = {key: value for key, value in case.items() if type(value) is not int or value not in sizes}
        kind = repr([call.name, call.settings(), list(form.sources), form.swaps, others])
        if call.is_product and kind in self._confirmed:
            return []
        device = call.device if call.device and call.device.type != "meta" else default_device(None)
        try:
            with (
                torch.no_grad(),
                uncompiled(),
                float32_as("ieee"),
                torch.autocast(device.type, enabled=False),
            ):
                found = result_differences(
                    self.op.reference, self.op.make(case, "float32", device), form.again, call
                )
        except Exception as error:
            cause = clipped(f"{type(error).__name__}: {error}", 200)
            return [Difference("error", f"it could not be compared with the reference in float32 ({cause})")]
        if not found:
            self._confirmed.add(kind)
        return found

    def _expected(self, case: Case, dtype: str, like: Call) -> Call | None:
        """Return the call that `case` leads to: the reference's call of torch, or else the call of the Op."""
        try:
            args = self.op.make(case, dtype, self._device)
        except Exception:  # most guesses make no sense
            return None
        if like.of_torch:
            return self._reference_call(args)
        if like.function is None:
            return numbered(list(named_tensors(args, self.op.argument_names(len(args))).values()))
        return call_of(dict(zip(like.values, args, strict=False)), {}, False, self.op.reference)

    def _reference_call(self, args: Sequence[Any]) -> Call | None:
        """Return the reference's call of torch, without running it."""

        def stop(call: Call) -> None:
            calls.append(call)
            raise InterruptedError

        calls: list[Call] = []
        with contextlib.suppress(Exception), Watcher(self.wrapped_functions, stop, early=True).watching():
            self.op.reference(*args)
        return calls[0] if calls else None

    def _seen(self, like: Call) -> list[tuple[dict[str, Any], _Slots, Call]]:
        """Return cases with the calls that they lead to: the Op's own, and the first with each number changed."""
        kind = like.of_torch or (like.function is not None and tuple(like.values))
        if kind not in self._known:
            self._known[kind] = seen = []
            cases = [({**self.op.defaults, **arguments(case)}, dtype) for case, dtype in self._examples]
            for case, dtype in cases[:1]:
                # This tells keys apart that have the same value, as in m = n = k = 4096.
                cases += [
                    ({**case, key: new}, dtype)
                    for key, value in case.items()
                    if type(value) in (int, float, bool)
                    for new in ([not value] if type(value) is bool else [2 * value or 1, value // 2 or 3])
                ]
            for case, dtype in cases:
                if expected := self._expected(case, dtype, like):
                    seen.append((stored(case), _slots(expected), expected))
        return self._known[kind]

    def _places(self, form: Call) -> dict[str, list[tuple[str, int | None]]]:
        """Return, for each key, the slots that hold its value in the Op's own cases. With no cases, any slot."""
        seen, slots = self._seen(form), _slots(form)
        return {
            key: [
                slot
                for slot in slots
                if all(case.get(key) == theirs.get(slot, ...) for case, theirs, _ in seen)
            ]
            for key, parameter in inspect.signature(self.op.inputs).parameters.items()
            if key not in (*RESERVED, "device")
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    def _guesses(self, form: Call, call: Call) -> Iterator[Case]:
        slots, seen = _slots(form), self._seen(form)
        settings = {name: single(value) for name, value in call.settings().items()}
        sizes = [size for x in (*call.tensors.values(), *form.tensors.values()) for size in x.shape]
        sizes += [size * sizes[-1] for size in sizes]  # as a hidden size is heads * head_dim
        choices = {}
        for key, places in self._places(form).items():
            found = [slots[slot] for slot in sorted(places, key=lambda slot: slot != (key, None))]
            default = [self.op.defaults[key]] if key in self.op.defaults else []
            usual = [arguments(case)[key] for case, _ in self._examples[:1] if key in case] or default
            if any(type(value) is int for value in usual):
                found = [single(value) for value in found]
            if not seen:
                options = [*default, *found]
            elif type(usual[0]) is bool:
                options = [*(value for value in found if type(value) is bool), usual[0], not usual[0]]
            elif found and type(usual[0]) is int:
                options = found
            else:
                # The key is no size, or it shows only indirectly, as in a first dimension of batch * seq.
                named = [value for name, value in settings.items() if len(key) > 2 and key.lower() in name]
                indirect = [*sizes, 1] if type(usual[0]) is int and _is_indirect(key, seen) else []
                alike = [value for value in settings.values() if type(value) is type(usual[0])]
                options = [*found, *named, *indirect, *usual, *(alike if form.function is None else [])]
            choices[key] = list({repr(value): value for value in options}.values())
        for values in itertools.product(*choices.values()):
            yield dict(zip(choices, values, strict=True))

    def _advice(self, form: Form, found: list[Difference]) -> str:
        """Return what to change in the Op, so that it can make this call."""
        slots, names = _slots(form.call), [difference.name for difference in found]
        for key, places in self._places(form.call).items() if self._examples else ():
            sizes = sorted({slots[slot] for slot in places if slot[1] is not None and slot[1] < 0})
            if len(sizes) > 1:
                return f"The key {key!r} would have to be both {sizes[0]} and {sizes[1]}, so split it into two keys."
        if names == ["error"]:
            return ""
        if form.again or not all(names):
            return "Change `inputs` and the reference to do the same."
        return (
            f"Let `inputs` make the model's {', '.join(names)} from the Op's keys, for the reference to use."
        )

    def _with_traits(self, case: Case, dtype: str, call: Call) -> Case:
        """Return `case` with a dotted key for each way in which the call's tensors differ from those it makes."""
        args = self.op.make(case, dtype, self._device)
        made = named_tensors(args, self.op.argument_names(len(args)))
        unpaired = list(call.tensors.values())
        # The reference may pass tensors of one shape on in another order, as with a batch norm's four vectors.
        passed_as: dict[int, Tensor | None] = {}
        if call.of_torch and (expected := self._reference_call(args)) and expected.name == call.name:
            passed_as = dict(zip(expected.ids, map(call.tensors.get, expected.tensors), strict=True))
        traits: dict[str, Any] = {}
        for name, ours in made.items():
            # Otherwise they are paired in order and by size, since `translate` may reshape them.
            same_size = [x for x in unpaired if x.numel() == ours.numel() and passed_as.get(id(ours), x) is x]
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


def _slots(call: Call) -> _Slots:
    """Return each value, and each size in a shape, counted from the front and from the back."""
    slots: _Slots = {}
    for name, value in call.plain().items():
        slots[name, None] = value
        for place in range(-len(value), len(value)) if isinstance(value, list) else ():
            slots[name, place] = value[place]
    return slots


def _made_up(op: Op) -> list[tuple[Case, str]]:
    """Return an example for an Op that has no cases yet, if its keys are plainly sizes."""
    keys = inspect.signature(op.inputs).parameters.keys() - {*RESERVED, "device", *op.defaults}
    with contextlib.suppress(Exception):
        (example,) = op.points([dict.fromkeys(keys, 4)], op.dtypes[:1])
        if op.make(*example, torch.device("meta"))[0].dim() > 1:
            return [example]
    return []


def _is_indirect(key: str, seen: list[tuple[dict[str, Any], _Slots, Call]]) -> bool:
    """Return whether a key changes the call, although no slot holds its value."""
    first, slots, _ = seen[0]
    if any(all(case.get(key) == theirs.get(slot) for case, theirs, _ in seen) for slot in slots):
        return False
    return any(case == {**first, key: case.get(key)} and theirs != slots for case, theirs, _ in seen)


def _renamed(difference: Difference, name: str) -> Difference:
    return Difference(name, name + difference.text.removeprefix(difference.name))


def _distance(found: list[Difference]) -> tuple[float, int]:
    """Return how far a case is from fitting. One whose shapes fit is nearer than any whose shapes do not."""
    weights = {"": 0.25, "error": 0.5}
    return sum(weights.get(item.name, 1) for item in found if not item.harmless), len(found)
