"""Turn CUDA's qualifiers, such as `__device__` and `__shared__`, into plain C++."""

import json
from collections.abc import Sequence
from itertools import pairwise

from perfkit.kernel.emulator.declarations import ATTRIBUTES, declarators, outline
from perfkit.kernel.emulator.tokens import Token, erase, levels, texts, walk

_INLINED = "__attribute__((always_inline))"


def translate(tokens: Sequence[Token], inlined: bool, counted: bool) -> None:
    """Edit the tokens in place. g++ shows the watcher a struct that a function takes or returns only if `inlined`."""
    for level in levels(tokens):
        for position, token in enumerate(level):
            if token.text == "__shared__":
                _share(_statement(level, position), counted)
            elif token.text == "__global__" and counted:
                _end_apart(level[position:])
    if counted and inlined:
        for level in levels(tokens):
            _show_vectors(level)
    plain = {
        "__global__": "",
        "__constant__": "",
        "__shared__": "",
        "__device__": _INLINED if inlined else "",
    }
    for token in walk(tokens):
        token.text = plain.get(token.text, token.text)


def _show_vectors(level: Sequence[Token]) -> None:
    """Inline lambdas too, and tell the watcher the alignment of each `x[i]` that is followed by `.y` or its like."""
    words = [*texts(level), "", "", ""]  # so that the word before the first is empty too
    for position, token in enumerate(level):
        after = words[position + 1 : position + 3]
        if token.text == "[" and words[position - 1] in ("", "=", ",") and after in (["(", "{"], ["(", "->"]):
            level[position + 1].inner[-1].text += _INLINED
        elif token.text == "[" and after[0] == "." and after[1] in ("x", "y", "z", "w"):
            start = position
            while words[start] == "[":
                start -= 1
            if words[start].isidentifier() and words[start - 1] not in (".", "->", "::"):
                level[start].text = f" ::emulator::with_members({words[start]}"
                token.inner[-1].text += ")"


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
    # Only the first thread runs these initializers, which must not be counted as divergence.
    statement[-1].text += _on_no_line(added, statement[-1]) if counted else added


def _end_apart(rest: Sequence[Token]) -> None:
    """Give a kernel a last statement. Without one, g++ puts the return of all lanes on the last line of a branch."""
    body = next((token for token in rest if token.text in ("{", ";")), None)
    if body and body.inner:
        end = body.inner[-1]
        end.text = _on_no_line('asm("");', end) + end.text


def _on_no_line(code: str, beside: Token) -> str:
    """Return `code` between line markers, so that it is on no line of the user's and moves none."""
    file, _, line = beside.place.rpartition(":")
    return f'\n# 1 "<stdin>"\n{code}\n# {line} {json.dumps(file, ensure_ascii=False)}\n'
