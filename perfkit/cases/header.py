"""Find a CSV's delimiter and header, and make keys of the header's names."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator

from perfkit.cases.case import reserved_spelling

Line = tuple[int, list[str]]
_NAME = re.compile(r"[^\W\d][\w. -]*")


def lines(text: str, delimiter: str) -> Iterator[Line]:
    """Yield the rows that are not empty, with their line numbers."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any("\n" in cell and delimiter in cell and cell.endswith("\n") for cell in row[-1:]):
                raise csv.Error("a quote is never closed")
            if any(cells := _rejoin_lists([cell.strip() for cell in row], delimiter)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV: {error}.") from None


def _rejoin_lists(cells: list[str], delimiter: str) -> list[str]:
    """Join the cells of a list that was typed without quotes, such as [16, 3], which the CSV reader splits."""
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


def is_value(cell: str) -> bool:
    return re.fullmatch(r"[-+\[(.]*\d[\d\s,.x×*eEL\])+-]*|\[\]", cell) is not None


def is_formula_error(cell: str) -> bool:
    """Return whether a cell is what a spreadsheet saves for a formula that failed, such as `#REF!`."""
    return re.fullmatch(r"#(?:[A-Z][A-Z/0]+[!?]|N/A|NV)", cell) is not None


def starts_like_comment(cells: list[str]) -> bool:
    return re.match(r"#(?!\d)", cells[0]) is not None and not is_formula_error(cells[0])


def find_header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the widest row of names near the top.

    Of those above the first row of values, it is the last. The row right above the values may also have odd
    names, such as `GB/s`, or start with `#`.
    """
    candidates = []
    for delimiter in ",;\t|":
        top: list[Line] = []
        with contextlib.suppress(ValueError):  # if this is the delimiter, reading the file raises it again
            rows = (
                (number, cells)
                for number, cells in lines(text, delimiter)
                if len(cells) > 1 or not starts_like_comment(cells)
            )
            top.extend(itertools.islice(rows, 200))
        uncommented = {number: cells for number, cells in top if not starts_like_comment(cells)}
        first_values = next((number for number, cells in uncommented.items() if any(map(is_value, cells))), 0)
        right_above = [
            max((number for number in numbers if number < first_values), default=0)
            for numbers in (dict(top), uncommented)
        ]
        for number, cells in top:
            comment = starts_like_comment(cells) and cells[0] != "#"
            filled = [cell for cell in cells if cell not in ("", "#")]
            names = [cell for cell in filled if _NAME.fullmatch(_bare(cell)) and not is_formula_error(cell)]
            above = number < first_values
            fits = above and len(cells) >= len(uncommented[first_values]) > 1
            if names and ((names == filled and not comment) or (fits and number in right_above)):
                rank = not comment, fits, len(names), above, number if above else -number
                candidates.append((rank, delimiter, number, cells))
    if not candidates:
        raise ValueError("it has no header. Put the keys' names above the cases, as in rows,cols,dtype.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _bare(cell: str) -> str:
    """Return a name without its decoration: `Rows` for `# Rows`, `Rows (tokens)` and `Rows:`."""
    name = re.split(r"[(\[]", cell)[0] if cell.endswith((")", "]")) else cell
    return " ".join(name.lstrip("#").rstrip(":*?").split()) or cell


def header_keys(header: list[str]) -> list[str]:
    """Return the columns' keys. They are in lower case, unless only case tells two apart, as with n and N."""
    if len(header) > 1000:
        raise ValueError("its header has more than 1,000 columns, which is the limit.")
    names = [reserved_spelling(re.sub(r"[ -]+", "_", _bare(cell))) for cell in header]
    lower = [name.lower() for name in names]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"its header has the column {twice[0]!r:.80} twice. Rename or delete one.")
    return [name if lower.count(name.lower()) > 1 else name.lower() for name in names]
