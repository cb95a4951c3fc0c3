"""Parse shapes and values as people type them."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from perfkit.cases.case import as_text
from perfkit.cases.errors import TOO_DEEP

_SHAPE = re.compile(r"(?:torch\.Size)?[(\[\s]*(\d+(?:(?:\s*[,x×*]\s*|\s+)\d+)*)?[,)\]\s]*", re.IGNORECASE)
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[^\s,()\[\]]+|[()]|,(?=\s*[)\]])""")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class ShapeOrThousands(list[int]):
    """A cell such as `1,234,567` in a column that does not show which it is. The Op's own cases settle it."""


def parse_shape(text: str) -> list[int]:
    """Parse a shape such as `16,3`, `[16, 3]`, `16x3` or `torch.Size([16, 3])`. `[]` has no dimensions."""
    match = _SHAPE.fullmatch(text.strip())
    if not text.strip() or match is None:
        raise ValueError(f"{text!r} is not a shape. Type whole numbers, as in 16,3,224,224 or 16x3x224x224.")
    sizes = re.findall(r"\d+", match[1] or "")
    if re.search(r"\d,0\d\d\b", text):
        raise ValueError(f"{text!r} is not a shape. Leave out thousands separators: 4096, not 4,096.")
    return [int(size) for size in sizes]


def parse_value(text: str, examples: Sequence[Any]) -> Any:
    """Parse `text` as one of the types that `examples`, which are other values of its key, have."""
    kinds = {list if isinstance(example, list | tuple) else type(example) for example in examples}
    word = text.strip().lower()
    if bool in kinds and word in ("true", "false"):
        return word == "true"
    if type(None) in kinds and word in ("none", "null"):
        return None
    for kind in (int, float):
        if kind in kinds:
            with contextlib.suppress(ValueError):
                return kind(text)
    if str in kinds:
        return text
    if list not in kinds:
        raise ValueError(f"{text!r} is not a value such as {as_text(examples[0])}.")
    if float in kinds and re.fullmatch(r"0,\d+", word):
        raise ValueError(f"{text!r} could be a number or a shape. Type {word.replace(',', '.')} or [{word}].")
    return parse_shape(text)


def like(value: Any, examples: Sequence[Any]) -> Any:
    """Convert a value from a file to the type of `examples`, which are its key's values in the Op's own cases."""
    known = [example for example in examples if example is not None]
    if not known or any(not isinstance(example, int | float | list | tuple) for example in known):
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return like(parse_literal(value), examples)
        return parse_value(value, examples)
    lists = [example for example in known if isinstance(example, list | tuple)]
    if isinstance(value, ShapeOrThousands) and not lists:
        return int("".join(map(str, value)))
    if isinstance(value, list):
        return [like(item, list(itertools.chain(*lists))) for item in value]
    if (
        type(value) is float
        and value.is_integer()
        and not any(isinstance(example, float) for example in known)
    ):
        value = int(value)
    return [value] if type(value) is int and len(lists) == len(known) else value


def parse_literal(text: str) -> Any:
    """Parse a number, a bool, None or a list of them, as Python or JSON prints it. Nothing is evaluated."""

    def as_json(match: re.Match[str]) -> str:
        token, word = match[0], match[0].lower().replace("−", "-")
        if token in "(),":
            return {"(": "[", ")": "]", ",": ""}[token]
        if len(token) > 1 and token[0] == token[-1] and token[0] in "'\"":
            return json.dumps(token[1:-1])
        if re.fullmatch(r"[-+]?\d+l?", word):  # Python 2 printed a long with an L
            return str(int(word.removesuffix("l")))
        return json.dumps(float(word) if _NUMBER.fullmatch(word) else _WORDS[word])

    try:
        return json.loads(_TOKEN.sub(as_json, text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (KeyError, ValueError):
        raise ValueError(
            f"{text!r:.80} is not a number, True, False, None or a list such as [16, 3]."
        ) from None
