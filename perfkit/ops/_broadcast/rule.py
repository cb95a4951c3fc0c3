"""How to spread a broadcast kernel over the GPU. benchmarks/tilings.py sets this rule beside a search."""

from collections.abc import Callable
from typing import NamedTuple

from perfkit.kernel import Target


class Problem(NamedTuple):
    """A kernel's work, counted in vectors."""

    kept: int  # outputs
    terms: int  # in each output's sum; 1 where nothing is summed
    columns: bool  # neighbours in memory belong to different sums
    width: int  # elements in a vector
    itemsize: int
    roles: tuple[str, ...]
    target: Target


class Tiling(NamedTuple):
    """All but `splits` are powers of two."""

    unroll: int
    keepers: int  # threads of a block that work on different outputs
    lanes: int = 1  # threads of a block that share a sum
    cluster: int = 1  # blocks that share a sum, and combine it within the launch
    splits: int = 1  # clusters that share a sum, which a second launch combines

    def fits(self, problem: Problem) -> bool:
        """Whether it keeps within a block's threads, and within shared memory for up to three sums."""
        sums_bytes = self.keepers * (problem.width if problem.columns else 1) * max(4, problem.itemsize)
        warps = max(1, self.lanes // max(1, 32 // self.keepers if problem.columns else 32))
        return (
            32 <= self.keepers * self.lanes <= 1024
            and (warps == 1 or warps * sums_bytes <= 8192)
            and (self.cluster == 1 or (sums_bytes <= 512))
        )


Rule = Callable[[Problem], Tiling]


def choose(problem: Problem) -> Tiling:
    if "SUM" not in problem.roles:
        return Tiling(unroll=2, keepers=256)
    sms = problem.target.multiprocessors
    unroll = 4
    wanted = min(_power(problem.terms / unroll), _power(sms * 768 / problem.kept))
    if problem.columns:
        keepers = min(_power(problem.kept), 8)
        lanes = min(wanted, 512 // keepers)
    else:
        lanes = min(max(wanted, min(32, _power(problem.terms / unroll))), 1024)
        keepers = 1
    keepers = max(keepers, 128 // lanes)
    cluster = max(1, min(8, wanted // lanes)) if problem.target.arch >= 90 else 1
    return Tiling(unroll, keepers, lanes, cluster, max(1, wanted // lanes // cluster))


def _power(at_least: float) -> int:
    """The smallest power of two that is `at_least`."""
    power = 1
    while power < at_least:
        power *= 2
    return power
