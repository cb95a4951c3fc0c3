"""A digest of all that an Op's rows depend on, so that rows from other code are never resumed from.

It reaches further than `Op.source_hash`: to the inputs, the reference and the peers, and from each function to the
helpers, kernels and constants that it names. Installed libraries are left to their version numbers.
"""

import functools
import hashlib
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from perfkit.kernel import Kernel
from perfkit.op import Op
from perfkit.sweep.settings import Settings

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_CONSTANTS = (bool, int, float, str, bytes, type(None), torch.dtype)
# Where decorators, partials and methods keep what they call, and Triton and CuPy their constants and code.
_WRAPPED = (
    "__wrapped__",
    "_torchdynamo_orig_callable",
    "__func__",
    "__self__",
    "fn",
    "_init_fn",
    "code",
    "value",
)


def fingerprint(op: Op, settings: Settings) -> str:
    roots = {"inputs": op.inputs, "reference": op.reference} | {
        f"[{k}]": fn for k, fn in op.functions.items()
    }
    facts = [(name, sorted(set(_facts(fn, {})))) for name, fn in roots.items()]
    # "none", "ieee" and "highest" all say that TF32 is off, and a check may leave one for another.
    switches = [
        (name, repr(on)) for name, on in settings.switches.items() if on not in ("none", "ieee", "highest")
    ]
    rules = (op.source_hash(), op.budget, tuple(op.inplace), sorted(switches), settings.autocast)
    return hashlib.sha256(repr((facts, rules, settings.emulator)).encode()).hexdigest()[:16]


def _facts(obj: Any, seen: dict[int, Any], name: str = "") -> Iterator[str]:
    """In no order and with repeats, so that a cache of compiled functions, however full, adds nothing."""
    if _is_constant(obj):
        yield f"{name}={obj!r}"
        return
    if id(obj) in seen:
        return
    seen[id(obj)] = obj
    if isinstance(obj, Kernel):
        yield obj.text()
    elif isinstance(obj, types.BuiltinFunctionType):
        yield f"{name}={obj.__name__}"
    elif isinstance(obj, types.FunctionType) and _is_own(obj.__code__.co_filename):
        yield repr((name, _instructions(obj.__code__)))
    for key, part in _parts(obj):
        yield from _facts(part, seen, key)


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, types.FunctionType) and _is_own(obj.__code__.co_filename):
        names = sorted(set(_names(obj.__code__)))
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        found = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        found += [(name, obj.__globals__[name]) for name in names if name in obj.__globals__]
        for _, module in list(found):
            if isinstance(module, types.ModuleType) and _is_own(vars(module).get("__file__")):
                found += [(name, vars(module)[name]) for name in names if name in vars(module)]
        yield from found
        yield from [("defaults", obj.__defaults__), *(obj.__kwdefaults__ or {}).items()]
    elif isinstance(obj, functools.partial):
        yield from [("", obj.func), ("args", obj.args), *obj.keywords.items()]
    elif isinstance(obj, Mapping | list | tuple):
        # The data in a list or a dict may be a count or a cache, which differs from one moment to the next.
        yield from (
            ("", each) for each in (obj.values() if isinstance(obj, Mapping) else obj) if callable(each)
        )
    elif isinstance(obj, type):
        if _is_own_class(obj):
            yield from ((name, each) for name, each in vars(obj).items() if _is_member(name))
            yield from (("", base) for base in obj.__bases__)
    elif not isinstance(obj, types.ModuleType | Kernel | torch.Tensor):
        if _is_own_class(type(obj)):
            yield from [
                ("", type(obj)),
                *(each for each in getattr(obj, "__dict__", {}).items() if _is_member(each[0])),
            ]
        for name in _WRAPPED:
            if name in getattr(obj, "__dict__", ()) or hasattr(type(obj), name):
                yield name, getattr(obj, name, None)


def _instructions(code: types.CodeType) -> tuple[Any, ...]:
    """Without file names and line numbers, which change when a cell is run again."""
    constants = [
        _instructions(each)
        if isinstance(each, types.CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else each
        for each in code.co_consts
    ]
    return code.co_code, code.co_names, constants


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names(each)


def _is_constant(obj: Any) -> bool:
    return isinstance(obj, _CONSTANTS) or (type(obj) is tuple and all(map(_is_constant, obj)))


def _is_member(name: str) -> bool:
    return name == "__call__" or not name.startswith("__")


def _is_own_class(kind: type) -> bool:
    methods = (getattr(each, "__func__", each) for each in vars(kind).values())
    return any(
        isinstance(each, types.FunctionType) and _is_own(each.__code__.co_filename, False) for each in methods
    )


def _is_own(filename: str | None, generated: bool = True) -> bool:
    """The user's code. perfkit's is left out wherever it is installed: its ops list their sources."""
    if not filename or (filename == "<string>" and not generated):
        return False
    return not filename.startswith((*_INSTALLED, str(Path(__file__).parents[1]) + "/"))
