"""The work that a case's passes cannot avoid, and the least time for it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from perfkit.device import Limits, Traffic
from perfkit.op import Function, Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.sweep import faults
from perfkit.sweep.meta import on_meta
from perfkit.sweep.outcome import Outcome
from perfkit.sweep.passes import prepared, tensors_in, weights_of
from perfkit.work import least
from perfkit.work.calls import Values, own_values
from perfkit.work.stated import COUNTS, Stated, stated_work, with_stated
from perfkit.work.trace import Access, Buffer, Step, Trace

_HIDDEN = (
    "The limit is a guess, since the reference runs code that torch cannot see into: it takes every argument "
    "whole, and misses that code's FLOPs. State the Op's work."
)
_SAVED = (
    "The backward limit is a guess: it takes the lesser of what the reference saves and the inputs behind that. "
    "Set the Op's backward_reads."
)
_NO_MASK = "The limit is a guess, since a mask's values could not be found without data. State the Op's work."
_FASTER = {"float64": 0, "float32": 1, "tf32": 2, "float16": 3, "bfloat16": 3}


@dataclass
class _Count:
    traffic: dict[str, Traffic] = field(default_factory=dict)
    # Each is a phase, the count that is in doubt, and a sentence that says why.
    guesses: list[tuple[str, str, str]] = field(default_factory=list)


def case_limit(op: Op, reference: Function, args: Sequence[Any], dtype: str, limits: Limits) -> Outcome:
    """Return a row's `traffic`, `limit_us` and `limit_notes`. What cannot be counted or rated is left out."""
    stated = stated_work(op.work, args)
    try:
        count = _count_in_any_dtype(op, args, reference, own_values)
    except Exception as error:
        count = _Count()
        with on_meta(reference, args, keep_values=True) as meta:
            count = _count_in_any_dtype(op, meta.args, meta.fn, meta.values)
        if not (count.traffic or stated or faults.out_of_memory(error)):
            raise
    work = {phase: _in_dtype(counts, dtype) for phase, counts in count.traffic.items()}
    work = _with_stated(work, stated)
    notes = [note for phase, key, note in count.guesses if key not in stated.get(phase, ())]
    outcome: Outcome = {"traffic": work, "limit_notes": list(dict.fromkeys(notes))}
    if all(limits.arithmetic_us(counts, dtype) is not None for counts in work.values()):
        outcome["limit_us"] = {phase: limits.floor_us(counts, dtype) for phase, counts in work.items()}
    return outcome


def traffic(op: Op, args: Sequence[Any], reference: Function | None = None) -> dict[str, Traffic]:
    """Count each pass's least work: each byte that matters read or written once, and the matrix products."""
    count = _count_in_any_dtype(op, args, op.reference if reference is None else reference, own_values)
    return _with_stated(count.traffic, stated_work(op.work, args))


def _with_stated(work: dict[str, Traffic], stated: Stated) -> dict[str, Traffic]:
    phases = work or [phase for phase in stated if stated[phase].keys() & COUNTS]
    return {phase: with_stated(work.get(phase, Traffic(0, 0)), stated.get(phase, {})) for phase in phases}


def _in_dtype(counts: Traffic, dtype: str) -> Traffic:
    """A kernel may do in the case's dtype what the reference does in a slower one."""
    flops = Counter[str]()
    for name, count in counts.flops_by_dtype.items():
        is_slower = name in _FASTER and _FASTER[name] <= _FASTER.get(dtype, -1)
        flops[dtype if is_slower else name] += count
    return replace(counts, flops_by_dtype=dict(flops))


def _count_in_any_dtype(op: Op, args: Sequence[Any], reference: Function, values: Values) -> _Count:
    try:
        return _count(op, args, reference, values)
    except RuntimeError as error:  # a reference need not exist below float32
        narrow = [x.dtype for x in tensors_in(args) if _is_narrow(x)]
        if not narrow or weights_of(reference, args) or faults.out_of_memory(error):
            raise
    return _count(op, args, _in_float32(reference, max(narrow, key=lambda dtype: dtype.itemsize)), values)


