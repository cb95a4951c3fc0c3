"""The hash in results whose rows have no `code_hash`, so that such recordings still match their code.

It covers the text of the variants and of their kernels, but no constant. It must never change.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from perfkit.kernel import Kernel


def text_hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def source_texts(code: Any, seen: set[int]) -> Iterator[str]:
    """Its own text, and that of each Kernel that it names, directly or through its module's functions and classes."""
    if id(code) in seen:
        return
    seen.add(id(code))
    if isinstance(code, Kernel):
        yield code.text()
    elif isinstance(code, functools.partial):
        yield from source_texts(code.func, seen)
    elif inspect.isclass(owner := getattr(code, "__self__", code)):  # or the `apply` of an autograd Function
        for member in vars(owner).values():
            if inspect.isfunction(member := getattr(member, "__func__", member)):
                yield from source_texts(member, seen)
    else:
        with contextlib.suppress(OSError, TypeError, ValueError):  # built-in functions have no text
            yield inspect.getsource(code)
        for named in _named_by(code) if inspect.isfunction(code) else ():
            own = (
                inspect.isfunction(named) or inspect.isclass(named)
            ) and named.__module__ == code.__module__
            if own or isinstance(named, Kernel):
                yield from source_texts(named, seen)


def _named_by(function: Any) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents
