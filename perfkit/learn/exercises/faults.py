"""Say what went wrong in a learner's kernel, by line, thread and element."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from perfkit.kernel.emulator.activity import Activity, Array, Event
from perfkit.kernel.emulator.shared_memory import at_line, element_name
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.text import ASSIGNS, Code, Mistake

_MOST_REPEATS = 32  # the bytes that a launch may write, for each byte of its tensors


@dataclass(frozen=True)
class Fault:
    headline: str
    details: Sequence[str] = ()
    lines: Sequence[int] = ()
    guesses: Sequence[str] = ()  # the usual cause and its cure
    neutral_headline: str = ""  # if `headline` is such a guess too

    def explained_by(self, mistakes: Sequence[Mistake]) -> "Fault":
        """Return the fault with the mistakes that were found in the source, or else with its guesses."""
        if not mistakes:
            return Fault(self.headline, [*self.details, *self.guesses], self.lines)
        lines = [*self.lines, *(mistake.line for mistake in mistakes)]
        return Fault(self.neutral_headline or self.headline, [*map(str, mistakes), *self.details], lines)


def repeated_writes(launch: Launch, activity: Activity) -> Fault | None:
    """Describe a launch that repeats so much work that a larger case would not finish."""
    tensors = [array for array in launch.named_arrays(activity) if not array.shared]
    worst = max(tensors, key=lambda array: array.written_bytes)
    if worst.written_bytes <= _MOST_REPEATS * sum(array.bytes for array in tensors):
        return None
    detail = (
        f"The values are right on this small case, but the elements of `{worst.name}` are written "
        f"{worst.written_bytes / worst.bytes:,.0f} times each, on average. A large case would take too long."
    )
    guess = "Give each element to one thread: check where each loop starts, and its step."
    return Fault("The threads repeat each other's work.", [detail], guesses=[guess])


def from_message(message: str, code: Code) -> Fault:
    """Describe a fault from the emulator's error message, where its trace of accesses has no event for it."""
    if "did not finish" in message:
        guess = "Look for a loop in which every thread repeats the others' work."
        return Fault("It takes too long.", guesses=[guess])
    text = re.sub(r"^.*? failed in the emulator: | at \S+\.cuh?:\d+|0x\w+ ", "", message).rstrip(".")
    lines = [int(line) for line in re.findall(r"\.cu:(\d+)", message)[:1]]
    if "mask leaves it out" in text and not lines:
        lines = [code.line_of(call.start()) for call in code.find(r"__shfl\w+\(\s*+(?!0x[fF]{8}|~0|-1)")]
    where = f", at line {lines[0]}" if lines else ""
    kinds = {
        "ndex -": ("An access is out of range", _NEGATIVE),
        "out of bounds": ("An access is out of range", "An array of n elements ends at index n - 1."),
        "misaligned": (
            "A vectorized access is misaligned",
            "A `float4` must start at an index that is a multiple of 4.",
        ),
        "deadlock": ("The threads deadlock", _ALL_LANES),
        "without returning": ("A function ends with no `return`", "End it with `return value;`."),
        "mask leaves it out": ("A shuffle has the wrong mask", "`0xffffffff` names all 32 lanes."),
    }
    headline, *advice = next((kind for key, kind in kinds.items() if key in text), ("It crashed",))
    return Fault(f"{headline}{where}.", [f"{text[:1].upper()}{text[1:1500]}."], lines, advice)


