"""A case is a dict of the arguments for an Op's `inputs`. This stores and names them."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from pydantic_core import to_json

Case = Mapping[str, Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")

MOST_BYTES, MOST_CASES, MOST_NESTING = 8 * 2**20, 10_000, 16  # of a case file

# A case may also fix its dtype, give itself a label and say how often a model calls it. None is a key for `inputs`.
CALLS = "model calls"  # with a space, so that it is no parameter's name
RESERVED = ("dtype", "label", CALLS)
_SHORT_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class FileCase(dict[str, Any]):
    """A case that was read from a file, and knows where."""

    place: str


def arguments(case: Case) -> dict[str, Any]:
    return {key: value for key, value in case.items() if key not in RESERVED}


def renamed(case: Case, **names: str) -> dict[str, Any]:
    """`case` with other names for some keys. `x.strides` follows `x`."""
    parts = ((key.partition("."), value) for key, value in case.items())
    return {names.get(name, name) + dot + rest: value for (name, dot, rest), value in parts}


def free_key(name: str) -> str:
    """A loss has a tensor called label, and a cast an argument called dtype. Those get an underscore."""
    return f"{name}_" if name.lower() in (*RESERVED, "device") else name


def call_count(value: Any) -> int:
    if type(value) not in (int, float) or not 1 <= value <= 2**53 or value != int(value):
        raise ValueError(f"{value!r:.80} is not a number of calls. Give a whole number, from 1 up.")
    return int(value)


def stored(case: Case) -> dict[str, Any]:
    """The arguments as a results file holds them, in which form two cases can be compared."""
    return dict(_plain(arguments(case)))


def as_text(value: Any) -> str:
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"), ensure_ascii=False)


def _plain(value: Any) -> Any:
    def foreign(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else repr(item)

    return json.loads(to_json(value, inf_nan_mode="strings", fallback=foreign))


def describe(case: Case) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in arguments(case).items())


def dtype_name(dtype: torch.dtype | str) -> str:
    """torch's own name for a dtype, given the dtype or any usual spelling: `half`, `FP16`, `torch.float16`."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    found = getattr(torch, _SHORT_DTYPES.get(name, name), None)
    if not isinstance(found, torch.dtype):
        raise ValueError(
            f"{dtype!r:.80} is not a dtype. Use a name such as float32, float16, bfloat16 or float64."
        )
    return str(found).removeprefix("torch.")
