"""The source text behind a function, by which a recording knows that it is stale.

Its hash is shipped with recordings, so it must be the same on any machine and any Python: it reads text, perfkit's own
too, and stays within the function's module. `sweep.fingerprint`, which decides whether a sweep may resume, reads
bytecode and the values of constants, and follows the user's code into any module.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from perfkit.kernel import Kernel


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
        for each in _named_by(code) if inspect.isfunction(code) else ():
            own = (inspect.isfunction(each) or inspect.isclass(each)) and each.__module__ == code.__module__
            if own or isinstance(each, Kernel):
                yield from source_texts(each, seen)


def _named_by(function: Any) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents
