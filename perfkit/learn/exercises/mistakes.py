"""Find a beginner's common mistakes in the text of an answer. They explain a failure, and never cause one."""

import re
from collections.abc import Iterator

_TYPES = r"(?:float|double|int|unsigned|size_t|long|__half|half)"
# Each is looked for in the code without its comments. {0} is what the first group matched.
_MISTAKES = [
    (
        r"([^\x00-\x7f])",
        "{0!a} is a character that C does not know, such as a curly quote or a no-break space. Type it again.",
    ),
    (r"\bfor\s+\w+\s+in\b", "That loop is Python's. In C it is `for (int i = 0; i < n; i++) {{ ... }}`."),
    (
        r"\b(if|while|elif)\b[^;{?\n]*:[ \t]*$",
        "That `{0}` is Python's. In C it is `if (i < n) {{ ... }}`, with no colon.",
    ),
    (
        r"^[ \t]*#(?![ \t]*(?:include|define|undef|if|else|elif|endif|pragma))",
        "A comment starts with `//` in C.",
    ),
    (r"[\w)]\s*\*\*\s*[\w(]", "C has no `**`. A power of two is `1 << n`."),
    (r"\b__syncthreads\s*;", "`__syncthreads;` does nothing without its `()`."),
    (
        r"\b(\w+)\[[^][(),]+,[^][()]+\]",
        "C ignores all before the comma in `{0}[a, b]`. Work out one index: `a * cols + b`.",
    ),
    (
        rf"^[ \t]*{_TYPES}\s+(\w+)\s*\[\s*(?:128|256|512|1024)\s*\]",
        "`{0}` is not `__shared__`, so each thread has a copy of its own.",
    ),
    (
        r"\bint\s+(sum\w*|total|acc\w*)\b",
        "`{0}` is an `int`, which drops the fraction of all that is added to it.",
    ),
    (
        r"\b(\w+)\s*\[\s*\d{5,}\s*\]\s*;",
        "`{0}` is too large. A block has 48 kB of shared memory, and a thread's own arrays should be tiny.",
    ),
    (
        r"\A(?=[\s\S]*?__shared__[^;\[]*?(\w+)\s*\[)(?=[\s\S]*atomicAdd\(\s*&?\s*\1\b)"
        r"(?![\s\S]*\b\1\s*\[[^;]*\]\s*=[^=])",
        "`{0}` is added to, but is never cleared. Shared memory does not start at zero.",
    ),
    # A variable that is declared with no value, and whose next use is not an assignment.
    (
        rf"(?:^|[;{{(])[ \t]*{_TYPES}\s+(\w+)\s*;(?:(?!\b\1\b)[\s\S])*\b\1\b(?!\s*=[^=])",
        "`{0}` is used before it is set. In C a variable does not start at zero.",
    ),
]
_DIVISION = re.compile(r"^[^/\n]*=[^;{/\n]*[\w)][ \t]*//[^\n]*;[ \t]*$", re.MULTILINE)


def common_mistakes(source: str) -> Iterator[tuple[int, str]]:
    """Yield the line of each mistake, and advice on it."""
    if found := _DIVISION.search(source):
        advice = "`//` starts a comment in C. Between two `int`s, `/` already rounds."
        yield _line(source, found.start()), advice
    code = without_comments(source)
    for pattern, advice in _MISTAKES:
        if found := re.search(pattern, code, re.MULTILINE):
            yield _line(code, found.start(found.lastindex or 0)), advice.format(*found.groups())


def without_comments(source: str) -> str:
    """Return `source` without its comments and string literals. Each line keeps its number."""
    return re.sub(
        r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"', lambda found: "\n" * found[0].count("\n"), source
    )


def _line(text: str, place: int) -> int:
    return text.count("\n", 0, place) + 1
