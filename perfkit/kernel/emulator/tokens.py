"""The preprocessor's output as a tree of tokens, which can be edited without moving any line."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_LINE_MARKER = re.compile(r'^(# (\d+) "(.*)"([ \d]*)\n)', re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#pragma\ (?:pack|GCC|clang).*) | (?P<pragma>\#pragma.*)
    | (?:u8|[uUL])?R"(?P<fence>[^(\s]*)\((?s:.*?)\)(?P=fence)" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \d[\w.']* | [\w$]+ | <<<? | [<>=!]= | -> | :: | .""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


@dataclass(eq=False, slots=True)
class Token:
    text: str
    before: str  # spaces, line markers and library headers, which no edit removes
    place: str  # file:line
    inner: list["Token"]  # for an opening bracket, all that follows up to and including its closing one


class UnbalancedError(Exception):
    """A bracket has no partner. The message is a compiler's: file, line and error."""


def parse(preprocessed: str) -> list[Token]:
    """Return the top-level tokens. The system's headers and the emulator's own are not split into tokens."""
    top: list[Token] = []
    opened: list[Token] = []
    for token in _scan(preprocessed):
        (opened[-1].inner if opened else top).append(token)
        if token.text in _CLOSING:
            opened.append(token)
        elif opened and token.text == _CLOSING[opened[-1].text]:
            opened.pop()
        elif token.text in _CLOSING.values():
            if opened and opened[-1].text != "{":
                break
            raise UnbalancedError(f"{token.place}: error: this '{token.text}' closes nothing")
    if opened:
        raise UnbalancedError(f"{opened[-1].place}: error: this '{opened[-1].text}' is never closed")
    return top


def _scan(preprocessed: str) -> Iterator[Token]:
    first, *parts = _LINE_MARKER.split(preprocessed)
    before, libraries = [first], set()
    for marker, number, file, flags, text in zip(*[iter(parts)] * 5, strict=True):
        before.append(marker)
        if flags.startswith(" 1") and ("3" in flags or is_own(file)):  # 1 opens a file, and 3 is the system's
            libraries.add(file)
        if file in libraries:
            before.append(text)
            continue
        line, file = int(number), re.sub(r"\\(.)", r"\1", file)
        for match in _TOKEN.finditer(text):
            if match["space"]:
                before.append(match[0])
            elif not match["pragma"]:
                yield Token(match[0], "".join(before), f"{file}:{line}", [])
                before = []
            line += match[0].count("\n")
    yield Token("", "".join(before), "", [])


def is_own(file: str) -> bool:
    """Return whether a file is a part of the emulator."""
    return Path(os.path.normpath(file)).is_relative_to(Path(__file__).parent)


def walk(tokens: Iterable[Token]) -> Iterator[Token]:
    """Yield the tokens in the order of the text, with all that their brackets hold."""
    for token in tokens:
        yield token
        if token.inner:
            yield from walk(token.inner)


def levels(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield these tokens, and then the contents of each bracket at any depth."""
    yield tokens
    yield from (token.inner for token in walk(tokens) if token.inner)


def texts(tokens: Iterable[Token]) -> list[str]:
    return [token.text for token in tokens]


def erase(tokens: Iterable[Token]) -> None:
    for token in walk(tokens):
        token.text = ""


def render(tokens: Iterable[Token]) -> str:
    return "".join(token.before + token.text for token in walk(tokens))
