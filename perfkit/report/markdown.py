"""Markdown for GitHub: text that stays text, and a page that fits in a pull request's description."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from perfkit.plumbing.words import clipped, first_sentences

# A description holds 65,536 characters. The rest is for its author's own words.
LIMIT = 62_000
_FAIR_SHARE = 2_500  # what each section gets before any gets more
_MOST_ITEMS = 1_500  # more than can ever fit

_PLAIN_WORD = re.compile(r"(?!.*(?:www\.|GH-))\(?[+-]?[^\W_]+(?:[-_.,'/+][^\W_]+)*[%×]?\)?[.,;:]?")


def text(words: str, most: int = 200) -> str:
    """`words`, with any that Markdown or GitHub would act on set as code.

    A backslash is not enough: GitHub finds mentions, issue numbers, emoji and formulas after it has removed those.
    """
    line = clipped(words, most)
    if re.match(r"\d+[.)]( |$)", line):  # it would start a list
        return code(line, most)
    runs = itertools.groupby(line.split(), lambda word: bool(_PLAIN_WORD.fullmatch(word)))
    return " ".join(" ".join(run) if plain else _code_run(" ".join(run), most) for plain, run in runs)


def _code_run(words: str, most: int) -> str:
    """A comma after the last word is the sentence's, so it stays outside."""
    return code(words[:-1], most) + "," if re.search(r"[\w\]],$", words) else code(words, most)


def code(words: str, most: int = 200) -> str:
    line = clipped(words, most)
    ticks, space = _ticks(line, 1), " " * ("`" in line)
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
    rest: str  # the file that has them all
    head: str = ""
    note: str = ""
    folded: bool = False

    def render(self, count: int) -> str:
        body = "\n".join([self.head, *self.items[:count]]).strip() if count else ""
        left_out = f"*Left out to fit: the last {self.total - count:,} of {self.total:,}. See {self.rest}.*"
        parts = "\n\n".join(filter(None, [body, left_out if count < self.total else "", self.note]))
        if self.folded:
            return f"<details><summary>{self.title}</summary>\n\n{parts}\n\n</details>"
        return f"### {self.title}\n\n{parts}"

    def fitting(self, room: int) -> int:
        """How many items fit in `room` characters."""
        sizes = itertools.accumulate(len(item) + 1 for item in self.items)
        return sum(len(self.head) + size + 2 <= room for size in sizes)


def bullets(title: str, sentences: Sequence[str], rest: str) -> Section:
    items = [f"- {text(first_sentences(each, 'results.json'), 500)}" for each in sentences[:_MOST_ITEMS]]
    return Section(title, items, len(sentences), rest)


def table(
    title: str,
    columns: Sequence[str],
    items: Iterable[Sequence[Sequence[str]]],
    rest: str,
    note: str = "",
    folded: bool = False,
) -> Section:
    """Each item is some lines of cells. A column whose heading starts with ">" is set to the right.

    Columns with nothing in them are dropped.
    """
    groups = list(items)
    kept = groups[:_MOST_ITEMS]
    whole = [line for group in kept for line in group]
    if not whole:
        return Section(title, [], 0, rest)
    filled = [any(column) for column in zip(*whole, strict=True)]
    columns = list(itertools.compress(columns, filled))
    cells = [[cell.replace("|", r"\|") for cell in itertools.compress(line, filled)] for line in whole]
    align = ["right" if name.startswith(">") else "left" for name in columns]
    headings = [name.removeprefix(">") for name in columns]
    padded = tabulate(cells, headings, "pipe", disable_numparse=True, colalign=align)
    heading, rule, *body = re.sub(" +", " ", padded).split("\n")
    lines = iter(body)
    joined = ["\n".join(itertools.islice(lines, len(group))) for group in kept]
    return Section(title, joined, len(groups), rest, f"{heading}\n{re.sub('-+', '--', rule)}", note, folded)


def page(opening: str, sections: Sequence[Section], closing: str) -> str:
    """Within LIMIT. Each section gets a little room, and then the earlier ones get all that they can use."""
    sections = [section for section in sections if section.total]
    spare = LIMIT - len(opening) - len(closing) - sum(len(section.render(0)) + 20 for section in sections)
    needs = [len(section.head) + sum(len(item) + 1 for item in section.items) + 2 for section in sections]
    shares = [min(need, _FAIR_SHARE, spare // len(sections)) for need in needs]
    spare -= sum(shares)
    parts = []
    for section, need, share in zip(sections, needs, shares, strict=True):
        more = min(need - share, spare)
        spare -= more
        parts.append(section.render(section.fitting(share + more)))
    return "\n\n".join(filter(None, [opening, *parts, closing])) + "\n"
