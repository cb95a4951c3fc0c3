"""Record the ops of a computation as steps between buffers. The record holds no activation alive."""

import re
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.plumbing.torch_internals import OpOverload, TorchDispatchMode
from perfkit.work import products
from perfkit.work.calls import Call, Values, dense_tensors, own_values
from perfkit.work.masks import Left, Mask, left_by, mask_of
from perfkit.work.regions import Region, region_of

_COPIES = {"_to_copy", "clone", "copy_", "repeat", "cat", "stack"}
_ORDERINGS = {"gt", "ge", "lt", "le"}
# For these, a forward pass could keep one bit of each element.
_SIGN_TESTS = re.compile(r"(threshold|leaky_relu|hardtanh|max_pool\w+)_backward|[gl][te]|eq|ne|sgn|sign")


class Watcher(TorchDispatchMode):
    """Runs each op, and hands the call to `record`."""

    supports_higher_order_operators = True

    def __init__(self, values: Values = own_values) -> None:
        super().__init__()
        self.values = values
        self.saw_whole_programs = False  # torch.cond, flex_attention and their like, whose ops are hidden

    def record(self, call: Call) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self.saw_whole_programs = True
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and func.overloadpacket not in products.flop_registry:
            with self:  # in inference mode, `linear` arrives whole, and only `addmm` has a formula
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if not func.is_view and not (call := Call(func, args, kwargs, result, self.values)).is_view:
            self.record(call)
        return result


@dataclass(eq=False)
class Buffer:
    """A storage, and what is known of where its values came from."""

    nbytes: int
    device: torch.device  # where to count its regions
    precision: torch.dtype  # the narrowest dtype that its values have passed through
    is_set: bool = True  # false for what `torch.empty` returned, until an op writes it
    from_product: bool = False
    is_data: bool = False  # it cannot be a mask that a kernel knows beforehand
    # Buffers that are computed from each other element by element share their masks, and have one root.
    parent: "Buffer | None" = None

    @property
    def root(self) -> "Buffer":
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root


class Access(NamedTuple):
    buffer: Buffer
    region: Region
    share: float = 1.0  # of the region, at the least


@dataclass(frozen=True, eq=False)
class Step:
    """One op. If it is `proportional`, a part of its result needs only as large a part of its work."""

    reads: list[Access]
    writes: list[Access]
    proportional: bool
    flops: int = 0
    rate: str = ""  # as `Limits` names it
    matrices: list[Buffer] = field(default_factory=list)  # a plain product's factors and result
    repeats: float = 1.0  # as `Call` has it
    by_row: bool = False  # each row of its result needs only that row of its arguments


