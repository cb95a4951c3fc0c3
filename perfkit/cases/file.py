"""Read a case file, of whichever kind."""

import json
import os
from pathlib import Path
from typing import Any

from perfkit.cases import paddle, sheet
from perfkit.cases.case import (
    CALLS,
    MOST_BYTES,
    MOST_NESTING,
    RESERVED,
    FileCase,
    call_count,
    dtype_name,
    reserved_spelling,
)
from perfkit.cases.collection import Cases
from perfkit.cases.errors import at, require_few
from perfkit.cases.tensors import traits

_TOO_DEEP = f"it nests more than {MOST_NESTING} deep, which is the limit."


def read_cases(path: str | os.PathLike[str]) -> Cases:
    """The cases in a JSON list, a CSV, one of Paddle's OP Benchmark files or a results file, ready for `sweep`.

    A bad entry raises a ValueError that names the file, the position and the field. So does a file of over
    8 MiB, 10,000 cases or 16 levels of nesting.
    """
    with at(str(path)):
        text = _text(Path(path))
        is_json = Path(path).suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
        entries = _json_entries(text) if is_json else sheet.entries(text)
        if not entries:
            raise ValueError("it holds no cases.")
        cases = Cases()
        for place, entry in entries.items():
            with at(place):
                cases.append(case := FileCase(_checked(entry)))
                case.place = f"{path}, {place}"
        return cases


def _text(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES // 2**20} MiB, which is the limit. Split it.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8 text. Save it as JSON or CSV, in UTF-8.") from None
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it is not UTF-8 text. Save it as JSON or CSV, in UTF-8.")
    if not text.strip():
        raise ValueError("it is empty.")
    return text


def _json_entries(text: str) -> dict[str, dict[str, Any]]:
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is cut short, or is not JSON: {error}.") from None
    if isinstance(content, dict) and content.get("format") == "perfkit-results":
        content = _swept(content)
    if not isinstance(content, list):
        raise ValueError('it must be a list of cases, as in [{"rows": 64}, {"rows": 128}].')
    require_few(len(content))
    entries = {}
    for position, entry in enumerate(content):
        with at(place := f"case {position}"):
            if not isinstance(entry, dict):
                raise ValueError(
                    f'a case must be an object, as in {{"rows": 64}}, and this is {type(entry).__name__}.'
                )
            entries[place] = paddle.case_from(entry, position) if "param_info" in entry else entry
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the field {key!r:.80} twice. Keep one.")
        found[key] = value
    return found


def _swept(results: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        fields = {"dtype": "dtype", "label": "label", CALLS: "calls"}
        cases = [
            row["case"] | {key: row[name] for key, name in fields.items() if row.get(name)}
            for row in results["rows"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it is a damaged results file. pk.load says where.") from None
    return list({repr(case): case for case in cases}.values())


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    case: dict[str, Any] = {}
    for name, value in entry.items():
        key = reserved_spelling(name.strip())
        with at(f"field {name!r:.80}"):
            _require_shallow(value)
            if key in case:
                raise ValueError("it is there twice. Keep one.")
            if key in RESERVED and value in (None, ""):
                continue
            if key == "dtype" or key.endswith(".dtype"):
                value = dtype_name(value)
            traits({key: value})
            case[key] = call_count(value) if key == CALLS else str(value) if key == "label" else value
    return case


def _require_shallow(value: Any, depth: int = 1) -> None:
    if isinstance(value, list | dict):
        if depth > MOST_NESTING:
            raise ValueError(_TOO_DEEP)
        for each in value.values() if isinstance(value, dict) else value:
            _require_shallow(each, depth + 1)
