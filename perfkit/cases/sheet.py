"""Cases in a CSV, as people type it or a spreadsheet saves it."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from perfkit.cases.case import CALLS
from perfkit.cases.errors import at, require_few
from perfkit.cases.typed import parse_literal, parse_shape

_Line = tuple[int, list[str]]
_NAME = re.compile(r"[^\W\d][\w. -]*")
_PAIR = re.compile(r"-?\d+,\d+(?:e[-+]?\d+)?", re.IGNORECASE)  # a shape, a decimal comma or thousands
_DECIMAL = re.compile(r"0,\d+|-\d+,\d+|\d+,0\d?|-?\d+,\d+e[-+]?\d+", re.IGNORECASE)
_SHAPE = re.compile(r"(?:torch\.Size.*|\d+(?:(?:\s*[,x×*]\s*|\s+)\d+)+,?|\d+,)", re.IGNORECASE)


def entries(text: str) -> dict[str, dict[str, Any]]:
    """Each row below the header, by its place in the file. An empty cell leaves its key out."""
    delimiter, start, header = _header(text)
    keys = _keys(header)
    exported = {"case", "variant", "phase"} <= set(keys)
    rows: dict[str, dict[str, str]] = {}
    for number, cells in _lines(text, delimiter):
        if number > start and cells != header:
            with at(place := f"line {number}"):
                rows[place] = _row(keys, cells, delimiter)
            if not exported:
                require_few(len(rows))
    if exported:
        return _exported(rows)
    for place, row in list(rows.items())[1:][-1:]:
        if re.fullmatch(r"(?:grand )?total:?", next(iter(row.values())), re.IGNORECASE):
            with at(place):
                raise ValueError("a row of totals is not a case. Delete it, or start it with #.")
    kinds = {key: _kinds([row[key] for row in rows.values() if key in row]) for key in keys}
    found: dict[str, dict[str, Any]] = {place: {} for place in rows}
    for place, row in rows.items():
        for key, cell in row.items():
            with at(place), at(f"field {key!r:.80}"):
                found[place][key] = cell if key == "label" else _value(cell, kinds[key], delimiter)
    return found


def _exported(rows: dict[str, dict[str, str]]) -> dict[str, dict[str, Any]]:
    """An export's CSV has many lines for a case, whose keys are in one cell, as in `x=[16,3] weight=0.5`."""
    found: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {}
    for place, row in rows.items():
        if (point := (row.get("case", ""), row.get("dtype", ""))) in found:
            continue
        _, *parts = re.split(r"(?:^| )([\w.]+)=", point[0])
        case: dict[str, Any] = dict(zip(parts[::2], parts[1::2], strict=True))
        for key, text in case.items():
            with contextlib.suppress(ValueError, RecursionError):  # text is there without quotes
                case[key] = json.loads(text)
        case |= {"dtype": point[1], "label": re.sub(r"^'(?=\s*[-=+@])", "", row.get("label", ""))}
        with at(place), at("field 'calls'"):
            found[point] = place, case | {CALLS: parse_literal(row.get("calls", "None"))}
        require_few(len(found))
    return dict(found.values())


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    """The rows that hold something and are no comment, with their line numbers."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any("\n" in cell and delimiter in cell and cell.endswith("\n") for cell in row[-1:]):
                raise csv.Error("a quote is never closed")
            cells = _rejoined([cell.strip() for cell in row], delimiter)
            if any(cells) and not re.match(r"#(?!\d)", cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV: {error}.") from None


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """People type [16, 3] without the quotes that its comma calls for."""
    groups: list[list[str]] = []
    unclosed = 0
    for cell in cells:
        if unclosed > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
            unclosed = 0
        if unclosed or cell.startswith(("[", "(", "torch.Size(")):
            unclosed += sum(map(cell.count, "[(")) - sum(map(cell.count, "])"))
    joined = [delimiter.join(group) for group in groups]
    return joined[:-1] + groups[-1] if unclosed > 0 else joined


def _header(text: str) -> tuple[str, int, list[str]]:
    """The widest row of names near the top. Of those above the first row of values, it is the last."""
    found = []
    for delimiter in ",;\t|":
        lines: list[_Line] = []
        with contextlib.suppress(ValueError):  # which the right delimiter raises again, for the whole file
            lines.extend(itertools.islice(_lines(text, delimiter), 50))
        first = next((line for line in lines if any(map(_is_value, line[1]))), (0, []))
        for number, cells in lines:
            names = [cell for cell in cells if cell]
            if all(_NAME.fullmatch(name) for name in names):
                above = number < first[0]
                fits = above and len(cells) >= len(first[1]) > 1
                found.append(
                    ((fits, len(names), above, number if above else -number), delimiter, number, cells)
                )
    if not found:
        raise ValueError("it has no header. Put the keys' names above the cases, as in rows,cols,dtype.")
    return max(found, key=lambda each: each[0])[1:]


def _is_value(cell: str) -> bool:
    return re.fullmatch(r"[-+\[(.]*\d[\d\s,.x×*eEL\])+-]*|\[\]", cell) is not None


def _keys(header: list[str]) -> list[str]:
    """In lower case, unless that alone tells two apart, as with n and N."""
    names = [re.sub(r"[ -]+", "_", cell) for cell in header]
    lower = [name.lower() for name in names]
    if len(names) > 1000:
        raise ValueError("its header has more than 1,000 columns, which is the limit.")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"its header has the column {twice[0]!r:.80} twice. Keep one.")
    return [name if lower.count(name.lower()) > 1 else name.lower() for name in names]


def _row(keys: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    pairs = list(itertools.zip_longest(keys, cells, fillvalue=""))
    if stray := [cell for key, cell in pairs if cell and not key]:
        raise ValueError(
            f"{stray[0]!r:.80} is under no name in the header. Name its column, or put brackets round a shape "
            f"and quotes round other text that has a {delimiter!r}."
        )
    if sum(map(bool, cells)) == 1 and len(cells) < len(keys) and not _is_value("".join(cells)):
        raise ValueError(f"{''.join(cells)!r:.80} is not a row of this table. Start a comment with #.")
    return {key: cell for key, cell in pairs if cell}


def _kinds(column: list[str]) -> set[str]:
    """What a column's cells plainly are, which settles those that could be either."""
    decimals = {cell for cell in column if _DECIMAL.fullmatch(cell)}
    shapes = any(cell[0] in "[(" or (_SHAPE.fullmatch(cell) and not _PAIR.fullmatch(cell)) for cell in column)
    found = {"decimal": decimals, "shape": shapes, "number": any(map(_is_value, column))}
    return {kind for kind, there in found.items() if there}