def _count(op: Op, args: Sequence[Any], reference: Function, values: Values) -> _Count:
    trace, count = Trace(values), _Count()
    given: list[Access] = []

    @functools.wraps(reference, updated=())
    def traced(*copies: Any) -> Any:
        given.extend(
            trace.accesses([copies, [slot.tensor for slot in weights_of(reference, copies).values()]])
        )
        with trace:
            return reference(*copies)

    with prepared(traced, args, op) as passes:
        forward, trace.steps = trace.steps, []
        outputs, upstream = trace.accesses(passes.outputs), trace.accesses(passes.upstream)
        inplace = trace.accesses([passes.args[position] for position in op.inplace])
        gradients = []
        if passes.upstream:
            trace.in_backward = True
            for access in upstream:
                access.buffer.is_data = True
            with trace:
                found = [grad for grad in passes.backward() if grad is not None]
            gradients = trace.accesses(
                [grad.coalesce().values() if grad.is_sparse else grad for grad in found]
            )

    masked, inputs = trace.masked(), {access.buffer for access in given}
    steps = least.needed_steps(forward, outputs, inputs, masked)
    read = least.read_bytes(steps, inputs)
    written = [access for access in outputs if access.buffer not in inputs]
    written += [access for step in steps for access in step.writes if access.buffer in inputs]
    # A kernel that is launched past torch leaves no step. Its result seems to come from nowhere.
    is_hidden = trace.saw_whole_programs or _reads_unset(steps, outputs)
    if is_hidden := is_hidden or (not read and bool(written or inplace) and not _writes_to(steps, inputs)):
        read, written = least.total_bytes(given), written + inplace
        count.guesses += [("forward", key, _HIDDEN) for key in COUNTS]
    count.traffic["forward"] = _traffic(read, written, least.flops_by_rate(steps))
    if trace.missed_a_mask:
        count.guesses.append(("forward", "flops", _NO_MASK))
    if not upstream:
        return count

    sources = {access.buffer for access in upstream}
    steps = least.needed_steps(trace.steps, gradients, (), masked)
    written = [access for access in gradients if access.buffer not in sources]
    read = least.read_bytes(steps, sources)
    if written and (not read or is_hidden):
        read = least.total_bytes(upstream)
    if op.backward_reads:
        needed = tensors_in(op.backward_reads(*args))
        read += least.total_bytes(trace.accesses(needed)) if written else 0
    else:
        saved, is_guess = _saved_bytes(forward, steps, inputs, trace)
        read += saved
        if is_guess:
            count.guesses.append(("backward", "read_bytes", _SAVED))
        if is_hidden or _reads_unset(steps, gradients):
            count.guesses.append(("backward", "read_bytes", _SAVED))
    count.traffic["backward"] = _traffic(read, written, least.flops_by_rate(steps, after=sources))
    return count


def _saved_bytes(
    forward: Sequence[Step], backward: Sequence[least.Needed], inputs: set[Buffer], trace: Trace
) -> tuple[int, bool]:
    """Return what a backward pass reads of the forward pass, and whether a kernel has a choice in that.

    It can read what the reference saved, or else compute that again from the inputs.
    """
    made = {access.buffer for step in forward for access in step.writes} - inputs
    saved = least.read_bytes(backward, made | inputs)
    reads = [access for step in backward for access in step.reads if access.buffer in made | inputs]
    if not any(access.buffer in made or access.share < 1 for access in reads):
        return saved, False
    recomputed = least.read_bytes(least.needed_steps(forward, reads, (), trace.masked()), inputs, reads)
    return min(saved, recomputed), True


def _reads_unset(steps: Sequence[least.Needed], results: Sequence[Access]) -> bool:
    reads = [*results, *(access for step in steps for access in step.reads)]
    return any(access.region.nbytes and not access.buffer.is_set for access in reads)


def _writes_to(steps: Sequence[least.Needed], buffers: set[Buffer]) -> bool:
    return any(access.buffer in buffers for step in steps for access in step.writes)


def _traffic(read: int, written: Sequence[Access], flops: dict[str, int]) -> Traffic:
    return Traffic(read, least.total_bytes(written), sum(flops.values()), flops)


def _is_narrow(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize < 4


def _in_float32(fn: Function, narrow: torch.dtype) -> Function:
    def widened(*args: Any) -> Any:
        results = fn(*pytree.tree_map_only(Tensor, lambda x: x.float() if _is_narrow(x) else x, args))
        return pytree.tree_map_only(Tensor, lambda x: x.to(narrow) if x.is_floating_point() else x, results)

    return widened
