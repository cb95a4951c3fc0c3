"""Numbers, counts and long text, as messages and tables spell them."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def cell(value: float) -> str:
    """For a table's cell: as `number`, but with an exponent where there would be a long row of zeros."""
    return number(value) if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def budgets(value: float) -> str:
    """An error divided by its budget, as in "0.087", "1.04" and "580"."""
    return f"{value:.2g}" if value < 1 else cell(value)


def ratio(value: float) -> str:
    return f"{number(value)}×"


def plural(count: float, noun: str) -> str:
    """As in "1 call", "1,024 calls" and "2 launches"."""
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count:,.0f} {noun}{'' if count == 1 else ending}"


def first_few(names: Sequence[str]) -> str:
    """As in "a", "a and b", "a, b and c" and "a, b, c and 2 more"."""
    shown = [*names[:3], f"{len(names) - 3} more"] if names[3:] else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def clipped(words: str, most: int) -> str:
    """One line of printable characters. A long one loses its middle, since names often differ at the end."""
    line = " ".join("".join(char if char.isprintable() else " " for char in words).split())
    return line if len(line) <= most else f"{line[: most * 2 // 3]}…{line[-(most // 3 - 1) :]}"


def first_sentences(words: str, rest: str) -> str:
    """A failure, cut short. Losing its middle would join one tensor's name to another's numbers."""
    end = words.rfind(". ", 200, 400)
    return clipped(f"{words[:end]}. More is in {rest}." if len(words) > 500 and end > 0 else words, 500)