def _value(cell: str, kinds: set[str], delimiter: str) -> Any:
    if _PAIR.fullmatch(cell):
        return _pair(cell, kinds, delimiter)
    if re.fullmatch(r"\d{1,3}(?:\s\d{3})+", cell) and re.search(r"\s0|[^\d ]", cell):
        return int("".join(cell.split()))  # thousands, as no size in a shape starts with 0
    if delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
        raise ValueError(
            f"{cell!r} could be thousands or a fraction. Write {cell.replace('.', '')} or {cell}0."
        )
    if _SHAPE.fullmatch(cell) or re.fullmatch(r"[\[(]\s*\d+(?:[\sx×*]+\d+)+\s*[\])]", cell):
        return parse_shape(cell)
    try:
        value = parse_literal(cell)
    except ValueError:
        if re.match(r"[-+−.]?\d|[\[(=#]", cell):
            raise
        if "number" in kinds:
            raise ValueError(
                f"{cell!r:.80} is text in a column of numbers. If that is meant, put it in 'single quotes'."
            ) from None
        return cell
    # A spreadsheet may show 4096 as 4096.00 or 4.096E+03, and a size has to be an int.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _pair(cell: str, kinds: set[str], delimiter: str) -> Any:
    """Where commas part the cells, they are not decimal marks."""
    number = cell.replace(",", ".")
    if delimiter != "," and (_DECIMAL.fullmatch(cell) or kinds - {"number"} == {"decimal"}):
        return _value(number, kinds, ",")
    thousands = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    if not _DECIMAL.fullmatch(cell) and (
        kinds - {"number"} == {"shape"} or (delimiter == "," and not thousands)
    ):
        return parse_shape(cell)
    number = cell.replace(",", "") if thousands else number
    raise ValueError(f"{cell!r} could be a number or a shape. Write {number} or [{cell}].")
