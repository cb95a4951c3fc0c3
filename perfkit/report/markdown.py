"""Markdown for GitHub: text that stays text, and a page that fits in a pull request's description."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from perfkit.plumbing.tables import readable, table_text
from perfkit.plumbing.words import clipped, first_sentences

Line = list[str | float | None]  # the cells of a table's line: Markdown, or a number that is not yet rounded

# GitHub allows a description 65,536 characters. The rest is left for its author's own words.
LIMIT = 62_000
_FAIR_SHARE = 2_500  # the characters that each section gets before any gets more
_MOST_ITEMS = 1_500  # more than can ever fit
_HEADINGS = {"gain": "speed-up", "device µs": "µs", "share of limit": "share of the limit"}

_QUOTED_CODE = re.compile(r"(?<= )`([^`\s]+)`(?=[.,]?(?: |$))")
_PLAIN_WORD = re.compile(r"(?!.*(?:www\.|GH-))\(?[+-]?[^\W_]+(?:[-_.,'/+][^\W_]+)*[%×]?\)?[.,;:]?")


def text(words: str, most: int = 200) -> str:
    """Return `words`, cut to `most` characters. Any that Markdown or GitHub would act on are set as code.

    A backslash is not enough: GitHub finds mentions, issue numbers, emoji and formulas after it has removed those.
    """
    line = clipped(words, most)
    if re.match(r"\d+[.)]( |$)", line):  # it would start a list
        return code(line, most)
    runs = itertools.groupby(line.split(), lambda word: bool(_PLAIN_WORD.fullmatch(word)))
    return " ".join(" ".join(run) if plain else _code_run(" ".join(run), most) for plain, run in runs)


def _code_run(words: str, most: int) -> str:
    """Set `words` as code, but for a last comma or full stop, which belongs to the sentence."""
    return code(words[:-1], most) + words[-1] if re.search(r"[\w\])][,.]$", words) else code(words, most)


def code(words: str, most: int = 200) -> str:
    line = clipped(words, most)
    ticks, space = _ticks(line, 1), " " if "`" in line else ""
    return f"{ticks}{space}{line}{space}{ticks}" if line else ""


def fenced(source: str, language: str) -> str:
    ticks = _ticks(source, 3)
    return f"{ticks}{language}\n{source}\n{ticks}"


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


@dataclass(frozen=True)
class Section:
    """A list or a table that can be cut short between two items."""

    title: str
    items: list[str]
    total: int  # how many items there are in all
    file: str  # the exported file that has them all
    head: str = ""
    note: str = ""
    folded: bool = False

    def render(self, count: int) -> str:
        """Return the Markdown of the first `count` items."""
        body = "\n".join([self.head, *self.items[:count]]).strip() if count else ""
        left_out = f"*Left out to fit: the last {self.total - count:,} of {self.total:,}. See {self.file}.*"
        parts = "\n\n".join(filter(None, [body, left_out if count < self.total else "", self.note]))
        if self.folded:
            return f"<details><summary>{self.title}</summary>\n\n{parts}\n\n</details>"
        return f"### {self.title}\n\n{parts}"

    @property
    def lengths(self) -> list[int]:
        """The characters that the head and the first item take, then the head and two items, and so on."""
        return [
            len(self.head) + 2 + size for size in itertools.accumulate(len(item) + 1 for item in self.items)
        ]


def bullets(title: str, sentences: Sequence[str], file: str) -> Section | None:
    # `text` sets code apart by itself, and would show the backticks that a message has round it.
    plain = [_QUOTED_CODE.sub(r"\1", words) for words in sentences[:_MOST_ITEMS]]
    items = [f"- {text(first_sentences(words, 'results.json'), 500)}" for words in plain]
    return Section(title, items, len(sentences), file) if items else None


def table(
    title: str,
    columns: Sequence[str],
    items: Iterable[Iterable[Line]],
    file: str,
    note: str = "",
    folded: bool = False,
) -> Section | None:
    """Return a table in which each item's lines stay together, or None if there are no lines.

    Numbers are rounded by their column's name, as in `readable`. Empty columns are dropped.
    """
    groups = list(filter(None, map(list, items)))
    kept = groups[:_MOST_ITEMS]
    if not kept:
        return None
    cells = readable(pd.DataFrame(itertools.chain(*kept), columns=columns)).rename(columns=_HEADINGS)
    cells = cells.loc[:, (cells != "").any()].map(lambda cell: cell.replace("|", r"\|"))
    # Padding would count against the limit.
    heading, rule, *body = re.sub(" +", " ", table_text(cells, "pipe")).split("\n")
    lines = iter(body)
    joined = ["\n".join(itertools.islice(lines, len(group))) for group in kept]
    return Section(title, joined, len(groups), file, f"{heading}\n{re.sub('-+', '--', rule)}", note, folded)


def page(opening: str, sections: Iterable[Section], closing: str) -> str:
    """Return a page within LIMIT. Each section gets a little space, then the earlier ones get all they can use."""
    sections = list(sections)
    spare = LIMIT - len(opening) - len(closing) - sum(len(section.render(0)) + 20 for section in sections)
    shares = [min(section.lengths[-1], _FAIR_SHARE, spare // len(sections)) for section in sections]
    spare -= sum(shares)
    parts = []
    for section, share in zip(sections, shares, strict=True):
        extra = min(section.lengths[-1] - share, spare)
        spare -= extra
        parts.append(section.render(sum(length <= share + extra for length in section.lengths)))
    return "\n\n".join(filter(None, [opening, *parts, closing])) + "\n"
