"""Parts of a storage, and how many distinct bytes several of them hold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# The positions that are picked along each of some dimensions. They are None where their values are not known.
Index = Mapping[int, Tensor | None]
_CHUNK = 2**26  # a sum of bools takes 8 bytes for each


@dataclass(frozen=True)
class Region:
    """A strided block of elements, which is repeated at each of `starts` if an index picked it."""

    itemsize: int
    offset: int  # in elements, as `dims` and `starts` are
    dims: tuple[tuple[int, int], ...]  # sizes and strides
    span: int  # from the first element of the tensor to its last
    starts: Tensor | None = None

    @property
    def nbytes(self) -> int:
        blocks = 1 if self.starts is None else len(self.starts)
        return self.itemsize * min(self.span, blocks * math.prod(size for size, _ in self.dims))


def region_of(x: Tensor, index: Index | None = None) -> Region:
    """Return the elements of `x` that `index` picks, or all of them. An unknown index picks one position."""
    index = index if index and x.dim() and x.numel() else {}
    layout = list(zip(x.shape, x.stride(), strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in layout) if x.numel() else 0
    dims = sorted(pair for dim, pair in enumerate(layout) if dim not in index and pair[0] > 1 and pair[1])
    steps = [at.long() % x.shape[dim] * x.stride(dim) for dim, at in index.items() if at is not None]
    starts = torch.unique(sum(step.to(steps[0].device) for step in steps)) if steps else None
    return Region(x.itemsize, int(x.storage_offset()), tuple(dims), span, starts)


def distinct_bytes(regions: Iterable[Region], device: torch.device) -> int:
    """Return the size of the union of regions of one storage."""
    return bytes_read_first(((region, True) for region in regions), device)


def bytes_read_first(accesses: Iterable[tuple[Region, bool]], device: torch.device) -> int:
    """Count the bytes that are read before they are written. Each access is a region, and whether it is a read."""
    first: dict[object, tuple[Region, bool]] = {}
    for region, is_read in accesses:
        if region.nbytes:
            first.setdefault(region if region.starts is None else id(region), (region, is_read))
    ordered = list(first.values())
    while ordered and not ordered[-1][1]:
        ordered.pop()
    if len(ordered) <= 1:
        return sum(region.nbytes for region, _ in ordered)
    low = min(region.offset * region.itemsize for region, _ in ordered)
    high = max((region.offset + region.span) * region.itemsize for region, _ in ordered)
    if all(is_read for _, is_read in ordered) and any(region.nbytes == high - low for region, _ in ordered):
        return high - low
    unit = min(region.itemsize for region, _ in ordered)
    marks = torch.zeros((high - low) // unit, dtype=torch.bool, device=device)
    for region, is_read in reversed(ordered):  # so that a byte's first access is the one that stays
        _mark(marks[(region.offset * region.itemsize - low) // unit :], region, unit, is_read)
    return unit * sum(int(chunk.sum()) for chunk in marks.split(_CHUNK))


def _mark(marks: Tensor, region: Region, unit: int, value: bool) -> None:
    width = region.itemsize // unit
    sizes = [*(size for size, _ in region.dims), width]
    strides = [*(stride * width for _, stride in region.dims), 1]
    if region.starts is None:
        marks.as_strided(sizes, strides).fill_(value)
    else:
        starts = region.starts.to(marks.device)
        marks.as_strided([int(starts[-1]) + 1, *sizes], [width, *strides])[starts] = value
