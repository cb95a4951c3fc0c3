"""A case is a dict of the arguments for an Op's `inputs`. This reads, stores and names them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic_core import to_json

Case = Mapping[str, Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")

# A case may also fix its dtype and give itself a label. Neither goes to `inputs` as a key.
_RESERVED = ("dtype", "label")
_SHORT_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SHAPE = re.compile(r"(?:torch\.Size)?[(\[\s]*(\d+(?:(?:\s*[,x×*]\s*|\s+)\d+)*)?[,)\]\s]*", re.IGNORECASE)


def arguments(case: Case) -> dict[str, Any]:
    return {key: value for key, value in case.items() if key not in _RESERVED}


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
            f"{dtype!r} is not a dtype. Use a name such as float32, float16, bfloat16 or float64."
        )
    return str(found).removeprefix("torch.")


def parse_shape(text: str) -> list[int]:
    """A shape as people type it: `16,3`, `[16, 3]`, `16x3` or `torch.Size([16, 3])`. `[]` has no dimensions."""
    match = _SHAPE.fullmatch(text.strip())
    if not text.strip() or match is None:
        raise ValueError(f"{text!r} is not a shape. Type whole numbers, as in 16,3,224,224 or 16x3x224x224.")
    sizes = re.findall(r"\d+", match[1] or "")
    if re.search(r"\d,0\d\d\b", text):
        raise ValueError(f"{text!r} is not a shape. Leave out thousands separators: 4096, not 4,096.")
    return [int(size) for size in sizes]


def parse_value(text: str, examples: Sequence[Any]) -> Any:
    """A typed-in value, as one of the kinds that `examples` of the same key have."""
    kinds = {list if isinstance(example, list | tuple) else type(example) for example in examples}
    word = text.strip().lower()
    if bool in kinds and word in ("true", "false"):
        return word == "true"
    if type(None) in kinds and word in ("none", "null"):
        return None
    for kind in (int, float):
        if kind in kinds:
            try:
                return kind(text)
            except ValueError:
                continue
    if str in kinds:
        return text
    if list not in kinds:
        raise ValueError(f"{text!r} is not a value such as {as_text(examples[0])}.")
    if float in kinds and re.fullmatch(r"0,\d+", word):
        raise ValueError(f"{text!r} could be a number or a shape. Type {word.replace(',', '.')} or [{word}].")
    return parse_shape(text)
