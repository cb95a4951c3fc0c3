"""Judge indices by the values that they select, so that a tie may go either way and a wrong index may not."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.primitives import equal_or_nan, finite
from perfkit.checking.tensors import Tensors
from perfkit.plumbing import torch_internals

# How many rounding errors apart two values may be, and still count as a tie.
_TIE = 3.0
_ALONG_A_DIMENSION = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median"}
_POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3, "adaptive_max_pool2d": 2}


@dataclass(frozen=True)
class Selection:
    """One op's choice of `indices` among `values`, along the dimension `dim` of both."""

    values: Tensor
    indices: Tensor
    dim: int
    ordered: bool = True
    distinct: bool = True  # whether an index may appear only once
    tolerance: Tensor | None = None  # for each of `values`
    position: int = 0  # among the selections that one call of the reference makes

    @property
    def all_tied(self) -> bool:
        """Return whether every choice would be right."""
        return not self._far(self.values, self.values.narrow(self.dim, 0, 1), self.tolerance).any()

    def unexplained(self, got: Tensor) -> Tensor:
        """Return a mask of the indices in `got` that are out of range, repeated, or select other values."""
        assert self.tolerance is not None
        chosen = got.reshape(self.indices.shape).long()
        inside = chosen.clamp(0, self.values.shape[self.dim] - 1)
        wrong, right = inside != chosen, self.indices
        if self.distinct:
            in_order, places = chosen.sort(dim=self.dim, stable=True)
            repeats = in_order.diff(dim=self.dim, prepend=in_order.narrow(self.dim, 0, 1) - 1) == 0
            wrong |= torch.zeros_like(wrong).scatter_(self.dim, places, repeats)
        values = self.values.gather(self.dim, inside)
        if not self.ordered:  # pair the two choices by rank
            right = right.gather(self.dim, self.values.gather(self.dim, right).argsort(self.dim))
            right = right.gather(self.dim, values.argsort(self.dim).argsort(self.dim))
        tolerance = self.tolerance.gather(self.dim, right)
        return (wrong | self._far(values, self.values.gather(self.dim, right), tolerance)).reshape(got.shape)

    def starting_with(self, first: Tensor) -> Tensor:
        """Return the indices with those in `first` at their front, and the others in their order."""
        length, count = self.indices.shape[self.dim], first.shape[self.dim]
        if count == length:
            return first
        places = torch.ones_like(self.indices).cumsum(self.dim)
        ranks = torch.full_like(self.values, 2 * length + 1, dtype=torch.int64)
        ranks.scatter_(self.dim, self.indices, places + count).scatter_(self.dim, first, places)
        return ranks.argsort(self.dim).narrow(self.dim, 0, length)

    @staticmethod
    def _far(a: Tensor, b: Tensor, tolerance: Any) -> Tensor:
        return ~(equal_or_nan(a, b) | ((a - b).abs() <= tolerance))

    def as_source_of(self, result: Tensor) -> "Selection | None":
        """Return this selection cut to `result`, if that is its first indices, reshaped, cast or reordered."""
        length = self.indices.shape[self.dim]
        count, rest = divmod(result.numel() * length, self.indices.numel())
        if rest or not 0 < count <= length or result.device != self.indices.device:
            return None
        first = self.indices.narrow(self.dim, 0, count)
        found = result.reshape(first.shape).long()
        if torch.equal(found, first):
            return replace(self, indices=found)
        if (
            torch.equal(found.sort(self.dim).values, first.sort(self.dim).values)
            and count < self.values.shape[self.dim]
        ):
            return replace(self, indices=found, ordered=False)
        return None


def find_selections(run: Callable[[bool], Tensors], names: list[str], u: float) -> dict[str, Selection]:
    """Return the selection behind each of the integer results in `names` that has one.

    `run(jittered)` calls the reference, on the inputs or on inputs that are off by the roundoff `u`.
    """
    with _Watcher() as watcher:
        results = run(False)
    found = {
        name: source
        for selection in watcher.seen
        for name in names
        if (source := selection.as_source_of(results[name]))
    }
    rounds = 8 if found else 0
    moved = {name: torch.zeros_like(source.values) for name, source in found.items()}
    for _ in range(rounds):
        with _Watcher() as watcher:
            run(True)
        for name, source in found.items():
            for again in watcher.seen[source.position : source.position + 1]:
                if again.values.shape == source.values.shape:
                    moved[name].hypot_(finite(again.values - source.values) / math.sqrt(rounds))
    # Values that rounding does not move, such as integers, tie only when they are equal.
    return {
        name: replace(
            source, tolerance=_TIE * moved[name].maximum(u * finite(source.values).abs()) * (moved[name] > 0)
        )
        for name, source in found.items()
    }


def choosing(fn: Callable[..., Any], choices: Mapping[int, Tensor]) -> Callable[..., Any]:
    """Return `fn`, made to select these indices. Each is keyed by the position of its selection."""

    def chooses(*args: Any) -> Any:
        with _Watcher(choices):
            return fn(*args)

    return chooses


class _Watcher(torch_internals.TorchDispatchMode):
    """Collects the selections that torch's ops make, and replaces those that are in `choices`."""

    def __init__(self, choices: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self._choices = choices or {}
        self.seen: list[Selection] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name not in _ALONG_A_DIMENSION and name not in _POOLS:
            return result
        schema = torch_internals.arguments(op)
        options = {a.name: a.default_value for a in schema} | (kwargs or {})
        options |= {a.name: value for a, value in zip(schema, args, strict=False)}
        # A stable sort promises one order for ties, and `max` with no dimension returns no index.
        if options.get("stable") or not (isinstance(result, tuple) or name.startswith("arg")):
            return result
        values = args[0].detach().to(torch.float64, copy=True)
        returned = result[1] if isinstance(result, tuple) else result
        indices = returned.clone()
        if not indices.numel() or not values.ndim:
            return result
        if name in _POOLS:
            planes = -_POOLS[name]
            made = Selection(values.flatten(planes), indices.flatten(planes), -1, distinct=False)
        elif (dim := options["dim"]) is None:
            made = Selection(values.flatten(), indices.flatten(), 0)
        else:
            indices = indices if indices.ndim == values.ndim else indices.unsqueeze(dim)
            made = Selection(values, indices, dim, ordered=options.get("sorted", True))
        self.seen.append(made := replace(made, position=len(self.seen)))
        if made.position in self._choices:
            chosen = made.starting_with(self._choices[made.position])
            returned.copy_(chosen.reshape(returned.shape))
            if isinstance(result, tuple):
                result[0].copy_(made.values.gather(made.dim, chosen).reshape(returned.shape))
        return result
