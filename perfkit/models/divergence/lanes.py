"""Run a model a step at a time, from one module's edge to the next.

A forward cannot be paused from a hook, so each run has a thread. Only one thread runs at a time.
"""

import contextvars
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.checking.tensors import unexpanded
from perfkit.models.divergence.backend import autocast_dtype
from perfkit.models.divergence.rounding import Arithmetic, is_plain
from perfkit.plumbing import torch_internals

ROOT = "(model)"
_here = threading.local()


@dataclass(frozen=True)
class Edge:
    """A module is about to run, and `value` is its (args, kwargs); or it has run, and `value` is its result."""

    name: str
    entering: bool
    value: Any
    autocast: torch.dtype | None

    @property
    def key(self) -> tuple[str, bool]:
        return self.name, self.entering

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_in(self.value)


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, by their paths."""
    if isinstance(value, Tensor):
        return {path: value} if is_plain(value) else {}
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
    items = value.items() if isinstance(value, Mapping) else ()
    return {at: each for key, item in items for at, each in tensors_in(item, f"{path}[{key!r}]").items()}


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The submodules by name, but not those inside compiled code, which a hook would cut up."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if (
            name
            and torch_internals.COMPILED_CHILD not in name.split(".")
            and not isinstance(module, torch.jit.ScriptModule)
        ):
            found[name] = module
    return found


def twin(module: nn.Module, made: dict[int, nn.Module] | None = None) -> nn.Module:
    """A copy that shares the parameters, and has its own buffers and attributes."""
    made = {} if made is None else made
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) not in made:
        copy = made[id(module)] = object.__new__(type(module))
        for key, value in vars(module).items():
            if isinstance(value, types.MethodType) and value.__self__ is module:
                value = types.MethodType(value.__func__, copy)
            vars(copy)[key] = value.copy() if isinstance(value, dict | list | set) else value
        torch_internals.replace_members(copy, Tensor.clone, lambda child: twin(child, made))
    return made[id(module)]


@contextmanager
def hooked(layers: dict[str, nn.Module]) -> Iterator[None]:
    """Let the lanes that were given these `layers` stop at them, and at their twins."""

    @torch.compiler.disable
    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (lane := getattr(_here, "lane", None)) and lane.layers is layers and name in lane.stops:
            lane.pause(name, True, (args, kwargs))
            # A block may add to a list or a key-value cache that it is given, so such a one runs only once.
            if lane.leaves is not None and (
                name in lane.leaves or _holds_no_state((*args, *kwargs.values()))
            ):
                _decoy(module, args, kwargs)

    @torch.compiler.disable
    def leave(name: str, module: nn.Module, args: Any, result: Any) -> None:
        if (lane := getattr(_here, "lane", None)) and lane.layers is layers and name in lane.stops:
            lane.pause(name, False, result)

    with ExitStack() as hooks:
        for name, module in layers.items():
            # Outside any hooks of the user's, so that what those do counts as the layer's work.
            before = functools.partial(enter, name)
            hooks.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
        yield


def _holds_no_state(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_holds_no_state, value))
    return value is None or isinstance(value, Tensor | int | float | str | torch.dtype | torch.device)


def _decoy(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Call a layer with other values at the same addresses, which an allocator would give only by chance."""
    lane, _here.lane = _here.lane, None
    precision, lane.arithmetic.precision = lane.arithmetic.precision, None
    tensors = [unexpanded(each).data for each in tensors_in((args, kwargs)).values() if each.dim()]
    kept = [each.clone() for each in tensors]
    try:
        for each in tensors[:1]:
            each.copy_(each.roll(1, -1) / 2 if each.is_floating_point() else each.roll(1, -1))
        module(*args, **kwargs)
    finally:
        for each, values in zip(tensors, kept, strict=True):
            each.copy_(values)
        _here.lane, lane.arithmetic.precision = lane, precision


class _Stop(BaseException):
    """Unwinds a forward that is no longer wanted, past any `except Exception` in it."""


@functools.cache
def _thread(role: str) -> ThreadPoolExecutor:
    """Kept between runs, since cuDNN keeps its plans by thread."""
    return ThreadPoolExecutor(1, f"perfkit-{role}")


os.register_at_fork(after_in_child=_thread.cache_clear)  # a child has the pools, but not their threads


@dataclass(eq=False)
class Lane:
    """One run of a model. As a context manager it starts paused, and `step` runs it to its next edge."""

    role: str  # lanes that are open together need different roles
    model: nn.Module
    args: tuple[Any, ...]
    layers: dict[str, nn.Module]
    stops: Collection[str]
    device: torch.device
    casting: Callable[[], AbstractContextManager[Any]] = nullcontext
    # The innermost layers, for a run that calls each layer with a decoy first.
    leaves: Collection[str] | None = None

    def __enter__(self) -> "Lane":
        self.arithmetic = Arithmetic()
        self._go: SimpleQueue[bool] = SimpleQueue()
        self._edges: SimpleQueue[Edge | BaseException] = SimpleQueue()
        self._inside: list[str] = []
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        self._done = _thread(self.role).submit(contextvars.copy_context().run, self._run, stream)
        try:
            self._wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._go.put(False)
        self._done.result()

    def step(self) -> Edge:
        self.arithmetic.ran.clear()
        self._go.put(True)
        return self._wait()

    def __iter__(self) -> Iterator[Edge]:
        while True:
            yield (edge := self.step())
            if edge.name == ROOT:
                return

    def pause(self, name: str, entering: bool, value: Any) -> None:
        self._edges.put(Edge(name, entering, value, autocast_dtype(self.device)))
        if not self._go.get():
            raise _Stop
        self._inside = [*self._inside, name] if entering else self._inside[:-1]

    def _wait(self) -> Edge:
        edge = self._edges.get()
        if isinstance(edge, BaseException):
            where = self._inside[-1] if self._inside else ROOT
            edge.add_note(f"This came from the {self.role}, in {where}.")
            raise edge
        return edge

    def _run(self, stream: Any) -> None:
        _here.lane = self
        with ExitStack() as settings:
            try:
                if stream is not None:
                    torch.cuda.set_device(self.device)
                    torch.cuda.set_stream(stream)
                    torch.cuda.synchronize()  # gives this thread the CUDA context, which cuBLAS expects
                for setting in (torch.no_grad(), self.casting(), self.arithmetic):
                    settings.enter_context(setting)
                self.pause(ROOT, True, (self.args, {}))
                self.pause(ROOT, False, self.model(*self.args))
            except _Stop:
                pass
            except BaseException as error:
                self._edges.put(error)
                # torch keeps one flag for the dispatch modes of all threads, so they must end in order.
                self._go.get()
            finally:
                _here.lane = None
