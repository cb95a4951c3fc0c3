"""From a trace to the least work: only the steps and the bytes that the results depend on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from perfkit.work.masks import Left
from perfkit.work.regions import bytes_read_first, distinct_bytes
from perfkit.work.trace import Access, Buffer, Step

_MOST_SHARES = 4  # that are tried for one buffer, since each takes a pass over it


class Needed(NamedTuple):
    """The part of a step that cannot be left out."""

    reads: list[Access]
    writes: list[Access]
    flops: int
    rate: str


def needed_steps(
    steps: Sequence[Step],
    results: Sequence[Access],
    lasting: Collection[Buffer],
    masked: Mapping[Buffer, Left],
) -> list[Needed]:
    """Walk back from `results`, and from the writes to `lasting` buffers, and return what they need, in order."""
    later_reads: dict[Buffer, list[Access]] = defaultdict(list)
    whole = set(lasting)

    def want(accesses: Iterable[Access]) -> None:
        for access in accesses:
            later_reads[access.buffer].append(access)
            if access.share == 1 and access.region.nbytes >= access.buffer.nbytes:
                whole.add(access.buffer)

    def wanted(write: Access) -> float:
        reads = later_reads[write.buffer]
        if not write.region.nbytes:  # such as the product of an expert that got no token
            return 0.0
        if write.buffer in whole or (reads and write.region.nbytes < write.buffer.nbytes):
            return 1.0
        return min(1.0, _least_read([(read, True) for read in reads]) / (write.buffer.nbytes or 1))

    want(results)
    found = []
    for step in reversed(steps):
        if not (share := max(map(wanted, step.writes), default=1.0)):
            continue
        share = min(1.0, share * step.repeats) if step.proportional else 1.0
        if step.by_row:
            share = masked.get(step.writes[0].buffer.root, Left()).rows
        left = min((masked.get(matrix.root, Left()) for matrix in step.matrices), default=Left())
        reads = []
        for buffer, region, own_share in step.reads:
            # A row or a column that is masked throughout needs nothing of the other matrices.
            used = 1.0 if buffer.root in masked else min(left.rows, left.columns)
            if part := own_share * min(share, used):
                reads.append(Access(buffer, region, part))
        want(reads)
        found.append(Needed(reads, step.writes, round(step.flops * min(share, left.elements)), step.rate))
    return found[::-1]


def read_bytes(steps: Sequence[Needed], buffers: Collection[Buffer], then: Sequence[Access] = ()) -> int:
    """Count the distinct bytes of `buffers` that are read before they are written, by `steps` and `then`."""
    accesses: dict[Buffer, list[tuple[Access, bool]]] = {buffer: [] for buffer in buffers}
    for step in [*steps, Needed(list(then), [], 0, "")]:
        for group, is_read in ((step.reads, True), (step.writes, False)):
            for access in group:
                accesses.get(access.buffer, []).append((access, is_read))
    return sum(map(_least_read, accesses.values()))


def total_bytes(accesses: Iterable[Access]) -> int:
    """Add up sizes. A byte that several accesses hold counts once."""
    regions = defaultdict(list)
    for access in accesses:
        regions[access.buffer].append(access.region)
    return sum(distinct_bytes(found, buffer.device) for buffer, found in regions.items())


def flops_by_rate(steps: Sequence[Needed], after: Collection[Buffer] | None = None) -> dict[str, int]:
    """Add up FLOPs. With `after`, a product that does not depend on those buffers only recomputes, and is left out."""
    reached, flops = set(after or ()), Counter[str]()
    for step in steps:
        if after is None or any(read.buffer in reached for read in step.reads):
            reached.update(write.buffer for write in step.writes)
            flops[step.rate] += step.flops
    return dict(+flops)


def _least_read(accesses: Sequence[tuple[Access, bool]]) -> int:
    """Return a lower bound for one buffer. Which part of its region a read needs is unknown, so parts may coincide."""
    shares = sorted({access.share for access, is_read in accesses if is_read})
    bounds = [0.0]
    for share in {*shares[:1], *shares[-_MOST_SHARES:]}:
        chosen = [(access.region, is_read) for access, is_read in accesses if access.share >= share]
        bounds.append(share * bytes_read_first(chosen, accesses[0][0].buffer.device))
    return round(max(bounds))
