"""Read a case file: tell JSON from CSV, and check item of its entries."""

import json
import os
from pathlib import Path
from typing import Any

from perfkit.cases import paddle, sheet
from perfkit.cases.case import CALLS, RESERVED, FileCase, call_count, dtype_name, reserved_spelling
from perfkit.cases.collection import Cases
from perfkit.cases.errors import MAX_BYTES, MAX_NESTING, TOO_DEEP, at, at_field, require_few
from perfkit.cases.tensors import traits


def read_cases(path: str | os.PathLike[str]) -> Cases:
    """Return the cases in a JSON list, a CSV, a Paddle OP Benchmark file or a results file, ready for `sweep`.

    A bad entry raises a ValueError that names the file, the position and the field. So does a file of over
    8 MiB, 10,000 cases or 16 levels of nesting.
    """
    with at(str(path)):
        text = _read_text(Path(path))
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


def _read_text(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB, which is the limit. Split it.")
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
        content = json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is cut short, or is not JSON: {error}.") from None
    if isinstance(content, dict) and content.get("format") == "perfkit-results":
        content = _cases_in_results(content)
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


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the field {key!r:.80} twice. Keep one.")
        found[key] = value
    return found


def _cases_in_results(results: dict[str, Any]) -> list[dict[str, Any]]:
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
        with at_field(name):
            _require_shallow(value)
            if key in case:
                raise ValueError("it is there twice. Keep one.")
            if key in RESERVED and value in (None, ""):
                continue
            if key == "dtype" or key.endswith(".dtype"):
                value = dtype_name(value)
            elif key == CALLS:
                value = call_count(value)
            traits({key: value})  # which checks a dotted key
            case[key] = str(value) if key == "label" else value
    return case


def _require_shallow(value: Any, depth: int = 1) -> None:
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _require_shallow(item, depth + 1)
