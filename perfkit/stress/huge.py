"""Try a kernel on over 2³¹ elements, where no float64 reference fits.

A small case is repeated along one size. If each copy is computed on its own, as the rows of a softmax are, then the
last copy of the result must equal the small case's, and the ordinary check can judge that.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from perfkit.cases import Case
from perfkit.checking.primitives import flatten
from perfkit.op import Function, Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.stress.changes import CONTROL, ONCE, derived
from perfkit.stress.sizes import Sizes, Trace, tensors_in
from perfkit.sweep.axes import moved, numbers

ELEMENTS = 2**31
# The CPU has no clean out-of-memory error, and the emulator would take hours.
DEVICES = ("cuda",)


def repetitions(sizes: Sizes, case: Case) -> Iterator[tuple[dict[str, int], int, bool]]:
    """Yield each way to repeat a case: the dimension of each tensor, the copies, and whether values can be compared."""
    small, reduced = sizes.trace(case), []
    for size in sizes.all:
        large = sizes.trace(moved(case, size, 2 * numbers(case)[size[0]]))
        if not sizes.works(large) or _numbers(large) != _numbers(small):
            continue
        dims = {
            path: [dim for dim, n in enumerate(shape) if large.shapes[path][dim] != n]
            for path, shape in small.shapes.items()
            if large.shapes[path] != shape
        }
        doubles = all(large.shapes[path].numel() == 2 * small.shapes[path].numel() for path in dims)
        if doubles and dims.keys() & small.tensors.keys():
            copies = ELEMENTS // max(small.shapes[path].numel() for path in dims) + 2
            way = {path: dim for path, (dim,) in dims.items()}, copies
            if small.outputs is not None and small.outputs.keys() <= dims.keys():
                yield *way, True
            reduced.append(way)
    yield from ((*way, False) for way in reduced[:1])


def _numbers(trace: Trace) -> list[Any]:
    return [leaf for leaf in flatten(trace.args).values() if isinstance(leaf, int | float)]


def derived_at_scale(
    source: Op | Callable[[], Op], dims: Mapping[str, int], copies: int, compare: bool
) -> Op:
    """Return an Op whose peers are the variants at scale. The control shows if the reference allows the repetition."""
    op = derived(source)
    peers = {ONCE.format(name): at_scale(fn, dims, copies, compare) for name, fn in op.variants.items()}
    return dataclasses.replace(op, peers=peers | {CONTROL: at_scale(op.functions[CONTROL], dims, 3, compare)})


def at_scale(fn: Function, dims: Mapping[str, int], copies: int, compare: bool = True) -> Function:
    """Return a function that calls `fn` on `copies` times its arguments, and returns the last copy of each result.

    `dims` has the dimension along which each tensor is repeated, under a path such as `args[0]` or `output`.
    Without `compare`, the large call is made only to see whether it faults, and the result is a small call's.
    """

    def last(x: Tensor, dim: int) -> Tensor:
        length = x.shape[dim] // copies
        return x.narrow(dim, x.shape[dim] - length, length)

    def repeated(x: Tensor, dim: int) -> Tensor:
        # The other copies are reversed, so that an index which wraps into one of them reads other values.
        large = x.detach().flip(dim).repeat([copies if d == dim else 1 for d in range(x.ndim)])
        last(large, dim).copy_(x)
        return large

    def mapped(step: Callable[[Tensor, int], Tensor], tree: Any, name: str) -> Any:
        new = {id(x): step(x, dims[path]) for path, x in tensors_in(tree, name).items() if path in dims}
        return pytree.tree_map_only(Tensor, lambda x: new.get(id(x), x), tree)

    @functools.wraps(fn, updated=())
    def call(*args: Any) -> Any:
        large = mapped(repeated, args if compare else pytree.tree_map_only(Tensor, torch.clone, args), "args")
        results = fn(*large)
        if compare:
            for x, written in zip(
                tensors_in(args).values(), tensors_in(mapped(last, large, "args")).values(), strict=True
            ):
                if not torch.equal(x, written):  # by a kernel that works in place
                    x.copy_(written)
            return mapped(lambda x, dim: last(x, dim).clone(), results, "output")
        if live := [x for x in tensors_in(results).values() if x.requires_grad]:
            leaves = [x for x in tensors_in(large).values() if x.requires_grad]
            torch.autograd.grad(live, leaves, list(map(torch.ones_like, live)), allow_unused=True)
        return fn(*args)

    return call
