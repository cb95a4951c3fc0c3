"""`capture`: run a model once, and count its distinct calls of an op."""

import contextlib
import inspect
import pkgutil
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from perfkit.capture.call import Call, traits_of
from perfkit.capture.fitting import Fitter, MisfitError
from perfkit.capture.untouched import untouched
from perfkit.capture.watcher import Watcher, torch_functions, uncompiled
from perfkit.cases import Case, Cases, describe
from perfkit.cases.case import CALLS
from perfkit.op import Function, Op
from perfkit.plumbing.words import plural

# Each distinct call or case, with the name of the module that made it, once for each time.
_Calls = list[tuple[Call, list[str]]]
_Cases = list[tuple[Case, list[str]]]
_WATCH = " If the model computes the op with another function or module class, list that in the Op's `watch`."
_MAX_REASONS = 4


def capture(
    model: Function, args: Sequence[Any], op: Op | Function | str, *, kwargs: Mapping[str, Any] | None = None
) -> Cases:
    """Run `model(*args, **kwargs)` once, and return the distinct cases with which it called `op`.

    Each has its dtype, its "model calls", and keys such as "x.strides" and "x.requires_grad", so that `sweep`
    rebuilds what the model ran and weights the times. The model, its inputs and the random state are left as they were.

    Args:
        model: a module, or any function that runs some. Under `torch.no_grad()` the cases have no backward pass.
        op: an Op, whose keys the cases then have. Or a function, a module class or a name, such as `torch.softmax`,
            `nn.GELU` or "softmax": the keys are then the names of its arguments, with a shape for each tensor.
    """
    if not callable(model):
        raise TypeError(f"capture takes a module or a function as the model, not a {type(model).__name__}.")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    found: dict[str, tuple[Call, list[str]]] = {}

    def count(call: Call) -> None:
        found.setdefault(call.signature(), (call, []))[1].append(_caller(modules))

    with untouched(model, (args, kwargs)) as modules:
        with torch.random.fork_rng(devices=[]):
            fitter = Fitter(op) if isinstance(op, Op) else None
            if fitter:
                watcher = Watcher(_op_functions(fitter), count, fitter.resembles)
            else:
                watcher = Watcher(_functions(op), count)
        with uncompiled(), watcher.watching():
            model(*args, **(kwargs or {}))
        seen = [
            (call, callers) for call, callers in found.values() if not (fitter and fitter.is_unrelated(call))
        ]
        if not seen:
            name = op.name if isinstance(op, Op) else getattr(op, "__name__", str(op))
            hint = _WATCH if fitter else ""
            raise ValueError(
                f"The model never called {name}.{hint} A call inside TorchScript, C++ or another thread is not seen."
            )
        return _merged(_op_cases(fitter, seen) if fitter else _function_cases(seen))


def _functions(wanted: Any) -> list[Function]:
    if callable(wanted) and (not inspect.isclass(wanted) or issubclass(wanted, torch.nn.Module)):
        return [wanted]
    if inspect.isclass(wanted) and issubclass(wanted, torch.autograd.Function):
        return [wanted.apply]
    if not isinstance(wanted, str):
        raise TypeError(
            f"capture counts the calls of an Op or a function, or a module class, not {wanted!r:.80}."
        )
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if (
            functions := _functions(pkgutil.resolve_name(wanted))
            if "." in wanted
            else torch_functions(wanted)
        ):
            return functions
    raise ValueError(
        f"There is no function {wanted!r}. Give torch's name for it, its dotted name, or the function or class."
    )


def _op_functions(fitter: Fitter) -> list[Function]:
    op = fitter.op
    watched = [function for wanted in op.watch for function in _functions(wanted)]
    return [op.reference, *op.functions.values(), *(watched or [*fitter.wrapped_functions, *fitter.guessed])]


def _caller(modules: Mapping[int, str]) -> str:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in modules:
            return modules[id(frame.f_locals["self"])]
    return ""


def _function_cases(seen: _Calls) -> _Cases:
    """Return cases whose keys are the function's arguments, without those that are never given."""
    given = {name for call, _ in seen for name in call.values.keys() - call.defaulted}
    cases: _Cases = []
    for call, callers in seen:
        case = call.without(call.defaulted - given).plain()
        for name, x in call.tensors.items():
            shown = {"strides": not x.is_contiguous(), "requires_grad": x.is_floating_point()}
            traits = traits_of(x)
            shown["dtype"] = traits["dtype"] != call.dtype
            case |= {f"{name}.{key}": value for key, value in traits.items() if shown[key]}
        cases.append((case | ({"dtype": call.dtype} if call.dtype else {}), callers))
    return cases


def _op_cases(fitter: Fitter, seen: _Calls) -> _Cases:
    """Return the cases of the calls that fit. Warn of those that do not, and of each difference that was ignored."""
    cases: _Cases = []
    ignored = Counter[str]()
    left_out: dict[str, list[str]] = {}  # a description of each call, by the kind of difference
    certain: list[Call] = []
    for call, callers in sorted(seen, key=lambda item: fitter.is_guess(item[0])):
        # Once a call that is certainly the Op's fits, only a module that stands in for torch's function is tried.
        is_module = isinstance(call.function, torch.nn.Module)
        if fitter.is_guess(call) and any(not (is_module and other.of_torch) for other in certain):
            continue
        try:
            case, notices = fitter.case(call)
        except MisfitError as error:
            where = f" in {callers[0]}" if callers[0] else ""
            text = f"{call.name}{where} with {describe(call.without(call.defaulted).plain()):.300}. {error}"
            left_out.setdefault(error.kind, []).extend([text] * len(callers))
        else:
            cases.append((case, callers))
            ignored.update(dict.fromkeys(notices, len(callers)))
            certain += [] if fitter.is_guess(call) else [call]
    if left_out:
        message = _why_left_out(fitter.op, list(left_out.values()), sum(len(callers) for _, callers in cases))
        if not cases:
            raise ValueError(message + _WATCH)
        warnings.warn(message, stacklevel=3)
    for notice, calls in ignored.items():
        warnings.warn(f"{fitter.op.name} takes in {plural(calls, 'call')}, although {notice}", stacklevel=3)
    return cases


def _why_left_out(op: Op, kinds: list[list[str]], fitting: int) -> str:
    count = sum(map(len, kinds))
    commonest = sorted(kinds, key=len, reverse=True)[:_MAX_REASONS]
    reasons = " ".join(
        f"Capture leaves out {plural(len(texts), 'call')} like {texts[0]}" for texts in commonest
    )
    return (
        f"{count:,} of the model's {count + fitting:,} calls are not cases of {op.name}. {reasons} "
        "To take a call in as it is, give the Op a `translate` from the call's keys to its own."
    )


def _merged(cases: _Cases) -> Cases:
    """Merge equal cases, count their calls, and label each with the first module that made it."""
    distinct: dict[str, tuple[Case, list[str]]] = {}
    for case, callers in cases:
        distinct.setdefault(repr(sorted(case.items())), (case, []))[1].extend(callers)
    merged, used = Cases(), Counter[str]()
    for case, callers in distinct.values():
        first, *others = dict.fromkeys(callers)
        label = f"{first} and {len(others)} more" if first and others else first
        used[label] += 1
        if label and used[label] > 1:
            label += f" ({used[label]})"
        merged.append({**case, CALLS: len(callers), **({"label": label} if label else {})})
    return merged
