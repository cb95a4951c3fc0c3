"""The heuristic that chooses a broadcast kernel's tiling. benchmarks/tilings.py compares it with a search."""

import math
from collections.abc import Callable
from typing import NamedTuple

from perfkit.kernel import Target
from perfkit.ops._broadcast.dims import cdiv, ceil_pow2


class Problem(NamedTuple):
    """A kernel's work, counted in elements."""

    kept: int  # outputs
    terms: int  # in each output's sum; 1 where nothing is summed
    row: int  # the length of the innermost dimension
    columns: bool  # there are sums, and neighbours in memory belong to different ones
    itemsize: int
    loads: int  # inputs that change from term to term
    stores: int  # full-size outputs
    target: Target

    def widths(self) -> list[int]:
        """Return the vector lengths, of up to 16 bytes, that the kernels can use here, widest first."""

        def usable(width: int) -> bool:
            if self.terms == 1:  # a vector may run over into the next row, but not into a third
                return width <= min(self.row + 1, self.kept)
            return self.row % width == 0 or (not self.columns and self.row >= 2 * width)

        return [width for width in (8, 4, 2, 1) if width * self.itemsize <= 16 and usable(width)]

    def vectors(self, width: int) -> tuple[int, int]:
        """Return `kept` and `terms`, with the one that is contiguous in memory counted in vectors."""
        if self.terms == 1 or self.columns:
            return self.kept // width, self.terms
        return self.kept, self.terms // self.row * (self.row // width)


class Tiling(NamedTuple):
    """How a launch divides its work. All but `splits` are powers of two."""

    width: int  # elements in a vector
    unroll: int  # vectors that a thread loads before it uses any
    outputs_per_block: int  # threads of a block that work on different outputs; the kernels' KEEPERS
    lanes: int = 1  # threads of a block that share a sum
    cluster: int = 1  # blocks that share a sum, and combine it within the launch
    splits: int = 1  # clusters that share a sum, which a second launch combines

    def blocks(self, problem: Problem) -> int:
        per_block = self.outputs_per_block * (self.unroll if problem.terms == 1 else 1)
        return cdiv(problem.vectors(self.width)[0], per_block) * self.cluster * self.splits

    def fits(self, problem: Problem) -> bool:
        """Say whether it stays within a block's threads, and within shared memory for up to three sums."""
        sums = self.outputs_per_block * (self.width if problem.columns else 1)
        sums_bytes = sums * max(4, problem.itemsize)
        warps = max(1, self.lanes // max(1, 32 // self.outputs_per_block if problem.columns else 32))
        return (
            32 <= self.outputs_per_block * self.lanes <= 1024
            and (warps == 1 or warps * sums_bytes <= 8192)
            and (self.cluster == 1 or sums_bytes <= 512)
        )


Rule = Callable[[Problem], Tiling]


def choose(problem: Problem) -> Tiling:
    """Return a tiling with just enough threads to saturate the bandwidth, since more take longer to combine sums."""
    return _elementwise(problem) if problem.terms == 1 else _summing(problem)


def _elementwise(problem: Problem) -> Tiling:
    sms = problem.target.multiprocessors
    # A tiny tensor is done sooner by many threads with little to do than by few with vectors.
    width = min(problem.widths()[0], ceil_pow2(problem.kept / (128 * sms)))
    return Tiling(width, unroll=1 if problem.kept < 1024 * sms * width else 2, outputs_per_block=256)


def _summing(problem: Problem) -> Tiling:
    sms = problem.target.multiprocessors
    max_cluster = 8 if problem.target.arch >= 90 else 1

    # The unaligned ends of ragged rows cost a fixed time, which only a large tensor with long rows earns back.
    width = problem.widths()[0]
    if problem.kept * problem.terms < 8000 * sms or problem.row < 16 * width:
        width = math.gcd(problem.row, width)
    kept, terms = problem.vectors(width)

    unroll = 4 if problem.loads == 1 else 2
    depth = unroll if kept * terms > 256 * sms else 2
    threads = sms * (384 if problem.stores else 768)
    threads_per_sum = min(ceil_pow2(terms / depth), ceil_pow2(threads / kept))  # in all blocks together

    if problem.columns:
        # Wide tiles read long runs of memory, and narrow ones make more blocks.
        outputs_per_block = widest = min(ceil_pow2(kept), 32, 256 // (width * problem.itemsize))
        while outputs_per_block > 4 and cdiv(kept, outputs_per_block) * 8 < 0.95 * sms:
            outputs_per_block //= 2
        lanes = min(threads_per_sum, 512 // outputs_per_block)
    else:
        # Up to a whole warp shares even a short sum, so that its loads are coalesced.
        threads_per_sum = max(threads_per_sum, min(32, ceil_pow2(terms / 8)))
        outputs_per_block = widest = 1
        lanes = threads_per_sum if threads_per_sum <= 512 else min(threads_per_sum // max_cluster, 1024)
    outputs_per_block = max(outputs_per_block, 128 // lanes)
    cluster, splits = min(max_cluster, threads_per_sum // lanes), 1

    # Where one launch has too few threads, a second is worth its cost, which is that of several rounds of loads.
    starved = kept * lanes * cluster < threads / 2 and terms > 8 * lanes * cluster * unroll
    if starved or threads_per_sum > 4 * lanes * cluster:
        outputs_per_block, lanes, cluster = widest, 256 // widest, 1
        splits = min(cdiv(terms, lanes * depth), cdiv(sms * 1024, kept * lanes))

    # Narrow loads need more of them in flight, and a short sum is best loaded all at once.
    loads_per_thread = terms / (lanes * cluster * splits)
    if problem.loads == 1 and (loads_per_thread <= 8 or width * problem.itemsize <= 4):
        unroll = 8
    return Tiling(width, min(ceil_pow2(loads_per_thread), unroll), outputs_per_block, lanes, cluster, splits)
