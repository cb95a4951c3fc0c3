"""Split C++ into declarations, and find the names that each one declares.

This is no parser. Where it is in doubt it finds a name too many, or none, and either keeps the declaration.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from perfkit.kernel.emulator.tokens import Token, texts

ATTRIBUTES = {"__attribute__", "__declspec", "alignas"}
_NOT_DECLARATORS = ATTRIBUTES | {"decltype", "__typeof__", "noexcept", "throw", "requires", "final"}
_KEYWORDS = {"struct", "class", "union", "enum", "const", "override", "operator"}
_KEYWORDS |= {"void", "bool", "char", "short", "int", "long", "unsigned", "float", "double", "auto"}


@dataclass(frozen=True, eq=False)
class Declaration:
    tokens: Sequence[Token]
    outline: Sequence[Token]  # empty where it could not be read
    names: frozenset[str]
    namespaces: tuple[str, ...]

    @property
    def is_function(self) -> bool:
        return _is_function(self.outline)

    @property
    def body(self) -> Token | None:
        """The opening brace of a function's definition."""
        return self.tokens[-1] if self.tokens[-1].text == "{" else None

    def has(self, *words: str) -> bool:
        """Return whether one of the words is outside of all brackets and initializers."""
        return any(token.text in words for token in self.outline)


def split(tokens: Sequence[Token], namespaces: tuple[str, ...] = ()) -> Iterator[Declaration]:
    """Yield the declarations of a file or a class, with those inside namespaces and `extern "C"` blocks."""
    head: list[Token] = []
    for token in tokens:
        if token.text == "{" and ("namespace" in texts(head) or texts(head) == ["extern", '"C"']):
            opened = (word for word in texts(head) if word.isidentifier())
            yield from split(token.inner, (*namespaces, *opened))
        elif token.text == ";" or (token.text == "{" and _body_follows(head)):
            shape = outline([*head, token])
            if "__global__" in set(texts(head)) - set(texts(shape)):  # a `;` is missing before it
                shape = []
            yield Declaration([*head, token], shape, _names(shape), namespaces)
        elif token.text != ":" or texts(head) not in (["public"], ["protected"], ["private"]):
            head.append(token)
            continue
        head = []


def outline(tokens: Sequence[Token]) -> list[Token]:
    """Return a declaration without its attributes, template arguments and initializers.

    It is empty if a `<` is never closed, as when it means "less than".
    """
    kept: list[Token] = []
    depth, skip_to, previous = 0, "", ""
    for token in tokens:
        text, attached = token.text, token.text == "(" and previous in _NOT_DECLARATORS
        previous = text
        if attached or text in _NOT_DECLARATORS or (text == "[" and token.inner[0].text == "["):
            continue
        if skip_to and text not in (skip_to, ";"):
            continue
        if text == "<":
            depth += 1
        elif text == ">" and depth:
            depth -= 1
        elif not depth:
            kept.append(token)
            skip_to = {"=": ",", "operator": "("}.get(text, "")
    return [] if depth else kept


def declarators(shape: Sequence[Token]) -> Iterator[Token]:
    """Yield the token of each name that an outline declares."""
    bases = False
    for token, following in pairwise(shape):
        if not bases and following.text in ("=", ";", ",", "[", "(", "{", ":") and _is_name(token.text):
            yield token
        # A name may stand in parentheses, as in `void (*name)(int)` and `float (max)(float, float)`.
        if token.text == "(" and (token.inner[0].text in ("*", "&") or following.text == "("):
            yield from (inner for inner in token.inner if _is_name(inner.text))
        bases = token.text in (":", "->") or (bases and token.text != "{")


def _is_name(text: str) -> bool:
    return text.isidentifier() and text not in _KEYWORDS


def _is_function(shape: Sequence[Token]) -> bool:
    return "(" in texts(shape) and "=" not in texts(shape)


def _body_follows(head: Sequence[Token]) -> bool:
    shape = outline(head)
    if not shape:
        return bool(head) and head[-1].text in ("(", "const")
    # After a constructor's colon, a brace that follows a name initializes that member.
    return _is_function(shape) and (":" not in texts(shape) or head[-1].text in ("(", "{", "."))


def _names(shape: Sequence[Token]) -> frozenset[str]:
    words = texts(shape)
    if "operator" in words or "static_assert" in words or words[:2] == ["using", "namespace"]:
        return frozenset()  # these take effect without being named
    names = set()
    for token in declarators(shape):
        names.add(token.text)
        # A member that is defined outside its class goes with the class.
        qualifiers = [word for word in words[: shape.index(token)] if word != "~"] if token in shape else []
        if qualifiers[-1:] == ["::"] and words[0] != "using":
            names.update(qualifiers[-2:-1])
    if "enum" in words and "{" in words:
        enumerators = ["{", *texts(shape[words.index("{")].inner)]
        names.update(name for comma, name in pairwise(enumerators) if comma in ("{", ",") and _is_name(name))
    return frozenset(names)
