"""See the calls of chosen functions while other code runs, with nothing patched.

A model may have imported a function under any name, so replacing it in its module would miss calls. Python's profile
hook sees a Python function by its code, and a torch function mode sees torch's built-in ones.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from perfkit.capture.call import Call, after_autocast, builtin_call, call_of, module_call
from perfkit.op import Function
from perfkit.plumbing import torch_internals

_NAMESPACES = (torch, torch.Tensor, functional, torch.special)


def torch_functions(name: str) -> list[Function]:
    """Return each way to call torch's op of this name: `torch.softmax`, `x.softmax`, `F.softmax` and so on."""
    found = (getattr(namespace, name, None) for namespace in (*_NAMESPACES, torch.ops.aten))
    return [function for function in found if callable(function) and not inspect.isclass(function)]


def uncompiled() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs eagerly, so that its calls can be seen."""
    return torch.compiler.set_stance("force_eager") if torch_internals.has_compiled() else nullcontext()


def _spellings(function: Function) -> list[Function]:
    """Return each way to call the same op if `function` is torch's, and otherwise an empty list."""
    function = getattr(function, "overloadpacket", function)
    family = torch_functions(getattr(function, "__name__", "?"))
    return family if any(function is spelling for spelling in family) else []


class Watcher(TorchFunctionMode):
    """Gives `report` each outermost call, so that a drop-in that falls back on torch's op counts once.

    A module class among `functions` stands for all its instances. A module whose class has a name that `resembles`
    counts too, unless a watched call is made inside it. With `early`, a call is reported before it runs.
    """

    def __init__(
        self,
        functions: Iterable[Function],
        report: Callable[[Call], None],
        resembles: Callable[[str], bool] = lambda name: False,
        early: bool = False,
    ) -> None:
        super().__init__()
        self._report, self._resembles, self._early = report, resembles, early
        self._classes: tuple[type, ...] = ()
        self._lookalike: tuple[types.FrameType, Call] | None = None
        self._builtins: set[int] = set()
        self._python: dict[types.CodeType, list[tuple[Function, bool]]] = {}
        self._forwards: set[types.CodeType] = set()
        self._grad_at_apply = True  # an autograd Function turns it off for its forward
        self._open: tuple[types.FrameType | None, Call] | None = None
        for function in functions:
            if inspect.isclass(function) and issubclass(function, torch.nn.Module):
                self._classes += (function,)
                continue
            family = _spellings(function)
            for spelling in family or [function]:
                self._add(spelling, of_torch=bool(family))

    def _add(self, function: Any, of_torch: bool) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        function = getattr(function, "overloadpacket", function)
        owner = getattr(function, "__self__", None)
        if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function):
            function = owner.forward  # `apply` is the same code for them all
            self._forwards.add(function.__code__)
        elif inspect.isfunction(function):
            function = inspect.unwrap(function)  # a decorator's own code is shared by all that it wraps
        elif isinstance(function, torch.nn.Module):
            function = function.forward
        elif not hasattr(function, "overloads") and not inspect.isroutine(function):
            function = function.__call__
        if hasattr(function, "__code__"):
            self._python.setdefault(function.__code__, []).append((function, of_torch))
        else:
            self._builtins.add(id(function))

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.getprofile()
        if earlier is not None and not callable(earlier):
            raise RuntimeError(
                "capture needs Python's profile hook, which a profiler holds. Run it outside that."
            )
        with self:
            sys.setprofile(self._on_python)
            try:
                yield
            finally:
                sys.setprofile(earlier)

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = set(kinds) <= {torch.Tensor, torch.nn.Parameter}
        if func is functional.multi_head_attention_forward and plain and not self._open:
            with self:  # a mode is off inside the function that it handles, and this one is made of many ops
                return _undispatched(func)(*args, **kwargs)
        if self._open or id(getattr(func, "overloadpacket", func)) not in self._builtins:
            return func(*args, **kwargs)
        self._open, self._lookalike = (None, call := builtin_call(func, args, kwargs)), None
        try:
            if self._early:
                self._report(call)
            result = func(*args, **kwargs)
        finally:
            self._open = None
        self._report(after_autocast(call, result))
        return result

    def _on_python(self, frame: types.FrameType, event: str, result: Any) -> None:
        if event == "return" and (ended := self._open or self._lookalike) and ended[0] is frame:
            call, self._open, self._lookalike = ended[1], None, None
            with torch_internals.DisableTorchFunction():
                self._report(after_autocast(call, result))
        elif event == "c_call" and getattr(result, "__name__", "") == "apply":
            self._grad_at_apply = torch.is_grad_enabled()
        elif event == "call" and not self._open and frame.f_code in self._python:
            recording = self._grad_at_apply if frame.f_code in self._forwards else torch.is_grad_enabled()
            with torch_internals.DisableTorchFunction(), torch.set_grad_enabled(recording):
                calls = (_python_call(frame, *watched) for watched in self._python[frame.f_code])
                self._open = next(((frame, call) for call in calls if call), None)
            if self._open and self._early:
                self._report(self._open[1])
        elif event == "call" and not self._open and frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            watched = isinstance(module, self._classes)
            if isinstance(module, torch.nn.Module) and (watched or self._resembles(type(module).__name__)):
                self._enter_module(frame, module, watched)

    def _enter_module(self, frame: types.FrameType, module: torch.nn.Module, watched: bool) -> None:
        forwards = (
            inspect.unwrap(vars(kind)["forward"]) for kind in type(module).mro() if "forward" in vars(kind)
        )
        forward = next((fn for fn in forwards if getattr(fn, "__code__", None) is frame.f_code), None)
        with torch_internals.DisableTorchFunction():
            if forward and (call := _python_call(frame, types.MethodType(forward, module), False)):
                opened = frame, module_call(module, call)
                self._open, self._lookalike = (opened, None) if watched else (None, opened)


def _python_call(frame: types.FrameType, function: Function, of_torch: bool) -> Call | None:
    """Return the call in `frame`, or None if it is of the same method of another object."""
    variables = frame.f_locals
    if inspect.ismethod(function) and variables.get(frame.f_code.co_varnames[0]) is not function.__self__:
        return None
    given: dict[str, Any] = {}
    positional = 0
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            given |= {f"arg{position}": value for position, value in enumerate(variables[name], len(given))}
            positional = len(given)
        elif not isinstance(variables[name], torch.autograd.function.FunctionCtx):
            given |= variables[name] if parameter.kind is parameter.VAR_KEYWORD else {name: variables[name]}
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    return call_of(given, defaults, of_torch, function, positional)


def _undispatched(function: Any) -> Function:
    """Return a copy of a torch.nn.functional function that runs its own body while a mode is active."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
