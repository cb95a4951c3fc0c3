"""Carry an Op to another process.

cloudpickle sends what a notebook or a script defines by value, and what a module defines by name. This adds
the things that kernel authors use and that it cannot send.
"""

import functools
import gc
import importlib.util
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized

from perfkit.op import Op
from perfkit.plumbing import torch_internals
from perfkit.sweep.workers.edited_modules import edited_module, note_modules

_ADVICE = "Make that object inside the variant, or define it in a module that can be imported."


class PickledOp:
    """Holds an Op, and pickles it only when it leaves this process. `rebuild`, if given, is sent and called instead."""

    def __init__(self, op: Op, rebuild: Callable[[], Op] | None = None) -> None:
        self._op: Op | None = op
        self._rebuild, self._packed = rebuild, b""

    def __getstate__(self) -> dict[str, Any]:
        return {"_op": None, "_rebuild": None, "_packed": self.pack()}

    def pack(self) -> bytes:
        if not self._packed and self._op:
            pickler = _Pickler(file := io.BytesIO())
            try:
                pickler.dump(self._rebuild or self._op)
            except Exception as error:
                raise ValueError(
                    f"{self._op.name} cannot be sent to a worker process: {error}. {_ADVICE}"
                ) from error
            self._packed = pickle.dumps((pickler.texts, file.getvalue()))
        return self._packed

    def open(self) -> Op:
        if self._op:
            return self._op
        if path := edited_module():
            raise ValueError(f"{path} was edited after this worker imported it. Restart the workers.")
        return _unpack(self._packed)


@functools.lru_cache(maxsize=1)  # so that what was compiled for one case or sweep serves the next
def _unpack(packed: bytes) -> Op:
    texts, content = pickle.loads(packed)
    for filename, lines in texts.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    try:
        found = pickle.loads(content)
        op: Op = found if isinstance(found, Op) else found()
    except Exception as error:
        raise ValueError(
            f"A worker process could not load the Op. {type(error).__name__}: {error}. {_ADVICE}"
        ) from error
    finally:
        note_modules()
    return op


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.texts: dict[str, list[str]] = {}  # Triton reads a kernel's source, and a cell is in no file

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            if lines := linecache.getlines(obj.co_filename):
                self.texts[obj.co_filename] = lines
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle's own way may drop the file's name
        if (
            isinstance(obj, types.ModuleType)
            and type(obj) is not types.ModuleType
            and obj.__name__ in sys.modules
        ):
            return importlib.import_module, (obj.__name__,)  # such as torch.backends
        if isinstance(obj, types.ModuleType) and obj.__name__ not in sys.modules and _is_extension(obj):
            return _extension, (obj.__name__, obj.__file__)
        if isinstance(obj, types.BuiltinFunctionType) and (library := _library_of(obj)):
            return getattr, (library, obj.__name__)
        if isinstance(obj, torch.library.CustomOpDef):
            if reduced := _by_name(obj, torch_internals.custom_op_body(obj)):
                return reduced
            raise pickle.PicklingError(f"the custom op {obj} is registered in this process only")
        if reduced := _wrapper(obj):
            return _by_name(obj, obj) or reduced
        # A module's own way forgets `module.compile()`, and refuses a parametrization such as weight_norm.
        if isinstance(obj, torch.nn.Module) and (
            is_parametrized(obj) or any(map(torch_internals.compiled_parts, vars(obj).values()))
        ):
            return object.__new__, (type(obj),), vars(obj)
        return super().reducer_override(obj)


def _wrapper(obj: Any) -> tuple[Any, ...] | None:
    """Return how to wrap a function again, for wrappers that hold locks, caches or compiled code."""
    kind = type(obj)
    if kind.__module__.startswith("triton.") and kind.__name__ == "JITFunction":
        names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        return _triton_jit, (obj.fn, {name: getattr(obj, name) for name in names})
    if kind.__module__.startswith("triton.") and kind.__name__ == "InterpretedFunction":
        return _triton_jit, (obj.fn, obj.kwargs)
    if compiled := torch_internals.compiled_parts(obj):
        return torch_internals.compile_again, compiled
    if kind.__name__ == "_lru_cache_wrapper":
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    return None


def _by_name(obj: Any, named: Any) -> tuple[Any, ...] | None:
    home, name = getattr(named, "__module__", None), getattr(named, "__name__", "")
    module = sys.modules.get(home or "__main__")
    return (getattr, (module, name)) if home != "__main__" and getattr(module, name, None) is obj else None


def _triton_jit(fn: Callable[..., Any], options: dict[str, Any]) -> Any:
    import triton

    return triton.jit(fn, **options)


def _cached(fn: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(fn)


def _is_extension(module: types.ModuleType) -> bool:
    return str(vars(module).get("__file__")).endswith(".so")


def _library_of(fn: types.BuiltinFunctionType) -> types.ModuleType | None:
    """Return the extension that defines `fn`, if it was loaded from a path, as cpp_extension does."""
    if not fn.__module__ or fn.__module__ in sys.modules:
        return None
    modules = (obj for obj in gc.get_objects() if type(obj) is types.ModuleType)
    return next(
        (module for module in modules if vars(module).get(fn.__name__) is fn and _is_extension(module)), None
    )


@functools.cache
def _extension(name: str, path: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
