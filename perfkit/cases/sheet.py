"""Read the cases in a CSV, as people type it or a spreadsheet saves it."""

import contextlib
import itertools
import json
import re
from typing import Any

from perfkit.cases.case import CALLS, is_notes_column
from perfkit.cases.errors import at, at_field, require_few
from perfkit.cases.header import (
    find_header,
    header_keys,
    is_formula_error,
    is_value,
    lines,
    starts_like_comment,
)
from perfkit.cases.typed import ShapeOrThousands, parse_literal, parse_shape

_TOTAL = re.compile(r"[#\s]*(?:grand )?total:?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")  # or a shape, unless a group starts with 0
_PAIR = re.compile(r"-?\d+,\d+(?:e[-+]?\d+)?", re.IGNORECASE)  # a shape, a decimal comma or thousands
_DECIMAL = re.compile(r"0,\d+|-\d+,\d+|\d+,0\d?|-?\d+,\d+e[-+]?\d+", re.IGNORECASE)
_SHAPE = re.compile(r"(?:torch\.Size.*|\d+(?:(?:\s*[,x×*]\s*|\s+)\d+)+,?|\d+,)", re.IGNORECASE)


def entries(text: str) -> dict[str, dict[str, Any]]:
    """Return each row below the header, by its place in the file. An empty cell leaves its key out."""
    delimiter, start, header = find_header(text)
    keys = header_keys(header)
    exported = {"case", "variant", "phase"} <= set(keys)
    body = [
        (number, cells)
        for number, cells in lines(text, delimiter)
        if number > start and cells != header and not _is_comment(cells, keys)
    ]
    if not exported:
        require_few(len(body))
    for number, cells in body[1:][-1:]:
        if _TOTAL.fullmatch(next(filter(None, cells))):
            with at(f"line {number}"):
                raise ValueError("a row of totals is not a case. Delete it, or start it with #.")
    skipped = 1 if _is_row_numbers(keys[0], [cells[0] for _, cells in body]) else 0
    rows: dict[str, dict[str, str]] = {}
    for number, cells in body:
        with at(place := f"line {number}"):
            rows[place] = _row(keys[skipped:], cells[skipped:], delimiter)
    if exported:
        return _cases_in_export(rows)
    kinds = {key: _column_kinds([row[key] for row in rows.values() if key in row]) for key in keys}
    kinds[CALLS] = {"number", "thousands"}
    found: dict[str, dict[str, Any]] = {place: {} for place in rows}
    for place, row in rows.items():
        for key, cell in row.items():
            with at(place), at_field(key):
                try:
                    found[place][key] = cell if key == "label" else _value(cell, kinds[key], delimiter)
                except ValueError:
                    if not is_notes_column(key):
                        raise
                    found[place][key] = cell
    return found


def _is_comment(cells: list[str], keys: list[str]) -> bool:
    """Return whether a row is a comment. A label such as `# heads`, with values after it, starts a case."""
    if not starts_like_comment(cells):
        return False
    labelled = (keys[0] == "label" or is_notes_column(keys[0])) and not _TOTAL.fullmatch(cells[0])
    return not (labelled and any(map(is_value, cells[1:])) and not any(cells[len(keys) :]))


def _is_row_numbers(key: str, column: list[str]) -> bool:
    """Return whether a first column only numbers the rows. An unnamed one must start at 0 or 1, as an index does."""
    if not all(re.fullmatch(r"#?\d{1,9}\.?", cell) for cell in column):
        return False
    numbers = [int(cell.strip("#.")) for cell in column]
    if key in ("", "unnamed:_0"):
        return 0 in numbers or sorted(numbers) == list(range(1, len(numbers) + 1))
    return key in ("#", "no.") and len(set(numbers)) == len(numbers)


def _cases_in_export(rows: dict[str, dict[str, str]]) -> dict[str, dict[str, Any]]:
    """Return the distinct cases in an exported CSV, where one cell holds a case, as in `x=[16,3] weight=0.5`."""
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
        with at(place), at_field("calls"):
            found[point] = place, case | {CALLS: parse_literal(row.get("calls", "None"))}
        require_few(len(found))
    return dict(found.values())


def _row(keys: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    pairs = list(itertools.zip_longest(keys, cells, fillvalue=""))
    if stray := [cell for key, cell in pairs if cell and not key]:
        raise ValueError(
            f"{stray[0]!r:.80} is under no name in the header. Name or delete its column, or put brackets around "
            f"a shape and quotes around other text that has a {delimiter!r}."
        )
    if sum(map(bool, cells)) == 1 and len(cells) < len(keys) and not is_value("".join(cells)):
        raise ValueError(f"{''.join(cells)!r:.80} is not a row of this table. Start a comment with #.")
    return {key: cell for key, cell in pairs if cell}


def _column_kinds(column: list[str]) -> set[str]:
    """Return the kinds of value that a column plainly has. They decide how a cell such as `1,024` is read."""
    decimals = {cell for cell in column if _DECIMAL.fullmatch(cell)}
    grouped = {cell for cell in column if _THOUSANDS.fullmatch(cell)}
    shapes = any(
        cell[0] in "[(" or (_SHAPE.fullmatch(cell) and not _PAIR.fullmatch(cell))
        for cell in set(column) - grouped
    )
    integers = any(cell.isdecimal() for cell in column)
    millions = [cell for cell in grouped if cell.count(",") > 1]
    thousands = not shapes and any(",0" in cell for cell in millions)
    found = {
        "decimal": decimals,
        "shape": shapes or (millions and not integers and not thousands),
        "thousands": thousands,
        "number": any(map(is_value, column)),
    }
    return {kind for kind, present in found.items() if present}


def _value(cell: str, kinds: set[str], delimiter: str) -> Any:
    if is_formula_error(cell):
        raise ValueError(
            f"{cell} is the error of a spreadsheet formula. Mend the formula, or delete the row."
        )
    if _THOUSANDS.fullmatch(cell):
        if "thousands" in kinds:
            return int(cell.replace(",", ""))
        if "shape" in kinds and "decimal" not in kinds:
            return ShapeOrThousands(parse_shape(cell))
        if cell.count(",") > 1:
            raise ValueError(
                f"{cell!r} could be a number or a shape. Write {cell.replace(',', '')} or [{cell}]."
            )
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
    except ValueError as error:
        if re.match(r"[-+−.]?\d|[\[(=#]", cell):
            raise ValueError(f"{error} Correct it, or put it in 'single quotes' if it is text.") from None
        if "number" in kinds:
            raise ValueError(
                f"{cell!r:.80} is text in a column of numbers. If that is meant, put it in 'single quotes'."
            ) from None
        return cell
    # A spreadsheet may show 4096 as 4096.00 or 4.096E+03, and a size has to be an int.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _pair(cell: str, kinds: set[str], delimiter: str) -> Any:
    """Read a cell such as `1,5` as a number or a shape. In a comma-separated file it is never a decimal."""
    number = cell.replace(",", ".")
    if delimiter != "," and (_DECIMAL.fullmatch(cell) or kinds - {"number"} == {"decimal"}):
        return _value(number, kinds, ",")
    thousands = _THOUSANDS.fullmatch(cell)
    if not _DECIMAL.fullmatch(cell) and (
        kinds - {"number"} == {"shape"} or (delimiter == "," and not thousands)
    ):
        return parse_shape(cell)
    number = cell.replace(",", "") if thousands else number
    raise ValueError(f"{cell!r} could be a number or a shape. Write {number} or [{cell}].")