def from_event(event: Event, launch: Launch, activity: Activity, code: Code) -> Fault:
    """Describe an event in the emulator's trace of accesses, other than a race."""
    by, other = event.by, event.other or event.by
    who, lines = launch.thread(by), sorted({by.line, other.line} - {0})
    if event.kind == "endless":
        return _endless(who, by.line, code)
    if event.kind == "wild access":
        detail = f"{who.capitalize()} used an address that is near none of the arrays. Check its pointers and indices."
        return Fault(f"An access is far out of range{at_line(by, ',')}.", [detail], lines)
    if event.kind == "skipped barrier":
        reached = f"Only {event.offset} of the block's {launch.block} threads reach the barrier{at_line(by)}."
        return _skipped("Some threads skip a barrier.", f"{reached} {_ALL_THREADS}", lines, code)
    if event.kind == "two barriers":
        waits = f"{launch.thread(other).capitalize()} waits{at_line(other)}, and {who}{at_line(by)}."
        return _skipped(
            "The threads of a block wait at different barriers.", f"{waits} {_ALL_THREADS}", lines, code
        )
    if event.kind == "absent lane":
        takes = f"{who.capitalize()} takes a value from a lane that is not in the shuffle{at_line(by)}."
        return _skipped("A shuffle reads an inactive lane.", f"{takes} {_ALL_LANES}", lines, code)

    array = launch.named_arrays(activity)[event.array]
    element = element_in_source(array, event.offset, code)
    if event.kind == "unset":
        detail = f"{who.capitalize()} reads {element}{at_line(by)}, and nothing has been stored there."
        advice = "It does not start at zero. Check the index of this read and those of the stores, or set it first."
        return Fault("Shared memory is read before it is set.", [detail, advice], lines)
    size = f"`{array.name}` has {array.bytes // array.item_bytes:,} elements"
    detail = f"{who.capitalize()} {'writes' if by.write else 'reads'} {element}, but {size}."
    remark = (
        "Declare it with a size, as in `__shared__ float sums[256];`."
        if array.shared
        else "A GPU would most likely report no error, and use memory that belongs to another tensor."
    )
    guesses = [_NEGATIVE, remark] if event.offset < 0 else [remark]
    return Fault(f"An access is out of range{at_line(by, ',')}.", [detail], lines, guesses)


_NEGATIVE = "In C a negative index does not count from the end, and `%` of a negative number is negative."
_ALL_THREADS = (
    "Every thread of a block must reach the same `__syncthreads()`, so keep it out of any `if` that only some of "
    "them enter, and let none return before it."
)
_ALL_LANES = (
    "All 32 lanes of a warp must make the call, so keep it out of any `if` that only some of them enter."
)


def _skipped(headline: str, detail: str, lines: Sequence[int], code: Code) -> Fault:
    """Describe a call that not all threads make. If it is in a function, the `if` may be round a call of that."""
    details, calls = [detail], set()
    for function in code.find(r"__device__[^;{(]*?(\w+)\s*\([^;{]*\{"):
        first, end = code.line_of(function.start()), code.closing(function.end() - 1)
        callers = {
            code.line_of(call.start()) for call in code.find(rf"\b{function[1]}\s*\(") if call.start() > end
        }
        if callers and any(first <= line <= code.line_of(end) for line in lines):
            where = " and ".join(map(str, sorted(callers)))
            details.append(
                f"The same holds for each call of `{function[1]}`, which contains it: see line {where}."
            )
            calls |= callers
    return Fault(headline, details, sorted({*lines, *calls}))


def _endless(who: str, line: int, code: Code) -> Fault:
    """Name the headers of the loops that the thread was in. The line where it was stopped may well be right."""
    loops, guess = code.loops_round(line), "Does the loop's condition ever become false?"
    for loop in loops:
        names = [name for name in re.findall(r"(?<![\w.])\w+", loop.condition) if name in code.types]
        repeated = loop.header.split(";", 1)[-1] + loop.body
        either = "|".join(names)
        if names and not re.search(
            rf"\b(?:{either})\b{ASSIGNS}|(?:\+\+|--|&)(?:{either})\b|\bbreak\b", repeated
        ):
            loops = [loop]
            guess = (
                f"Nothing in the loop changes `{'` or `'.join(dict.fromkeys(names))}`, so its condition stays true. "
                "In C a loop is `for (int i = first; i < end; i += step) { ... }`."
            )
            break
    lines = sorted({loop.line for loop in loops} or {line} - {0})
    where = f", at line {' or '.join(map(str, lines))}" if lines else ""
    return Fault(f"An endless loop{where}.", [f"{who.capitalize()} was stopped there."], lines, [guess])


def element_in_source(array: Array, offset: int, code: Code) -> str:
    if rows := next(code.find(rf"__shared__[^;]*\b{array.name}\s*\[[^]]*\]\[([1-9]\d*)\]\s*[;,]"), None):
        row, column = divmod(offset // array.item_bytes, int(rows[1]))
        return f"`{array.name}[{row}][{column}]`"
    return element_name(array, offset)
