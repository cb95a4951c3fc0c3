"""Read an entry of a PaddlePaddle OP Benchmark file as a case. An Op's `translate` interprets its keys."""

import re
from typing import Any

from perfkit.cases.case import FLOAT_DTYPES, dtype_name, free_key
from perfkit.cases.errors import at, at_field
from perfkit.cases.typed import parse_literal

_BATCH = 16  # what Paddle runs for a size of -1
_FLOATS = ("float", "float16", "float32", "float64", "double")
_NUMBERS = ("int", "int32", "int64", "long", *_FLOATS)


def case_from(entry: dict[str, Any], position: int) -> dict[str, Any]:
    """Return the case, with a shape for each tensor. Its dtype is the first floating one; others are `name.dtype`."""
    with at_field("param_info"):
        parameters = _object(entry["param_info"])
    tensors: dict[str, Any] = {}
    others: dict[str, Any] = {}
    dtypes: dict[str, str] = {}
    for name in sorted(parameters, key=lambda name: (name not in ("x", "input"), name)):
        key = free_key(name)
        with at_field(name):
            info = _object(parameters[name])
            kind = _field(info, "type")
            if kind == "Variable":
                tensors[key], dtypes[key] = _tensor(info)
            elif kind == "list<Variable>":
                tensors[key] = []
                for number, member in enumerate(_members(info)):
                    with at(f"tensor {member}"):
                        shape, dtypes[f"{key}.{number}"] = _tensor(_object(info[member]))
                    tensors[key].append(shape)
            else:
                others[key] = _value(kind, _field(info, "value"))
    case = tensors | others
    if dtypes:
        main = min(dtypes.values(), key=lambda dtype: dtype not in FLOAT_DTYPES)
        case |= {f"{key}.dtype": dtype for key, dtype in dtypes.items() if dtype != main} | {"dtype": main}
    return case | {"label": f"case {position}"}


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it must be an object, not {type(value).__name__}.")
    return value


def _field(info: dict[str, Any], name: str) -> str:
    if name not in info:
        raise ValueError(f'it has no "{name}".')
    return str(info[name]).strip()


def _members(info: dict[str, Any]) -> list[str]:
    numbers = {name: re.search(r"\d+$", name) for name in info if name != "type"}
    if stray := [name for name, number in numbers.items() if not number]:
        raise ValueError(f"a list's tensors are called x0, x1 and so on, not {stray[0]!r:.80}.")
    return [name for _, name in sorted((int(number[0]), name) for name, number in numbers.items() if number)]


def _tensor(info: dict[str, Any]) -> tuple[list[int], str]:
    text = _field(info, "shape")
    # Paddle strips the brackets, and so reads a shape that lacks one.
    sizes = [size.strip() for size in text.strip("[]() ").removesuffix(",").split(",")]
    sizes = [] if text and sizes == [""] else sizes
    if not all(re.fullmatch(r"(?:-1|\d{1,18})L?", size) for size in sizes):
        raise ValueError(f'{text!r:.80} is not a shape such as "[-1L, 1024L]".')
    shape = [int(size.removesuffix("L")) for size in sizes]
    return [_BATCH if size == -1 else size for size in shape], dtype_name(_field(info, "dtype"))


def _value(kind: str, text: str) -> Any:
    if text == "None":
        return None
    if kind not in (*_NUMBERS, "bool", "list", "tuple"):
        return text
    value = parse_literal(text)
    if kind in _NUMBERS and type(value) in (int, float):
        return float(text.removesuffix("L")) if kind in _FLOATS else value
    if kind == "bool" and value in (True, False):
        return bool(value)
    if kind in ("list", "tuple") and isinstance(value, list):
        return value
    raise ValueError(f"{text!r:.80} is not of its type, {kind}.")
