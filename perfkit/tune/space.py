"""Turn a space and its constraints into named settings, and refuse a bad one before anything runs."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from perfkit.checking.modules import module_of
from perfkit.op import Function, Op

Setting = dict[str, Any]
Space = dict[str, list[Any]]
Constraints = Callable[..., object] | Sequence[Callable[..., object]]
_MOST_COMBINATIONS, _MOST_SETTINGS = 1_000_000, 10_000


def value_text(value: Any) -> str:
    return str(getattr(value, "__name__", value))


def setting_name(setting: Setting) -> str:
    return " ".join(f"{knob}={value_text(value)}" for knob, value in setting.items())


def listed(space: Mapping[str, Iterable[Any]]) -> Space:
    """Return each knob's distinct values. NumPy's numbers become Python's, which a launch takes."""
    if not (isinstance(space, Mapping) and space and all(isinstance(knob, str) for knob in space)):
        raise ValueError(
            f'space must name at least one knob, as in {{"block": [128, 256]}}, not {space!r:.80}.'
        )
    lists = {}
    for knob, given in space.items():
        if isinstance(given, str) or not isinstance(given, Iterable) or not (values := list(given)):
            raise ValueError(f"The knob {knob!r} needs a list of at least one value, not {given!r:.80}.")
        by_text: dict[str, Any] = {}
        for value in (value.item() if isinstance(value, np.generic) else value for value in values):
            if by_text.setdefault(text := value_text(value), value) is not value and by_text[text] != value:
                raise ValueError(
                    f"The knob {knob!r} has two values that print as {text}. Give each its own name."
                )
        lists[knob] = list(by_text.values())
    return lists


def settings(space: Space, constraints: Constraints) -> dict[str, Setting]:
    """Return the combinations that meet every constraint, by name."""
    if (size := math.prod(map(len, space.values()))) > _MOST_COMBINATIONS:
        raise ValueError(
            f"The space has {size:,} combinations, and tune takes {_MOST_COMBINATIONS:,} at most."
        )
    rules: list[tuple[Any, list[str]]] = [
        (rule, _knobs_of(rule, space))
        for rule in (
            constraints
            if isinstance(constraints, Sequence) and not isinstance(constraints, str)
            else [constraints]
        )
    ]
    found = {}
    for values in itertools.product(*space.values()):
        setting = dict(zip(space, values, strict=True))
        if all(rule(**{knob: setting[knob] for knob in knobs}) for rule, knobs in rules):
            found[setting_name(setting)] = setting
        if len(found) > _MOST_SETTINGS:
            raise ValueError(
                f"That is over {_MOST_SETTINGS:,} settings. List fewer values, or add constraints."
            )
    if not found:
        raise ValueError(f"The constraints rule out all {size:,} settings, so there is nothing to tune.")
    return found


def tuned_variant(op: Op, variant: str | None, space: Space) -> str:
    """Return `variant`, or else the only one that takes the knobs."""
    if variant not in (None, *op.variants):
        raise ValueError(f"variant={variant!r} must be one of {op.name}'s: {', '.join(op.variants)}.")
    lacking = {name: _lacking(op.variants[name], space) for name in ([variant] if variant else op.variants)}
    fitting = [name for name, knobs in lacking.items() if not knobs]
    if not fitting:
        reasons = "; ".join(f"{name} does not take {', '.join(knobs)}" for name, knobs in lacking.items())
        raise ValueError(f"{op.name}: the variant must take each knob as a keyword, but {reasons}.")
    if len(fitting) > 1:
        raise ValueError(f"{op.name}: {', '.join(fitting)} all take these knobs. Choose one with variant=.")
    return fitting[0]


def default_name(fn: Function, space: Space) -> str:
    """Return the name of the setting that `fn` has if it is given no knob. It need not be in the space."""
    parameters = _parameters(fn) or {}
    return setting_name({knob: parameters[knob].default for knob in space if knob in parameters})


def _parameters(fn: Function) -> dict[str, inspect.Parameter] | None:
    """Return the parameters that `fn` takes by keyword, or None if it may take any."""
    module = module_of(fn)
    try:
        parameters = inspect.signature(module.forward if module and fn is module else fn).parameters.values()
    except ValueError:  # a function written in C
        return None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _lacking(fn: Function, space: Space) -> list[str]:
    parameters = _parameters(fn)
    return [] if parameters is None else [knob for knob in space if knob not in parameters]


def _knobs_of(rule: Any, space: Space) -> list[str]:
    if not callable(rule):
        raise TypeError(f"A constraint is a function, as in lambda block: block <= 512, not {rule!r:.80}.")
    if (parameters := _parameters(rule)) is None:
        return list(space)
    if unknown := [name for name, p in parameters.items() if name not in space and p.default is p.empty]:
        raise ValueError(
            f"A constraint takes {unknown[0]}, which is no knob. The knobs are {', '.join(space)}."
        )
    return [knob for knob in space if knob in parameters]
