"""Turn CUDA's qualifiers, such as `__device__` and `__shared__`, into plain C++."""

import json
from collections.abc import Sequence
from itertools import pairwise

from perfkit.kernel.emulator.declarations import ATTRIBUTES, declarators, outline
from perfkit.kernel.emulator.tokens import Token, erase, levels, texts, walk


def translate(tokens: Sequence[Token], inlined: bool, counted: bool) -> None:
    for level in levels(tokens):
        for position, token in enumerate(level):
            if token.text == "__shared__":
                _share(_statement(level, position), counted)
    # g++ shows the watcher no load of a struct that goes straight into a call, so it inlines the kernel's functions.
    device = "__attribute__((always_inline))" if inlined else ""
    plain = {"__global__": "", "__constant__": "", "__shared__": "", "__device__": device}
    for token in walk(tokens):
        token.text = plain.get(token.text, token.text)


def _statement(level: Sequence[Token], position: int) -> Sequence[Token]:
    """Return the declaration around a position, up to its semicolon."""
    words = texts(level)
    start = position
    while start and (words[start - 1].isidentifier() or (start > 1 and words[start - 2] in ATTRIBUTES)):
        start -= 1
    return level[start : words.index(";", position) + 1] if ";" in words[position:] else []


def _share(statement: Sequence[Token], counted: bool) -> None:
    """Make a `__shared__` declaration static, or a view of the dynamic shared memory if it is `extern`.

    For counting, a static variable gets memory of its own from the watcher, which then sees any access beyond it.
    """
    if not statement:
        return
    dynamic, variables = "extern" in texts(statement), list(declarators(outline(statement)))
    if "{" in texts(statement):  # it also defines a type, whose name comes before the brace
        variables = [token for token in variables if token in statement[texts(statement).index("{") :]]
    attributes = ""
    for token, arguments in pairwise(statement):
        if token.text == "alignas":  # C++ wants it first
            attributes += " ".join(texts(walk([token, arguments])))
            erase([token, arguments])
    erase(token for token in statement if token.text in ("__shared__", "__device__", "static", "extern"))
    statement[0].text = f"{'typedef' if dynamic or counted else f'{attributes} static'} {statement[0].text}"
    added = ""
    for variable in variables:
        name = variable.text
        if dynamic or counted:
            variable.text = f"pk_type_{name}"
            memory = "dynamic_shared()" if dynamic else f"allocate_shared(sizeof(pk_type_{name}))"
            added += f" static auto& {name} = *(pk_type_{name}*)::emulator::{memory};"
        if not dynamic:
            added += f' static bool pk_known_{name} = ::emulator::declare_shared("{name}", {name});'
    if counted:
        # Only the first thread runs these initializers, which must not look like divergence on the user's line.
        file, _, line = statement[-1].place.rpartition(":")
        added = f'\n# 1 "<stdin>"\n{added}\n# {line} {json.dumps(file, ensure_ascii=False)}\n'
    statement[-1].text += added
