"""The one look of numbers, counts and result objects, wherever they are shown."""

import html
import math
import re
from collections.abc import Iterable, Sequence

# These classes stop Jupyter from setting the text between two dollar signs as a formula.
PLAIN_TEXT = "tex2jax_ignore mathjax_ignore"
_GREEN, _RED = "#009E73", "#D55E00"  # as in the figures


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
    """As in "1 call" and "1,024 calls"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def prose_html(text: str) -> str:
    """Escaped, with code between backquotes."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def card(
    headline: str,
    notes: Iterable[str] = (),
    body_html: str = "",
    small_print: Sequence[str] = (),
    passed: bool | None = None,
    colour: str = "",
) -> str:
    """A result in a notebook. All but `body_html` is plain text. Its edge is the verdict's, or `colour`."""
    colour = colour or {True: _GREEN, False: _RED, None: ""}[passed]
    edge = f' style="border-left: 4px solid {colour}; padding-left: 10px"' if colour else ""
    items = "".join(f"<li>{html.escape(note)}</li>" for note in notes)
    parts = [
        f"<p><b>{html.escape(headline)}</b></p>",
        f"<ul>{items}</ul>" if items else "",
        body_html,
        f"<p><small>{'<br>'.join(map(html.escape, small_print))}</small></p>" if small_print else "",
    ]
    return f'<div class="{PLAIN_TEXT}"{edge}>{"".join(parts)}</div>'
