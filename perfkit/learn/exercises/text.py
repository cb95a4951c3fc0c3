"""`Code`: an answer's text as its author meant it, for the searches that explain a failure."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

TYPES = r"(?:float[24]?|double|int[24]?|unsigned|size_t|long|short|char|bool|auto|u?int\d+_t|(?:__)?half2?)"
ASSIGNS = r"\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)"  # what follows a variable that is changed
_NOT_CODE = re.compile(
    r"""(?P<directive>^[ \t]*\#[ \t]*(?:include[ \t]*[<"]|define\b|undef\b|ifn?def\b|pragma\b|line\ \d
            |(?:else|endif)(?=[ \t]*(?:/|$))|(?:el)?if\b(?![^/\n]*\w[ ,]+\w))(?:\\\n|.)*)
        |(?P<hash>\#.*)|(?P<docstring>"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3})
        |(?P<slashes>//.*)|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'""",
    re.MULTILINE | re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Mistake(NamedTuple):
    line: int
    advice: str
    reach: int = 0  # the last line at which a compiler may notice it, if that is a later one

    def __str__(self) -> str:
        return f"Line {self.line}: {self.advice}"


class Loop(NamedTuple):
    start: int  # the place of its `for` or `while`
    header: str  # up to the `)`
    body: str
    line: int
    last_line: int

    @property
    def condition(self) -> str:
        parts = self.header.partition("(")[2][:-1].split(";")
        return parts[len(parts) // 2]


class Code:
    """`text` is the source with spaces for its comments, strings and directives, and with `/` for Python's `//`."""

    def __init__(self, source: str) -> None:
        self.text = source
        # Where each of Python's `#` comments, docstrings and floor divisions was.
        self.removed: dict[str, list[int]] = {"hash": [], "docstring": [], "slashes": []}
        end = 0
        while found := _NOT_CODE.search(self.text, end):
            (start, end), kind = found.span(), found.lastgroup
            blank = _blank(found[0])
            if kind == "slashes" and self._divides(start, end):
                blank, end = " /", start + 2
                self.removed[kind].append(start)
            elif kind in ("hash", "docstring"):
                self.removed[kind].append(start)
            elif kind is None and found[0][0] in "\"'":
                blank = found[0][0] + blank[2:] + found[0][0]
            self.text = self.text[:start] + blank + self.text[end:]
        # C needs no backslash to continue a line, but allows one.
        self.text = self.text.replace("\\\n", " \n")
        # A struct's members would be taken for variables.
        for struct in reversed([*self.find(r"\bstruct\b[^;{]*\{")]):
            start, end = struct.end(), self.closing(struct.end() - 1) - 1
            self.text = self.text[:start] + _blank(self.text[start:end]) + self.text[max(start, end) :]
        self.lines = dict(enumerate(self.text.split("\n"), 1))

    def line_of(self, place: int) -> int:
        return self.text.count("\n", 0, place) + 1

    def next_line(self, line: int) -> int:
        """Return the first line after `line` that has code, or else the one after the last."""
        later = (number for number, text in self.lines.items() if number > line and text.strip())
        return next(later, len(self.lines) + 1)

    def indent(self, line: int) -> int:
        text = self.lines.get(line, "").expandtabs(4)
        return len(text) - len(text.lstrip())

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        return re.finditer(pattern, self.text, re.MULTILINE)

    def closing(self, place: int) -> int:
        """Return the place after the partner of the bracket at `place`, or the end of the text if it has none."""
        opening, depth = self.text[place], 0
        for end, character in enumerate(self.text[place:], place + 1):
            depth += (character == opening) - (character == _CLOSING[opening])
            if not depth:
                return end
        return len(self.text)

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """Each `for` and `while` that has a body, with the outer ones first."""
        loops = []
        for found in self.find(r"\b(?:for|while)\s*\("):
            start, middle = found.start(), self.closing(found.end() - 1)
            end = self._end_of_statement(middle)
            header, body = self.text[start:middle], self.text[middle:end]
            if body.strip() != ";":
                loops.append(Loop(start, header, body, self.line_of(start), self.line_of(end)))
        return loops

    def loops_round(self, line: int) -> list[Loop]:
        return [loop for loop in self.loops if loop.line <= line <= loop.last_line]

    def is_for_one_thread(self, place: int) -> bool:
        """Return whether `place` is in the body of an `if (threadIdx.x == 0)`, by that name or by another."""
        names = [r"threadIdx\.x", *(found[1] for found in self.find(r"(\w+)\s*=\s*threadIdx\.x\s*[;,]"))]
        guards = self.find(rf"\bif\s*\(\s*(?:{'|'.join(names)})\s*==\s*\d+\s*\)")
        return any(guard.end() <= place < self._end_of_statement(guard.end()) for guard in guards)

    def _end_of_statement(self, place: int) -> int:
        while (found := re.compile(r"[;({]").search(self.text, place)) and found[0] == "(":
            place = self.closing(found.start())
        if not found:
            return len(self.text)
        return found.end() if found[0] == ";" else self.closing(found.start())

    @functools.cached_property
    def types(self) -> dict[str, set[str]]:
        """The types that each name is declared with. A pointer's or an array's is that of its elements."""
        types: dict[str, set[str]] = {}
        for found in self.find(rf"\b({TYPES})\b(?=((?:[\s*&]|const\b|__restrict__)+(?!{TYPES}\b)\w[^;{{]*))"):
            declarators = found[2]
            while (flat := re.sub(r"\([^()]*\)|\[[^][]*\]", "", declarators)) != declarators:
                declarators = flat
            for declarator in re.sub(r"\bconst\b|__restrict__", "", declarators.partition(")")[0]).split(","):
                if name := re.match(r"[\s*&]*([^\W\d]\w*)\s*(?:[=:]|$)", declarator):
                    types.setdefault(name[1], set()).add(found[1])
        return types

    def _divides(self, start: int, end: int) -> bool:
        """Return whether the `//` at `start` cuts a statement short, and the comment holds the rest of it."""
        line_start = self.text.rfind("\n", 0, start) + 1
        before = self.text[line_start:start].strip()
        rest = re.split(r"#|(?<=[;{])\s*//", self.text[start + 2 : end])[0].strip()
        is_open = before.count("(") > before.count(")") or before.count("[") > before.count("]")
        operand = re.match(r"=?\s*\(*(\w+)", rest)
        if not operand or not re.search(r"[\w)\]]$(?<!\belse)(?<!\bdo)", before):
            return False
        if not (operand[1][0].isdigit() or re.search(rf"\b{operand[1]}\b", self.text[:start])):
            return False
        header = re.compile(r"[\s}]*(?:else\s+)?(?:if|for|while)\s*\(").match(self.text, line_start, start)
        if header and not is_open and not self.text[self.closing(header.end() - 1) : start].strip():
            return False
        # Prose has one word after another, and a statement that goes on in the next line was not cut short.
        following = _NOT_CODE.sub("", self.text[end:]).lstrip()
        if re.search(r"\w\s+\w", re.split(r"[;{)]", rest)[0]) or re.match(r"[-+*/%&|?:,;)\]{<>=]", following):
            return is_open and rest.endswith((";", "{"))
        return not is_open or bool(re.search(r"[;)\]]", rest))


def _blank(text: str) -> str:
    return re.sub(r".", " ", text)
