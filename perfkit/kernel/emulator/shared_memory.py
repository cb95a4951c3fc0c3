"""Say what a wrong kernel did amiss in shared memory, from a run under `watch`. The exercises use the same words."""

import contextlib
import io
from collections.abc import Callable
from typing import NamedTuple

from perfkit.kernel.emulator.activity import Activity, Array, Event, Touch
from perfkit.kernel.emulator.settings import Settings, current, watch

_TIMEOUT_S = 10.0  # for one launch. The verdict is known already, so this is not worth a long wait


class Race(NamedTuple):
    """The two accesses of a race. `other` is a read, or a write of another value."""

    writer: Touch
    other: Touch

    @classmethod
    def of(cls, event: Event) -> "Race":
        touches = event.by, event.other or event.by
        return cls(*sorted(touches, key=lambda touch: (not touch.write, touch.block, touch.thread)))

    def told(self, element: str, who: Callable[[Touch], str] = lambda touch: f"thread {touch.thread}") -> str:
        access = "writes another value there" if self.other.write else "reads it"
        access = "updates it atomically" if self.other.atomic else access
        return (
            f"{who(self.writer).capitalize()} writes {element}{at_line(self.writer)}, and {who(self.other)} "
            f"{access}{at_line(self.other)}."
        )

    @property
    def cure(self) -> str:
        """The cure for two threads of one block, as far as the two accesses show it."""
        is_one_line = self.writer.line == self.other.line
        if self.writer.atomic or self.other.atomic:
            return "An atomic is safe only beside other atomics. Put a `__syncthreads()` between the two."
        if self.other.write:
            barrier = "" if is_one_line else ", or put a `__syncthreads()` between them"
            return f"Let only one of them write it{barrier}."
        if is_one_line:
            barrier = "If that is a loop's body, put a `__syncthreads()` in every round."
        else:
            barrier = (
                "Put a `__syncthreads()` between the write and the read, or a `__syncwarp()` where only one warp "
                "runs."
            )
        adding = " If both threads add to the element, no barrier helps: use `atomicAdd`."
        return barrier + (adding if self.may_be_an_update else "")

    @property
    def may_be_an_update(self) -> bool:
        """Whether the read stands no later than the write, as it does when both threads add to the element."""
        return not self.other.write and self.other.line <= self.writer.line


def shared_memory_fault(call: Callable[[], object], gave_nan: bool) -> str:
    """Run `call` while tracing its accesses, and return sentences on its first race on shared memory, or "".

    With no race, a read of what was never stored is told if the call `gave_nan`, as such a read does once it is used.
    Races on tensors are left out, since a correct loop around `atomicCAS` opens with one.
    """
    outer = current() or Settings()
    traced = watch(arch=outer.arch, multiprocessors=outer.multiprocessors, timeout_s=_TIMEOUT_S)
    # A fault ends the call with an error, and is in the last activity.
    with traced as activities, contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        call()
    for activity in activities:
        if (fault := activity.fault) and fault.kind == "race" and activity.arrays[fault.array].shared:
            return _race(fault, activity)
    for activity in activities if gave_nan else ():
        if unset := next((doubt for doubt in activity.doubts if doubt.kind == "unset"), None):
            element = element_name(activity.arrays[unset.array], unset.offset)
            return (
                f"Shared memory is read before it is set in {activity.kernel}. Thread {unset.by.thread} reads "
                f"{element}{at_line(unset.by)}, and nothing has been stored there. It does not start at zero."
            )
    return ""


def _race(event: Event, activity: Activity) -> str:
    race = Race.of(event)
    lacks_barrier = not race.other.write and not race.may_be_an_update
    opening = "A barrier is missing, so there is" if lacks_barrier else "There is"
    both = race.told(element_name(activity.arrays[event.array], event.offset))
    return f"{opening} a race on shared memory in {activity.kernel}. {both} {race.cure}"


def element_name(array: Array, offset: int) -> str:
    if not array.name:
        return f"byte {offset:,} of the dynamic shared memory"
    single = array.shared and array.bytes == array.item_bytes
    return f"`{array.name}`" if single else f"`{array.name}[{offset // array.item_bytes}]`"


def at_line(touch: Touch, lead: str = "") -> str:
    return f"{lead} at line {touch.line}" if touch.line else ""
