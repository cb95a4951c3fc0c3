"""Find which numbers of a case are sizes, and resize it. It runs the Op on the meta device, which holds no data."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perfkit.cases import Case, describe
from perfkit.checking.primitives import flatten
from perfkit.checking.settings import seeded
from perfkit.op import Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.sweep.axes import followers, moved, numbers
from perfkit.sweep.meta import on_meta
from perfkit.sweep.size import SizeGuard

Size = tuple[str, ...]  # the slots of a case that must move together, such as ("a[1]", "b[0]") in a matmul
_META, _CPU = torch.device("meta"), torch.device("cpu")


def tensors_in(value: Any, name: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested arguments or results, under paths such as `args[0]`."""
    return {path: leaf for path, leaf in flatten(value, name).items() if isinstance(leaf, Tensor)}


def is_index(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)


class Trace(TorchFunctionMode):
    """The shapes of one case, and what the reference does that decides which inputs are fair."""

    def __init__(self, op: Op, case: Case, dtype: str) -> None:
        super().__init__()
        self.args: Sequence[Any] = ()
        self.outputs: dict[str, Tensor] | None = None  # None if the reference raised an error
        self.elements = 0  # of the largest argument, intermediate or result
        self.ignored: set[int] = set()  # the indices that it treats as padding
        self.scatters = False  # whether it overwrites by index, which leaves a repeated index undefined
        self._called: set[str] = set()
        with contextlib.suppress(Exception), seeded(_CPU, 0), warnings.catch_warnings(action="ignore"):
            self.args = _without_data(op, case, dtype)
            self.elements = max((x.numel() for x in self.tensors.values()), default=0)
            with on_meta(op.reference, self.args) as meta, torch.no_grad(), _META, self:
                self.outputs = tensors_in(meta.fn(*meta.args), "output")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_in(self.args, "args")

    @property
    def is_attention(self) -> bool:
        """Whether the reference has both a matrix product and a softmax."""
        parts = [{"matmul", "bmm", "baddbmm", "einsum"}, {"softmax", "logsumexp"}]
        return all(self._called & {*part, "scaled_dot_product_attention"} for part in parts)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {path: x.shape for path, x in (self.tensors | (self.outputs or {})).items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if "ignore_index" in kwargs or kwargs.get("padding_idx") is not None:
            self.ignored.add(kwargs.get("ignore_index", kwargs.get("padding_idx")))
        elif len(args) == 2 and is_index(args[0]) and type(bound := args[1]) is int:
            self.ignored |= {bound} if name in ("eq", "ne") else set()
            self.ignored |= {-1} if (name, bound) in (("ge", 0), ("lt", 0), ("gt", -1)) else set()
        if re.fullmatch("setitem|scatter|index_copy|index_put", name) and isinstance(args[-1], Tensor):
            self.scatters |= not kwargs.get("accumulate") and any(
                map(is_index, tensors_in(args[1:]).values())
            )
        self._called.add(name)
        result = func(*args, **kwargs)
        self.elements = max([self.elements, *(x.numel() for x in tensors_in(result).values())])
        return result


def _without_data(op: Op, case: Case, dtype: str) -> Sequence[Any]:
    with on_meta(op.inputs, ()) as meta, _META:
        if meta.fn is op.inputs:  # or else it calls compiled code
            return op.make(case, dtype, _META)
    with SizeGuard():  # `inputs` may read values, or make a generator
        return pytree.tree_map_only(Tensor, lambda x: x.to(_META), op.make(case, dtype, _CPU))


class Sizes:
    """The sizes of one case: the whole numbers in it that decide the shape of an argument or a result."""

    def __init__(self, op: Op, case: Case, dtype: str) -> None:
        self._op, self._dtype = op, dtype
        self._traces: dict[str, Trace] = {}
        self.own = self.trace(case)
        self.all: list[Size] = []
        self._inner: set[Size] = set()  # those that set the length of a row
        values = {slot: n for slot, n in numbers(case).items() if type(n) is int and n > 0}
        for slot, n in values.items():
            if any(slot in size for size in self.all):
                continue
            equal = [other for other in values if values[other] == n]
            likely = [other for other in equal if other in (slot, *followers(case, slot))]
            for size in dict.fromkeys([tuple(likely), tuple(equal)]):
                doubled = self.trace(moved(case, size, 2 * n))
                if self.works(doubled) and doubled.shapes != self.own.shapes:
                    self.all.append(size)
                    pairs = zip(self.own.tensors.values(), doubled.tensors.values(), strict=False)
                    if any(x.ndim > 1 and x.shape[-1:] != y.shape[-1:] for x, y in pairs):
                        self._inner.add(size)
                    break

    def trace(self, case: Case) -> Trace:
        if (key := describe(case)) not in self._traces:
            self._traces[key] = Trace(self._op, case, self._dtype)
        return self._traces[key]

    def works(self, trace: Trace) -> bool:
        """Say whether a case looks valid. Some references never run on the meta device, and then a sweep decides."""
        return bool(trace.args) and (trace.outputs is not None or self.own.outputs is None)

    def fitted(self, case: Case, most: int, keep: Size = (), least: int = 1) -> Case:
        """Halve sizes until no tensor has over `most` elements. Rows stay long, since more bugs hide in a long row."""
        trace = self.trace(case)
        for inner, floor in [(False, 64), (True, 4096), (False, 4), (True, 64), (False, 1), (True, 1)]:
            floor = max(floor, least)
            for size in self.all:
                if size == keep or (size in self._inner) != inner:
                    continue
                while trace.elements > most and (n := numbers(case)[size[0]]) > floor:
                    step = min(n & -n, floor)  # a kernel may need a multiple of its tile
                    smaller = moved(case, size, max(floor, n // 2 // step * step))
                    if not self.works(halved := self.trace(smaller)) or halved.elements > trace.elements:
                        break
                    case, trace = smaller, halved
        return case
