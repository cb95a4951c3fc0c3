"""One call of a torch op, and which elements of its arguments it reads and writes."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.checking.primitives import is_dense
from perfkit.checking.tensors import unexpanded
from perfkit.plumbing.torch_internals import OpOverload, arguments, pytree
from perfkit.work.regions import Index, Region, region_of

Values = Callable[[Tensor], Tensor | None]  # returns a tensor's values, or None if it has none

_GATHERS = {"embedding": "weight", "_embedding_bag": "weight", "_embedding_bag_forward_only": "weight"}
_GATHERS |= dict.fromkeys(["index", "_unsafe_index", "index_select", "gather", "take"], "self")
_GATHERS |= dict.fromkeys(["masked_select", "nll_loss_forward"], "self")
_SCATTER = re.compile(r"_?index_(put|put_impl|copy|fill|add|reduce)_?|scatter(_add|_reduce)?_?|masked_\w+_")
# These take only the shape of `self`, or replace all of it.
_IGNORES_SELF = re.compile(
    r"\w+_like|new_\w+|(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_|_foreach_(copy|zero)_"
    r"|(\w*pool|\w+_pad|nll_loss)\w*_backward"
)
# These sample their first argument. Each element of the result needs no more than this many of its elements.
_TAPS = dict.fromkeys(["constant_pad_nd", "diagonal_copy", *(f"upsample_nearest{n}d" for n in "123")], 1)
_TAPS |= {"upsample_linear1d": 2, "upsample_bilinear2d": 4, "upsample_trilinear3d": 8}
_TAPS |= {"upsample_bicubic2d": 16, "grid_sampler_2d": 4, "cudnn_grid_sampler": 4, "grid_sampler_3d": 8}


class Part(NamedTuple):
    """The region of a tensor that a call touches. Of that region, it needs at least `share`."""

    tensor: Tensor
    region: Region
    share: float = 1.0


def own_values(x: Tensor) -> Tensor | None:
    return None if x.is_meta else x


def dense_tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if type(x) in (Tensor, torch.nn.Parameter) and is_dense(x)]


@dataclass(frozen=True)
class Call:
    """A call that has returned, as a dispatch mode sees it."""

    func: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    values: Values = own_values

    @property
    def name(self) -> str:
        return str(self.func.overloadpacket.__name__)

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """The arguments that were given, by their names in the op's schema."""
        return dict(zip((arg.name for arg in arguments(self.func)), self.args, strict=False), **self.kwargs)

    @functools.cached_property
    def created(self) -> list[Tensor]:
        """The results that are not views of an argument."""
        given = {x.untyped_storage() for x in dense_tensors(self.named)}
        return [x for x in dense_tensors(self.result) if x.untyped_storage() not in given]

    @property
    def written_names(self) -> list[str]:
        """The names of the arguments that the call writes."""
        if torch.Tag.inplace_view in self.func.tags:
            return []
        names = [arg.name for arg in arguments(self.func) if arg.alias_info and arg.alias_info.is_write]
        if self.name.startswith("_fused_") and self.named.get("grad_scale") is None:
            names = [name for name in names if name != "grads"]  # an optimizer writes them only to unscale
        return names

    @functools.cached_property
    def overwritten(self) -> list[Part]:
        """The parts of those arguments that it writes."""
        names = self.written_names
        if names == ["self"] and self._is_scatter:
            return [self._picked]
        return [Part(x, region_of(x)) for name in names for x in dense_tensors(self.named.get(name))]

    @property
    def is_view(self) -> bool:
        return bool(dense_tensors(self.result)) and not (self.created or self.overwritten)

    @property
    def repeats(self) -> float | None:
        """How many times over a gather's result holds what it picked. It is None for any other call."""
        if self.name not in _GATHERS or re.search("bag|loss", self.name) or not self._is_dense:
            return None
        return max(1.0, int(self.result.nbytes) / (self._picked.region.nbytes or 1))

    def reads(self) -> Iterator[Part]:
        """Yield the parts of its arguments that the call reads."""
        unread = {arg.name for arg in arguments(self.func) if arg.is_out}
        if _IGNORES_SELF.fullmatch(self.name) or ("mm" in self.name and self.named.get("beta") == 0):
            unread.add("self")
        if self.name == "convolution_backward":
            wanted = zip(("weight", "input"), self.named["output_mask"], strict=False)
            unread |= {name for name, is_wanted in wanted if not is_wanted}
        for name, value in self.named.items():
            if name == _GATHERS.get(self.name) and self._is_dense:
                yield self._picked
            elif name == "self" and self._is_scatter:
                yield from self._scatter_reads()
            elif name not in unread:
                yield from (Part(x, region_of(x), self._share(name)) for x in dense_tensors(value))

    @property
    def _is_dense(self) -> bool:
        tensors = [x for x in pytree.tree_leaves(self.named) if isinstance(x, Tensor)]
        return len(dense_tensors(tensors)) == len(tensors)

    @property
    def _is_scatter(self) -> bool:
        return bool(_SCATTER.fullmatch(self.name)) and self._is_dense

    def _share(self, name: str) -> float:
        named = self.named
        if name not in ("self", "input") or not self._is_dense:
            return 1.0
        if self.name in _TAPS:
            return min(1.0, _TAPS[self.name] * int(self.result.numel()) / (named[name].numel() or 1))
        if self.name == "trace":
            return 1 / max(1, *named[name].shape)
        if self.name in ("slice_scatter", "select_scatter"):
            return 1 - int(named["src"].numel()) / int(named[name].numel() or 1)
        if self.name in ("convolution", "convolution_backward") and not named["transposed"]:
            window = named["weight"].shape[2:]
        elif re.fullmatch(r"(max|avg)_pool\dd(_with_indices)?", self.name):
            window = named["kernel_size"]
        else:
            return 1.0
        windows = zip(window, named.get("stride", ()), strict=False)
        return math.prod(min(1.0, size / stride) for size, stride in windows)  # a long stride skips pixels

    def _scatter_reads(self) -> Iterator[Part]:
        x, picked = self.named["self"], self._picked
        adds = re.search("add|reduce", self.name) or self.named.get("accumulate") or "reduce" in self.named
        if not self.overwritten:  # it returns a copy
            whole = region_of(x)
            yield Part(x, whole, 1.0 if adds else 1 - picked.region.nbytes / (whole.nbytes or 1))
        elif adds:
            yield picked

    @functools.cached_property
    def _picked(self) -> Part:
        """The part of its table that a gather reads, or that a scatter writes."""
        named = self.named
        x = named[_GATHERS.get(self.name, "self")]
        if not x.dim() or (self.name == "take" and not x.is_contiguous()):
            return Part(x, region_of(x))
        if self.name == "take":
            return Part(x, region_of(x.view(-1), {0: self.values(named["index"])}))
        if "embedding" in self.name:
            return Part(x, region_of(x, {0: self.values(named["indices"])}))
        if "indices" in named:
            return Part(x, region_of(x, self._advanced(named["indices"])))
        if "mask" in named:
            shape = torch.broadcast_shapes(x.shape, named["mask"].shape)
            return Part(x, region_of(x.expand(shape), self._masked(named["mask"], shape)))
        if "target" in named:
            return self._along(x, x.dim() - 1, named["target"][..., None])
        if self.name.startswith("index"):
            return Part(x, region_of(x, {named["dim"] % x.dim(): self.values(named["index"])}))
        return self._along(x, named["dim"] % x.dim(), named["index"])

    def _advanced(self, indices: Sequence[Tensor | None]) -> Index:
        """Return the index of `x[indices]`. A bool tensor stands for as many dimensions as it has."""
        index: dict[int, Tensor | None] = {}
        dim = 0
        for given in indices:
            is_mask = given is not None and given.dtype in (torch.bool, torch.uint8)
            count = given.dim() if given is not None and is_mask else 1
            if given is not None:
                at = self.values(given)
                found = [at] * count if at is None or not is_mask else at.nonzero().unbind(1)
                index |= dict(enumerate(found, dim))
            dim += count
        return index

    def _masked(self, mask: Tensor, shape: Sequence[int]) -> Index:
        mask = unexpanded(mask.expand(shape))
        index = self._advanced([mask])
        return {dim: at for dim, at in index.items() if mask.shape[dim] > 1 or mask.numel() == 1}

    def _along(self, x: Tensor, dim: int, given: Tensor) -> Part:
        """Return the part that `torch.gather` reads. Where the index is broadcast, whole rows are picked."""
        if given.dim() != x.dim():
            return Part(x, region_of(x, {dim: self.values(given)}))
        sizes = [x.shape[d] if d == dim else size for d, size in enumerate(given.shape)]
        at = self.values(unexpanded(given))
        index = {dim: at}
        for d, size in enumerate(() if at is None else at.shape):
            if at is not None and d != dim and size > 1:
                index[d] = torch.arange(size, device=at.device).view(size, *[1] * (x.dim() - d - 1))
        return Part(x, region_of(x.as_strided(sizes, x.stride()), index))
