"""Follow a function to all that its results depend on: helpers, kernels, constants, models and tuning settings.

Installed libraries count by name only, and are otherwise left to their version numbers. What the code itself writes
to, such as a cache or a counter, is left out, since it differs from one call to the next.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import types
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from perfkit.fingerprint import functions
from perfkit.fingerprint.own_code import (
    CONSTANTS,
    class_members,
    is_own_class,
    is_own_function,
    is_own_module,
    is_torch_registry,
)
from perfkit.kernel import Kernel
from perfkit.plumbing import torch_internals

# Where a library's object keeps what it calls, and how. The key is the top-level package of its class.
_MEMBERS = {
    "": "__wrapped__ __func__ __self__ fget func args keywords",
    "triton": "fn value values configs keys kwargs num_warps num_stages num_ctas maxnreg",
    "cupy": "code name options",
    "numba": "py_func",
}
_FEW_ELEMENTS = 16  # a tensor as small as this is likely to be a setting
_Parts = list[tuple[Any, Any]]  # pairs of a key and an object


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:16]


def code_hash(*roots: Any, portable: bool = True, lists: bool = True) -> str:
    """16 hex digits that change when `roots`, or anything that they name, does.

    Args:
        portable: the same on any machine and in any Python, as a recording needs. Otherwise the hash also covers
            bytecode, small tensors' values and compiled extensions, and is for reusing rows on this machine.
        lists: whether the data in a list counts.
    """
    state = _Walk(roots, portable, lists).state()
    return digest(_Walk(roots, portable, lists, state).facts)


def reachable(*roots: Any) -> list[Any]:
    """Return the objects that `roots` depend on."""
    return [obj for obj, _ in _Walk(roots, portable=True, lists=True).visited.values()]


class _Walk:
    """Visits each object once, in a fixed order. `state` is what to leave out."""

    def __init__(
        self, roots: Any, portable: bool, lists: bool, state: frozenset[tuple[int, Any]] = frozenset()
    ) -> None:
        self._portable, self._lists, self._state = portable, lists, state
        self.facts: list[tuple[Any, Any]] = []
        self.visited: dict[int, tuple[Any, int]] = {}  # holding an object keeps its id from being reused
        waiting: _Parts = [("", roots)]
        while waiting:
            key, obj = waiting.pop()
            if (constant := self._constant(obj)) is not None:
                self.facts.append((key, constant))
            elif id(obj) in self.visited and type(obj) is not tuple:  # equal tuples may or may not be shared
                self.facts.append((key, self.visited[id(obj)][1]))
            elif (id(obj), None) not in state:
                self.visited[id(obj)] = obj, len(self.facts)
                fact, parts = self._describe(obj)
                parts = [part for part in parts if (id(obj), part[0]) not in state]
                self.facts.append((key, (fact, len(parts))))
                waiting += reversed(parts)

    def state(self) -> frozenset[tuple[int, Any]]:
        """Return what the code that was reached writes to. A method counts only if something calls it."""
        objects = [obj for obj, _ in self.visited.values()]
        own = [obj for obj in objects if is_own_function(obj)]
        called = {"__call__", "forward"}.union(*(functions.names(function.__code__) for function in own))
        called |= {obj.__name__ for obj in objects if isinstance(obj, types.MethodType)}
        calls = [(function, None) for function in own] + [
            (method, obj)
            for obj in objects
            if is_own_class(type(obj))
            for kind in type(obj).__mro__
            for name, method in vars(kind).items()
            if name in called and name != "__init__" and is_own_function(method)
        ]
        return frozenset(slot for call in calls for slot in functions.changed_state(*call))

    def _constant(self, obj: Any) -> str | None:
        is_device = isinstance(obj, torch.device) or (
            type(obj) is str and re.fullmatch(r"cpu|cuda(:\d+)?", obj)
        )
        if is_device or isinstance(obj, PurePath):
            if not self._portable:
                return str(obj)
            return "a device" if is_device else obj.name
        if isinstance(obj, np.generic):
            return repr(obj.item())
        return repr(obj) if isinstance(obj, CONSTANTS) else None

    def _describe(self, obj: Any) -> tuple[Any, _Parts]:
        """Return a fact about `obj` itself, and the objects that it leads to."""
        if isinstance(obj, Kernel):
            # Paths differ between machines, and the text has the headers that they lead to.
            return (
                obj.name,
                obj.text(),
                *(word for word in obj.options if not word.startswith(("-I", "-include"))),
            ), []
        if isinstance(obj, torch.Tensor | np.ndarray):
            return self._tensor(obj), []
        if isinstance(obj, dict | types.MappingProxyType):
            return "dict", [(key, obj[key]) if type(key) is str else ("item", (key, obj[key])) for key in obj]
        if isinstance(obj, list | tuple | set | frozenset):
            items = sorted(obj, key=repr) if isinstance(obj, set | frozenset) else obj
            if isinstance(obj, list) and not self._lists:
                items = [item for item in items if callable(item)]
            return "sequence", list(enumerate(items))
        if compiled := torch_internals.compiled_parts(obj):
            original, backend, *options = compiled
            return ("torch.compile", *options), [
                ("fn", original),
                ("config", getattr(backend, "config", None)),
            ]
        if isinstance(obj, types.FunctionType):
            return self._function(obj)
        if isinstance(obj, types.BuiltinFunctionType | types.MethodType) and _is_autograd_apply(obj):
            return "apply", [("class", obj.__self__)]  # written in Python or in C, by torch's version
        if isinstance(obj, types.BuiltinFunctionType):
            owner = None if isinstance(obj.__self__, types.ModuleType) else obj.__self__  # as in `table.get`
            module = None if self._portable else sys.modules.get(obj.__module__)
            return obj.__name__, [("owner", owner), ("module", module)]
        if isinstance(obj, types.ModuleType):
            return self._module(obj), []
        if isinstance(obj, type):
            return (None, class_members(obj)) if is_own_class(obj) else (obj.__name__, [])
        return self._instance(obj)

    def _function(self, function: types.FunctionType) -> tuple[Any, _Parts]:
        code = function.__code__
        if not is_own_function(function):
            # A library's decorator may hold the user's function, and settings that differ between its versions.
            settings = [
                (name, value)
                for name, value in functions.closure(function).items()
                if is_own_function(value) or (isinstance(value, CONSTANTS) and not self._portable)
            ]
            return function.__name__, [*_library_members(function), *settings]

        names = functions.names(code)
        parts: _Parts = [
            (name, _as_path(value, function))
            for name, value in functions.variables(function).items()
            if functions.slot(function, name) not in self._state and not is_torch_registry(name, value)
        ]
        for _, module in parts:  # which grows, so that `package.module.helper` is followed
            if isinstance(module, types.ModuleType) and is_own_module(module):
                members = {name: vars(module)[name] for name in sorted(names & vars(module).keys())}
                parts += [
                    (name, member)
                    for name, member in members.items()
                    if not any(member is value and name == key for key, value in parts)
                    and (id(vars(module)), name) not in self._state
                ]
        parts += torch_internals.custom_ops_among(names)
        parts += [("defaults", function.__defaults__), ("keyword defaults", function.__kwdefaults__)]
        text = functions.syntax(code)
        return text if text and self._portable else functions.bytecode(code), parts

    def _module(self, module: types.ModuleType) -> Any:
        path = str(vars(module).get("__file__"))
        if path.endswith(".so") and is_own_module(module) and not self._portable:
            return os.stat(path).st_mtime_ns  # it is built again only when its source changes
        return None

    def _tensor(self, tensor: torch.Tensor | np.ndarray) -> Any:
        if description := getattr(tensor, "description", None):  # of data that is made smaller on a CPU
            return description
        if isinstance(tensor, torch.Tensor) and torch.nn.parameter.is_lazy(tensor):
            return None
        values = None
        if not self._portable and np.prod(tensor.shape) <= _FEW_ELEMENTS:
            with contextlib.suppress(RuntimeError):  # a meta or sparse tensor
                values = tensor.tolist()
        return list(tensor.shape), str(tensor.dtype), values

    def _instance(self, obj: Any) -> tuple[Any, _Parts]:
        kind = type(obj)
        if name := torch_internals.operator_name(obj):
            return name, torch_internals.custom_ops_among(set(re.findall(r"\w+", name)))
        if isinstance(obj, torch.library.CustomOpDef):
            return None, [("body", torch_internals.custom_op_body(obj))]
        if isinstance(obj, torch.nn.Module):
            return None, [("class", kind), *torch_internals.module_members(obj)]
        if is_own_class(kind) or kind.__name__.endswith("Namespace"):
            slots = [(name, getattr(obj, name, None)) for name in getattr(kind, "__slots__", ())]
            attributes = [
                (name, value)
                for name, value in getattr(obj, "__dict__", {}).items()
                if not isinstance(getattr(kind, name, None), functools.cached_property)
            ]
            return None, [("class", kind), *attributes, *slots]
        return None, _library_members(obj)


def _as_path(value: Any, function: types.FunctionType) -> Any:
    """Return a string that comes from `__file__` as a path, of which a portable hash takes only the last part."""
    folder = os.path.dirname(function.__globals__.get("__file__") or "")
    return PurePath(value) if type(value) is str and len(folder) > 1 and value.startswith(folder) else value


def _is_autograd_apply(method: Any) -> bool:
    owner = method.__self__
    is_autograd = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return (
        is_autograd and method.__name__ == "apply" and not is_own_function(getattr(method, "__func__", None))
    )


def _library_members(obj: Any) -> _Parts:
    package = str(type(obj).__module__).partition(".")[0]
    names = f"{_MEMBERS['']} {_MEMBERS.get(package, '')}".split()
    present = (name for name in names if name in getattr(obj, "__dict__", ()) or hasattr(type(obj), name))
    members = ((name, getattr(obj, name, None)) for name in present)
    # A method is no setting, and Triton's interpreter keeps some empty ones that its compiler lacks.
    return [
        (name, member)
        for name, member in members
        if getattr(member, "__self__", None) is not obj and not (isinstance(member, dict) and not member)
    ]
