"""A case is a dict of the arguments for an Op's `inputs`. These functions store, name and compare cases."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
from pydantic_core import to_json

Case = Mapping[str, Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")

# A case may also fix its dtype, give itself a label and say how often a model calls it. `inputs` gets none of these.
CALLS = "model calls"  # with a space, so that it is no parameter's name
RESERVED = ("dtype", "label", CALLS)
_SHORT_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SHORT_DTYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


class FileCase(dict[str, Any]):
    """A case that was read from a file. `place` names the file and the position, for error messages."""

    place: str


def arguments(case: Case) -> dict[str, Any]:
    """Return `case` without its dtype, label and number of calls."""
    return {key: value for key, value in case.items() if key not in RESERVED}


def renamed(case: Case, **names: str) -> dict[str, Any]:
    """Return `case` with other names for some keys. `x.strides` follows `x`."""
    old_keys: dict[str, str] = {}
    for key in case:
        name, dot, rest = key.partition(".")
        if old_keys.setdefault(new := names.get(name, name) + dot + rest, key) != key:
            raise ValueError(f"{old_keys[new]!r} and {key!r} both stand for {new!r}. Keep one.")
    return {new: case[key] for new, key in old_keys.items()}


def free_key(name: str) -> str:
    """Return the key for an argument. A reserved name, such as a loss's `label`, gets an underscore."""
    return f"{name}_" if name.lower() in (*RESERVED, "device") else name


def is_notes_column(key: str) -> bool:
    """Return whether a column of this name plainly holds commentary."""
    return re.fullmatch(r"(?:note|comment|remark|description)s?[_ ]?\d*", key, re.IGNORECASE) is not None


def reserved_spelling(key: str) -> str:
    """Return `key`, or the reserved key of which it is a spelling, as `DType` and `Model_Calls` are."""
    spelling = re.sub(r"^model[\s_.-]*calls$", CALLS, key.lower())
    return spelling if spelling in RESERVED else key


def call_count(value: Any) -> int:
    if type(value) not in (int, float) or not 1 <= value <= 2**53 or value != int(value):
        raise ValueError(f"{value!r:.80} is not a number of calls. Give a whole number, from 1 up.")
    return int(value)


def stored(case: Case) -> dict[str, Any]:
    """Return the arguments as a results file holds them, in which form two cases can be compared."""
    return dict(_plain(arguments(case)))


def as_text(value: Any) -> str:
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"), ensure_ascii=False)


def _plain(value: Any) -> Any:
    def foreign(item: Any) -> Any:
        return encodable(item.tolist() if hasattr(item, "tolist") else repr(item))

    return json.loads(to_json(encodable(value), inf_nan_mode="strings", fallback=foreign))


def encodable(value: Any) -> Any:
    """Return `value` with its lone surrogates escaped. Undecodable file names hold them, and UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, PurePath):
        return encodable(str(value))
    if isinstance(value, dict):
        return {
            encodable(key) if isinstance(key, str) else key: encodable(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [encodable(item) for item in value]
    return value


def describe(case: Case) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in arguments(case).items())


def identity(case: Case) -> str:
    """Return a string that is the same for cases that differ only in their keys' order, or as 1 and 1.0 do."""

    def whole_if_possible(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(stored(case)), parse_float=whole_if_possible), sort_keys=True)


def dtype_name(dtype: torch.dtype | str) -> str:
    """Return torch's name for a dtype, given it or any usual spelling: `half`, `FP16`, `torch.float16`."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    found = getattr(torch, _SHORT_DTYPES.get(name, name), None)
    if not isinstance(found, torch.dtype):
        raise ValueError(
            f"{dtype!r:.80} is not a dtype. Use a name such as float32, bfloat16, float8_e4m3fn or complex64."
        )
    return str(found).removeprefix("torch.")
