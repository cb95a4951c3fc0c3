"""Say what went wrong in a learner's kernel, by line, thread and element."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from perfkit.kernel.emulator.activity import Activity, Array, Event, Touch
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.mistakes import without_comments


@dataclass(frozen=True)
class Fault:
    headline: str
    details: Sequence[str] = ()
    lines: Sequence[int] = ()


def from_compiler_log(log: str, source: str) -> Fault:
    """Describe the first few compile errors. Later ones mostly follow from those."""
    code = without_comments(source)
    if (opened := code.count("{") - code.count("}")) != 0:
        which = "`{` is never closed" if opened > 0 else "`}` closes nothing"
        return Fault(f"It does not compile: a {which}.")
    last = len(source.splitlines())
    found = re.findall(r"\w\.cu:(\d+):(?:\d+:)? (?:\w+ )?error(?: #[\w-]+)?: (.*)", log)
    errors = [(int(line), text) for line, text in dict.fromkeys(found) if int(line) <= last][:3]
    if not errors:
        messages = [text.strip()[:300] for text in re.findall(r"error\s*:([^\n\0]*)", log)[:3]]
        return Fault("It does not compile.", messages or [log[:1500]])
    details = [f"Line {line}: {text}" for line, text in errors]
    if re.search(r"""expected (a )?["'‘][,;]""", errors[0][1]):  # noqa: RUF001
        details.append("A missing `;` is often noticed only at the start of the next statement.")
    if re.search(r"more than one|ambiguous", errors[0][1]) and "half" in log:
        details.append("Do not mix `__half` and `float` in one operation. Convert with `__half2float` first.")
    return Fault(f"It does not compile, at line {errors[0][0]}.", details, [line for line, _ in errors])


def from_message(message: str) -> Fault:
    """Describe a fault from the emulator's error message, where its trace of accesses has no event for it."""
    if "did not finish" in message:
        return Fault(
            "It takes too long.", ["Look for a loop in which every thread repeats the others' work."]
        )
    text = re.sub(r"^.*? failed in the emulator: | at \S+\.cuh?:\d+|0x\w+ ", "", message).rstrip(".")
    lines = [int(line) for line in re.findall(r"\.cu:(\d+)", message)[:1]]
    where = f", at line {lines[0]}" if lines else ""
    kinds = {
        "out of bounds": ("An access is out of range", "An array of n elements ends at index n - 1."),
        "misaligned": (
            "A vectorized access is misaligned",
            "A `float4` must start at an index that is a multiple of 4.",
        ),
        "deadlock": ("The threads deadlock", _ALL_LANES),
        "mask leaves it out": ("A shuffle has the wrong mask", "`0xffffffff` names all 32 lanes."),
    }
    headline, *advice = next((kind for key, kind in kinds.items() if key in text), ("It crashed",))
    return Fault(f"{headline}{where}.", [f"{text[:1].upper()}{text[1:1500]}.", *advice], lines)


def from_event(event: Event, launch: Launch, activity: Activity) -> Fault:
    """Describe an event in the emulator's trace of accesses, such as a race or an access out of range."""
    by, other = event.by, event.other or event.by
    who, lines = launch.thread(by), sorted({by.line, other.line} - {0})
    if event.kind == "endless":
        detail = (
            f"{who.capitalize()} was still looping{_at(by)}. Does the loop's condition ever become false?"
        )
        return Fault(f"An endless loop{_at(by, ',')}.", [detail], lines)
    if event.kind == "wild access":
        detail = f"{who.capitalize()} used an address that is near none of the arrays. Check its pointers and indices."
        return Fault(f"An access is far out of range{_at(by, ',')}.", [detail], lines)
    if event.kind == "skipped barrier":
        reached = f"Only {event.offset} of the block's {launch.block} threads reach the barrier{_at(by)}."
        return Fault("Some threads skip a barrier.", [f"{reached} {_ALL_THREADS}"], lines)
    if event.kind == "two barriers":
        detail = f"{launch.thread(other).capitalize()} waits{_at(other)}, and {who}{_at(by)}. {_ALL_THREADS}"
        return Fault("The threads of a block wait at different barriers.", [detail], lines)
    if event.kind == "absent lane":
        detail = (
            f"{who.capitalize()} takes a value from a lane that is not in the shuffle{_at(by)}. {_ALL_LANES}"
        )
        return Fault("A shuffle reads an inactive lane.", [detail], lines)

    array = launch.named_arrays(activity)[event.array]
    element = _element(array, event.offset)
    if event.kind == "unset":
        detail = f"{who.capitalize()} reads {element}{_at(by)}, and nothing has been stored there."
        return Fault("Shared memory is read before it is set.", [detail, "It does not start at zero."], lines)
    if event.kind == "out of range":
        size = f"`{array.name}` has {array.bytes // array.item_bytes:,} elements"
        detail = f"{who.capitalize()} {'writes' if by.write else 'reads'} {element}, but {size}."
        remark = (
            "Declare it with a size, as in `__shared__ float sums[256];`."
            if array.shared
            else "A GPU would most likely report no error, and use memory that belongs to another tensor."
        )
        return Fault(f"An access is out of range{_at(by, ',')}.", [detail, remark], lines)
    return _race(element, by, other, launch, lines)


_ALL_THREADS = (
    "Every thread of a block must reach the same `__syncthreads()`, so keep it out of any `if` that only some of "
    "them enter, and let none return before it."
)
_ALL_LANES = (
    "All 32 lanes of a warp must make the call, so keep it out of any `if` that only some of them enter."
)


def _race(element: str, by: Touch, other: Touch, launch: Launch, lines: Sequence[int]) -> Fault:
    first, second = sorted((by, other), key=lambda touch: (not touch.write, touch.block, touch.thread))
    both = f"{launch.thread(first).capitalize()} writes {element}{_at(first)}, and {launch.thread(second)} "
    both += f"writes another value there{_at(second)}." if second.write else f"reads it{_at(second)}."
    if by.block != other.block:
        advice = "Blocks run in any order, and no barrier spans them. Give each its own elements, or use `atomicAdd`."
        return Fault("Two blocks race for one element.", [both, advice], lines)
    if second.write:
        return Fault(
            "Two threads race to write one element.", [both, "Let only one of them write it."], lines
        )
    advice = "They can happen in either order. Put a `__syncthreads()` between the write and the read."
    if by.line == other.line:
        advice += (
            " In a loop, that means one in every round. No barrier can help if one round both reads and writes this"
            " element: let only the threads below the round's step add."
        )
    if by.thread // 32 == other.thread // 32:
        advice += " Even lanes of one warp may diverge. Between those, `__syncwarp()` is enough."
    return Fault("A barrier is missing.", [both, advice], lines)


def _element(array: Array, offset: int) -> str:
    single = array.shared and array.bytes == array.item_bytes
    return f"`{array.name}`" if single else f"`{array.name}[{offset // array.item_bytes}]`"


def _at(touch: Touch, lead: str = "") -> str:
    return f"{lead} at line {touch.line}" if touch.line else ""
