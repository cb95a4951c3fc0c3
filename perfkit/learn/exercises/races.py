"""Say what causes a race in a learner's kernel. The source tells apart causes that look alike in the trace."""

import re

from perfkit.kernel.emulator.activity import Activity, Event
from perfkit.kernel.emulator.shared_memory import Race
from perfkit.learn.exercises.faults import Fault, element_in_source
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.text import ASSIGNS, Code

_SAME_FOR_ALL = r"\[(?:\d+|blockIdx\.\w)\]"  # an index that no thread of a block has to itself


def from_race(event: Event, launch: Launch, activity: Activity, code: Code) -> Fault:
    """Say that a barrier is missing only if the source shows no other cause, which a barrier would leave in place."""
    race, array = Race.of(event), launch.named_arrays(activity)[event.array]
    element = element_in_source(array, event.offset, code)
    (writer, other), name = race, array.name
    lines = sorted({writer.line, other.line} - {0})

    def fault(headline: str, advice: str, neutral_headline: str = "") -> Fault:
        return Fault(headline, [race.told(element, launch.thread)], lines, [advice], neutral_headline)

    is_zeroed = launch.starts_at_zero(array)
    headline = f"Two {'threads' if writer.block == other.block else 'blocks'} race for one element."
    if is_zeroed and (clearing := [line for line in _clearing_lines(name, code) if line in lines]):
        return fault(headline, _needless_clearing(name, clearing[0]))
    if writer.block != other.block:
        cure = ", or change it only with `atomicAdd`" if is_zeroed else ""
        return fault(
            headline, f"Blocks run in any order, and no barrier spans them. Give each its own elements{cure}."
        )

    lost = "Adding to an element is a read and then a write, so one update can undo the other. " + (
        "Use `atomicAdd`, which does both as one step."
        if array.shared or is_zeroed
        else f"Combine the threads' values first, and let one thread store the result with `=`: `{name}` does not "
        "start at zero."
    )
    updates = [_update(name, code.lines.get(line, "")) for line in lines]
    is_update = "plain" in updates and all(updates) and (len(lines) == 1 or not array.shared)
    if is_update or _updates_through_a_variable(name, race, code):
        return fault("Two threads race to update one element.", lost)
    if is_zeroed:
        return fault(
            headline, f"The blocks share `{name}`, and no barrier spans them. Touch it only with `atomicAdd`."
        )
    if line := _common_update(name, code):
        order = (
            " Also put a `__syncthreads()` after it is set, and one before it is read."
            if array.shared
            else ""
        )
        return fault(
            headline,
            f"If several threads add to `{name}` at line {line}, no barrier can cure that. {lost}{order}",
        )
    has_atomic, loops = writer.atomic or other.atomic, code.loops_round(writer.line)
    if other.write and not has_atomic:
        return fault("Two threads race to write one element.", race.cure)
    loop_lacks_barrier = loops and not any("__syncthreads" in loop.body for loop in loops)
    if has_atomic or writer.line != other.line or loop_lacks_barrier:
        return fault("A barrier is missing.", race.cure, headline)
    return fault(
        headline,
        "Both happen between the same two barriers. No thread may read an element that another writes in that "
        "round: in a tree, let only the threads below the round's step add, each to its own element.",
    )


def _clearing_lines(name: str, code: Code) -> list[int]:
    return [code.line_of(found.start()) for found in code.find(rf"\b{name}\s*\[[^;]*\]\s*=\s*0[.0f]*\s*;")]


def _needless_clearing(name: str, line: int) -> str:
    return (
        f"`{name}` starts at zero, so do not clear it at line {line}. Blocks cannot wait for each other, so that can "
        "wipe out what another block has added."
    )


def _common_update(name: str, code: Code) -> int:
    """Return the first line where threads may add to an element that is the same for all of them, or else 0."""
    for found in code.find(rf"\b{name}\b(?:{_SAME_FOR_ALL})?{ASSIGNS}"):
        line = code.line_of(found.start())
        if _update(name, code.lines[line]) == "plain" and not code.is_for_one_thread(found.start()):
            return line
    return 0


def _updates_through_a_variable(name: str, race: Race, code: Code) -> bool:
    """Return whether the read goes to a variable, from which a later line stores to the same element."""
    read = re.search(rf"(\w+)\s*\+?=(?!=)(.*\b{name}\b.*)", code.lines.get(race.other.line, ""))
    if not read or race.other.write or race.other.line >= race.writer.line:
        return False
    store = code.lines.get(race.writer.line, "")
    return _update(name, read[2].join(re.split(rf"\b{read[1]}\b", store))) == "plain"


def _update(name: str, line: str) -> str:
    """Return "plain" or "atomic" if the line updates an element of the array that other threads update too.

    A line that also reads another element may be a round of a tree, unless the one it updates is the same for all.
    """
    uses = re.findall(rf"\b{name}\b((?:\[(?:[^][]|\[[^][]*\])*\])*)", line := re.sub(r"\B | \B", "", line))
    if not uses or (len(set(uses)) > 1 and not re.fullmatch(_SAME_FOR_ALL, uses[0])):
        return ""
    element = re.escape(name + uses[0])
    if re.search(rf"atomic\w+\(&?{element}", line):
        return "atomic"
    return "plain" if re.search(rf"{element}(?:[-+*]=|\+\+|=(?!=).*{element})|\+\+{element}", line) else ""
