"""Run a reference on the meta device, which has shapes and no data, to learn what it would do at any size."""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfkit.checking.modules import substituted
from perfkit.fingerprint import reachable
from perfkit.op import Function
from perfkit.plumbing.torch_internals import TorchDispatchMode, pytree
from perfkit.sweep.passes import weights_of
from perfkit.work.calls import Call, own_values
from perfkit.work.known import KnownValues


class MetaRun(TorchDispatchMode):
    """Holds a function and its arguments on the meta device, and counts the memory that they would take."""

    def __init__(self, fn: Function, args: Sequence[Any]) -> None:
        super().__init__()
        self.fn, self.args = fn, pytree.tree_map_only(Tensor, _on_meta, args)
        self.peak_bytes = self.peak_elements = 0
        self.known: KnownValues | None = None
        self._live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def values(self, x: Tensor) -> Tensor | None:
        """Return what `x` would hold with data, if that is known."""
        return self.known.values(x) if self.known else own_values(x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if pytree.tree_any_only(
            Tensor, lambda x: x.is_meta, given
        ):  # the others are constants of the function
            given = pytree.tree_map_only(Tensor, lambda x: x if x.is_meta else x.to("meta"), given)
        result = func(*given[0], **given[1])
        if self.known:
            self.known.follow(Call(func, args, kwargs or {}, result))
        for x in pytree.tree_leaves(result):
            if isinstance(x, Tensor):
                self._live.setdefault(x.untyped_storage(), x.element_size() // (2 if x.is_complex() else 1))
        sizes = [(storage.nbytes(), width) for storage, width in self._live.items()]
        self.peak_bytes = max(self.peak_bytes, sum(nbytes for nbytes, _ in sizes))
        self.peak_elements = max(self.peak_elements, sum(nbytes // width for nbytes, width in sizes))
        return result


@contextlib.contextmanager
def on_meta(fn: Function, args: Sequence[Any], keep_values: bool = False) -> Iterator[MetaRun]:
    """Yield `fn` and `args` on the meta device. If `fn` needs their data, the block ends there without an error.

    With `keep_values`, masks and indices are also computed for real, and the run's `values` returns them.
    """
    slots = weights_of(fn, args)
    weights = {
        name: nn.Parameter(_on_meta(slot.tensor), slot.tensor.requires_grad) for name, slot in slots.items()
    }
    run = MetaRun(fn, args)
    if keep_values:
        originals = args, [slot.tensor for slot in slots.values()]
        run.known = KnownValues(originals, (run.args, list(weights.values())))
    with (
        contextlib.suppress(Exception),
        torch.compiler.set_stance("force_eager"),
        substituted(slots, dict(weights), {}),
        _NoPointers(),
        run,
    ):
        if any(map(_is_extension, reachable(fn))):
            run.fn = _refuse
        yield run


class _NoPointers(TorchFunctionMode):
    """A meta tensor's address is null, and a launcher such as Triton's would hand that to its kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _refuse() if func is Tensor.data_ptr else func(*args, **kwargs or {})


def _is_extension(obj: Any) -> bool:
    """Say whether this is compiled code from outside torch, which would read the null address unseen."""
    if isinstance(obj, types.ModuleType):
        name, is_compiled = obj.__name__, str(vars(obj).get("__file__")).endswith(".so")
    else:
        name, is_compiled = (
            getattr(obj, "__module__", None) or "torch",
            isinstance(obj, types.BuiltinFunctionType),
        )
    return is_compiled and name.partition(".")[0] not in {"torch", *sys.stdlib_module_names}


def _refuse(*_: Any) -> Any:
    raise NotImplementedError("A kernel cannot run on the meta device.")


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=x.requires_grad
    )