class Trace(Watcher):
    """Holds the steps of whatever runs inside it."""

    def __init__(self, values: Values = own_values) -> None:
        super().__init__(values)
        self.steps: list[Step] = []
        self._in_backward = False
        self.missed_a_mask = False
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._masks: list[tuple[Buffer, torch.Size, Tensor]] = []

    def buffer(self, x: Tensor) -> Buffer:
        if (storage := x.untyped_storage()) not in self._buffers:
            device = torch.device("cpu") if x.is_meta else x.device
            self._buffers[storage] = Buffer(storage.nbytes(), device, x.dtype)
        return self._buffers[storage]

    def accesses(self, tree: Any) -> list[Access]:
        """Return an access to the whole of each tensor in `tree`."""
        return [Access(self.buffer(x), region_of(x)) for x in dense_tensors(tree)]

    def start_backward(self, upstream: list[Tensor]) -> list[Step]:
        """Return the forward pass's steps, and start a new list."""
        for access in self.accesses(upstream):
            access.buffer.is_data = True
        forward, self.steps, self._in_backward = self.steps, [], True
        return forward

    def masked(self) -> dict[Buffer, Left]:
        """Return what the masks leave of each root's buffers."""
        groups: dict[tuple[Buffer, torch.Size], list[Tensor]] = defaultdict(list)
        for buffer, shape, kept in self._masks:
            groups[buffer.root, shape].append(kept)
        left: dict[Buffer, Left] = {}
        for (root, _), masks in groups.items():
            left[root] = min(left.get(root, Left()), left_by(masks))
        return left

    def record(self, call: Call) -> None:
        flops = products.flops_of(call)
        results = [*call.created, *(part.tensor for part in call.overwritten)]
        writes = self.accesses(call.created)
        for access in writes:
            access.buffer.nbytes = access.region.nbytes
        writes += [Access(self.buffer(part.tensor), part.region) for part in call.overwritten]
        mask = mask_of(call, lambda x: self.buffer(x).is_data) if results else None
        parts = [(part, self._share(call, part.tensor, mask)) for part in call.reads()]
        reads = [Access(self.buffer(x), region, share * more) for (x, region, share), more in parts]
        inputs = [part.tensor for part, _ in parts]

        factors = products.factors(call) if flops else []
        precision = max(map(self._precision, factors), key=lambda dtype: dtype.itemsize, default=None)
        for x in results:
            self._derive(call, x, inputs, precision)
            if not flops and x.dtype != torch.bool:
                self._link(x, [y for y in inputs if not (mask and y is mask.source)])
        if mask and mask.kept is not None:
            hidden = mask.operand if "loss" in call.name else results[0]
            self._masks.append((self.buffer(hidden), hidden.shape, mask.kept))
        elif mask and self.buffer(mask.operand).from_product:
            self.missed_a_mask = True

        is_plain = bool(flops) and "mm" in call.name
        matrices = [self.buffer(x) for x in [*factors, *results[:1]]] if is_plain else []
        # Autograd undoes each `out[i] = x` with a whole copy, and each of those copies gives a different part.
        is_copy = call.name in _COPIES and not (self._in_backward and call.name == "copy_")
        repeats = call.repeats
        proportional = is_plain or is_copy or bool(repeats) or torch.Tag.pointwise in call.func.tags
        by_row = call.name.startswith("_log_softmax") and call.named["dim"] in (-1, results[0].dim() - 1)
        rate = products.rate_name(call, precision) if precision else ""
        self.steps.append(Step(reads, writes, proportional, flops, rate, matrices, repeats or 1.0, by_row))

    def _share(self, call: Call, x: Tensor, mask: Mask | None) -> float:
        """Return the share of `x` that a kernel could not do without. It may know a mask on scores by heart."""
        if products.is_attention(call):
            if x is call.named["key"] or x is call.named["value"]:
                return products.attended(call).columns
            return float(x is not products.attention_mask(call) or products.attended(call).elements == 1)
        if mask and self.buffer(mask.operand).from_product:
            return float(x is not mask.source)
        if mask and x is mask.operand and mask.kept is not None:
            return left_by([mask.kept]).elements
        if self._in_backward and _SIGN_TESTS.fullmatch(call.name) and x is not call.named.get("grad_output"):
            return 1 / (8 * x.itemsize)
        return 1.0

    def _precision(self, x: Tensor) -> torch.dtype:
        return x.dtype if x.is_complex() else products.narrowest([x.dtype, self.buffer(x).precision])

    def _derive(self, call: Call, x: Tensor, inputs: list[Tensor], product: torch.dtype | None) -> None:
        """Pass what is known of `inputs` on to the result `x`. A small input, such as a scale, sets no precision."""
        buffer, sources = self.buffer(x), [self.buffer(y) for y in inputs]
        most = max(map(torch.numel, inputs), default=0)
        largest = [self._precision(y) for y in inputs if y.numel() == most]
        buffer.precision = products.narrowest([x.dtype, *([product] if product else largest)])
        buffer.is_set = "empty" not in call.name
        buffer.from_product |= bool(product) or any(source.from_product for source in sources)
        buffer.is_data |= (
            buffer.from_product
            or any(source.is_data for source in sources)
            or torch.Tag.nondeterministic_seeded in call.func.tags
            or (call.name in _ORDERINGS and inputs[0].is_floating_point())
        )

    def _link(self, x: Tensor, inputs: list[Tensor]) -> None:
        for y in inputs:
            if y.numel() == x.numel() and y.dtype != torch.bool:
                ours, theirs = self.buffer(x).root, self.buffer(y).root
                if ours is not theirs:
                    ours.parent = theirs
