"""How to spread a broadcast kernel over the GPU. benchmarks/tilings.py sets this rule beside a search."""

import math
from collections.abc import Callable
from typing import NamedTuple

from perfkit.kernel import Target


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
        """The vector lengths that the kernels can use here, widest first. None is over 16 bytes."""

        def usable(width: int) -> bool:
            if self.terms == 1:  # a vector may run over into the next row, but not into a third
                return width <= min(self.row + 1, self.kept)
            return self.row % width == 0 or (not self.columns and self.row >= 2 * width)

        return [width for width in (8, 4, 2, 1) if width * self.itemsize <= 16 and usable(width)]

    def vectors(self, width: int) -> tuple[int, int]:
        """`kept` and `terms`, with the one that runs along memory counted in vectors."""
        if self.terms == 1 or self.columns:
            return self.kept // width, self.terms
        return self.kept, self.terms // self.row * (self.row // width)


class Tiling(NamedTuple):
    """All but `splits` are powers of two."""

    width: int  # elements in a vector
    unroll: int  # vectors that a thread loads before it uses any
    keepers: int  # threads of a block that work on different outputs
    lanes: int = 1  # threads of a block that share a sum
    cluster: int = 1  # blocks that share a sum, and combine it within the launch
    splits: int = 1  # clusters that share a sum, which a second launch combines

    def blocks(self, problem: Problem) -> int:
        each = self.keepers * (self.unroll if problem.terms == 1 else 1)
        return -(-problem.vectors(self.width)[0] // each) * self.cluster * self.splits

    def fits(self, problem: Problem) -> bool:
        """Whether it keeps within a block's threads, and within shared memory for up to three sums."""
        sums_bytes = self.keepers * (self.width if problem.columns else 1) * max(4, problem.itemsize)
        warps = max(1, self.lanes // max(1, 32 // self.keepers if problem.columns else 32))
        return (
            32 <= self.keepers * self.lanes <= 1024
            and (warps == 1 or warps * sums_bytes <= 8192)
            and (self.cluster == 1 or sums_bytes <= 512)
        )


Rule = Callable[[Problem], Tiling]


def choose(problem: Problem) -> Tiling:
    """Enough threads to keep the memory busy, and no more: each one adds to the cost of combining sums."""
    return _elementwise(problem) if problem.terms == 1 else _summing(problem)


def _elementwise(problem: Problem) -> Tiling:
    multiprocessors = problem.target.multiprocessors
    # A tiny tensor is done sooner by many threads with little to do than by few with vectors.
    width = min(problem.widths()[0], power(problem.kept / (128 * multiprocessors)))
    return Tiling(width, unroll=1 if problem.kept < 1024 * multiprocessors * width else 2, keepers=256)


def _summing(problem: Problem) -> Tiling:
    multiprocessors = problem.target.multiprocessors
    most_in_cluster = 8 if problem.target.arch >= 90 else 1

    # The loose ends of ragged rows cost a fixed time, which only a large tensor with long rows earns back.
    width = problem.widths()[0]
    if problem.kept * problem.terms < 8000 * multiprocessors or problem.row < 16 * width:
        width = math.gcd(problem.row, width)
    kept, terms = problem.vectors(width)

    unroll = 4 if problem.loads == 1 else 2
    depth = unroll if kept * terms > 256 * multiprocessors else 2
    threads = multiprocessors * (384 if problem.stores else 768)
    sharers = min(power(terms / depth), power(threads / kept))  # of each sum, in all blocks

    if problem.columns:
        # Wide tiles read long runs of memory, and narrow ones make more blocks.
        keepers = widest = min(power(kept), 32, 256 // (width * problem.itemsize))
        while keepers > 4 and -(-kept // keepers) * 8 < 0.95 * multiprocessors:
            keepers //= 2
        lanes = min(sharers, 512 // keepers)
    else:
        sharers = max(sharers, min(32, power(terms / 8)))  # so that a warp's loads are side by side
        keepers = widest = 1
        lanes = sharers if sharers <= 512 else min(sharers // most_in_cluster, 1024)
    keepers = max(keepers, 128 // lanes)
    cluster, splits = min(most_in_cluster, sharers // lanes), 1

    # Where one launch has too few threads, a second is worth its cost, which is that of several rounds of loads.
    starved = kept * lanes * cluster < threads / 2 and terms > 8 * lanes * cluster * unroll
    if starved or sharers > 4 * lanes * cluster:
        keepers, lanes, cluster = widest, 256 // widest, 1
        splits = min(-(-terms // (lanes * depth)), -(-multiprocessors * 1024 // (kept * lanes)))

    # Narrow loads need more of them in flight, and a short sum is best loaded all at once.
    each = terms / (lanes * cluster * splits)
    if problem.loads == 1 and (each <= 8 or width * problem.itemsize <= 4):
        unroll = 8
    return Tiling(width, min(power(each), unroll), keepers, lanes, cluster, splits)


def power(at_least: float) -> int:
    """The smallest power of two that is `at_least`."""
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()
