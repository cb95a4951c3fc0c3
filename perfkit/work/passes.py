"""The least work of a forward and a backward pass, from their traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perfkit.device import Traffic
from perfkit.work import least
from perfkit.work.masks import Left
from perfkit.work.stated import COUNTS
from perfkit.work.trace import Access, Buffer, Step

_HIDDEN = (
    "The limit is a guess, since the reference runs code that torch cannot see into. "
    "It counts every argument whole, and none of that code's FLOPs. State the Op's work."
)
_SAVED = "What the backward pass must read is a guess, so its limit may be low. Set the Op's backward_reads."
_NO_MASK = "The limit is a guess, since a mask's values could not be found without data. State the Op's work."


class Count(NamedTuple):
    """One pass's work. For each of its counts that is a guess, `guesses` has a sentence that says why."""

    traffic: Traffic
    guesses: Mapping[str, str] = {}


@dataclass(frozen=True)
class TracedPasses:
    """Both passes of one call of a reference. `backward` is empty if it has no gradients."""

    forward: Sequence[Step]
    backward: Sequence[Step]
    masked: Mapping[Buffer, Left]
    given: list[Access]  # the arguments, and a module's parameters and buffers
    inplace: list[Access]  # those that the Op says may be overwritten
    outputs: list[Access]
    upstream: list[Access]
    gradients: list[Access]
    is_incomplete: bool  # some ops ran unseen
    missed_a_mask: bool

    @property
    def inputs(self) -> set[Buffer]:
        return {access.buffer for access in self.given}

    def count_forward(self) -> Count:
        """An output that is a view of an input is not written, and a pass with only those reads nothing."""
        inputs = self.inputs
        steps = least.needed_steps(self.forward, self.outputs, inputs, self.masked)
        read, flops = least.read_bytes(steps, inputs), least.flops_by_rate(steps)
        fresh = [access for access in self.outputs if access.buffer not in inputs]
        updated = [access for step in steps for access in step.writes if access.buffer in inputs]
        # A kernel that is launched past torch leaves no step, so its result seems to come from nowhere.
        from_nowhere = not (read or updated) and least.total_bytes(fresh + self.inplace)
        if self.is_incomplete or from_nowhere or _reads_unset(steps, self.outputs):
            whole = _traffic(least.total_bytes(self.given), fresh + (updated or self.inplace), flops)
            return Count(whole, dict.fromkeys(COUNTS, _HIDDEN))
        return Count(
            _traffic(read, fresh + updated, flops), {"flops": _NO_MASK} if self.missed_a_mask else {}
        )

    def count_backward(self, declared: list[Access] | None) -> Count:
        """`declared` is what the Op says that the pass reads, beside the upstream gradients."""
        sources = {access.buffer for access in self.upstream}
        steps = least.needed_steps(self.backward, self.gradients, (), self.masked)
        written = [access for access in self.gradients if access.buffer not in sources]
        if not written:
            return Count(Traffic(0, 0))
        read = least.read_bytes(steps, sources)
        if is_hidden := self.is_incomplete or _reads_unset(steps, self.gradients):
            read = 0
        saved, is_guess = (
            self._saved_bytes(steps) if declared is None else (least.total_bytes(declared), False)
        )
        read = (read or least.total_bytes(self.upstream)) + saved
        traffic = _traffic(read, written, least.flops_by_rate(steps, after=sources))
        return Count(traffic, {"read_bytes": _SAVED} if is_guess or (is_hidden and declared is None) else {})

    def _saved_bytes(self, backward: Sequence[least.Needed]) -> tuple[int, bool]:
        """Return what a backward pass reads of the forward pass, and whether a kernel has a choice in that.

        It can read what the reference saved, or else compute that again from the inputs.
        """
        inputs = self.inputs
        earlier = inputs | {access.buffer for step in self.forward for access in step.writes}
        saved = least.read_bytes(backward, earlier)
        reads = [access for step in backward for access in step.reads if access.buffer in earlier]
        if all(access.buffer in inputs and access.share == 1 for access in reads):
            return saved, False
        again = least.needed_steps(self.forward, reads, (), self.masked)
        return min(saved, least.read_bytes(again, inputs, reads)), True


def _reads_unset(steps: Sequence[least.Needed], results: Sequence[Access]) -> bool:
    reads = [*results, *(access for step in steps for access in step.reads)]
    return any(access.region.nbytes and not access.buffer.is_set for access in reads)


def _traffic(read: int, written: Sequence[Access], flops: dict[str, int]) -> Traffic:
    return Traffic(read, least.total_bytes(written), sum(flops.values()), flops)
