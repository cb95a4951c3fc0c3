"""What the panel says about a sweep, as HTML."""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from perfkit.cases import describe
from perfkit.plumbing.display import prose_html
from perfkit.plumbing.words import first_few, plural
from perfkit.results import Results, Row

_MOST_OPEN, _MOST_FOLDED, _LONGEST = 1, 50, 400


def line(text: str, kind: str = "plain") -> str:
    """Return `text` as HTML. `kind` is "plain", "notice" or "problem"."""
    return f'<div class="pk-{kind}">{prose_html(text)}</div>'


def failure(error: Exception) -> str:
    # These two are about the user's input, and are clear without the exception's name.
    is_plain = type(error) in (ValueError, NotADirectoryError)
    return line(str(error) if is_plain else f"{type(error).__name__}: {error}", "problem")


def results_status(results: Results) -> str:
    """Return the verdict unless it is a pass, where the numbers came from, and what went wrong with any row."""
    provenance = results.provenance_after("" if results.passed else results.headline)
    parts = [line(provenance)]
    if absent := sum(row.status == "not recorded" for row in results.rows):
        count = "This was" if absent == len(results.rows) else f"{absent} of {len(results.rows)} rows were"
        parts = [line(f"{provenance} {count} not recorded; the presets list what was.")]
    if not results.passed:
        kind = "problem" if any(row.fails for row in results.rows) else "notice"
        parts.insert(0, line(results.headline, kind))
    faulty = [row for row in results.rows if row.status not in ("ok", "not recorded")]
    subject = results.subject_name
    of_others = [row for row in faulty if row.variant != subject]
    of_subject = _problems([row for row in faulty if row.variant == subject])
    parts += of_subject[:_MOST_OPEN]
    if folded := of_subject[_MOST_OPEN:] + _problems(of_others):
        summary = plural(len(folded), "more problem" if of_subject else "problem")
        if of_others:
            others = dict.fromkeys(f"{row.variant} ({row.shown_status})" for row in of_others)
            summary += f", with {first_few(list(others))}"
        if len(folded) > _MOST_FOLDED:
            folded[_MOST_FOLDED:] = [line("The rest are in the results.")]
        parts += [f"<details><summary>{html.escape(summary)}</summary>", *folded, "</details>"]
    return "".join(parts)


def _problems(rows: Sequence[Row]) -> list[str]:
    """Return a line for each set of messages that differ only in their numbers: the first, with its case."""
    alike: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        alike[row.shown_status, re.sub(r"[-+]?\d[\d.e+-]*", "#", row.message)].append(row)
    lines = []
    for group in alike.values():
        status, message = group[0].shown_status, group[0].compile_error or group[0].message
        first, *others = dict.fromkeys(f"{describe(row.case)} {row.dtype}" for row in group)
        names = ", ".join(dict.fromkeys(row.variant for row in group))
        where = first + (f" and {len(others)} more" if others else "")
        lines.append(line(f"{names} at {where}, {status}: {textwrap.shorten(message, _LONGEST)}", "problem"))
    return lines
