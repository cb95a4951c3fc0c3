"""Say what a wrong kernel did amiss in shared memory, from a run under `watch`."""

import contextlib
import io
from collections.abc import Callable

from perfkit.kernel.emulator.activity import Activity, Array, Event, Touch
from perfkit.kernel.emulator.settings import Settings, current, watch

_TIMEOUT_S = 10.0  # for one launch. The verdict is known already, so this is not worth a long wait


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
            element = _element(activity.arrays[unset.array], unset.offset)
            return (
                f"Shared memory is read before it is set in {activity.kernel}. Thread {unset.by.thread} reads "
                f"{element}{_at(unset.by)}, and nothing has been stored there. It does not start at zero."
            )
    return ""


def _race(event: Event, activity: Activity) -> str:
    writer, other = sorted((event.by, event.other or event.by), key=lambda touch: not touch.write)
    race = f"a race on shared memory in {activity.kernel}"
    both = (
        f"Thread {writer.thread} writes {_element(activity.arrays[event.array], event.offset)}{_at(writer)}, and "
        f"thread {other.thread} {'writes another value there' if other.write else 'reads it'}{_at(other)}."
    )
    if other.write:
        return (
            f"There is {race}. {both} Let only one of them write it, or put a `__syncthreads()` between them."
        )
    if writer.line == other.line:
        return (
            f"There is {race}. {both} If that is a loop's body, a barrier is missing: put a `__syncthreads()` in "
            "every round. If both threads add to the element, use `atomicAdd`."
        )
    return (
        f"A barrier is missing, so there is {race}. {both} Put a `__syncthreads()` between the write and the read, "
        "or a `__syncwarp()` where only one warp runs."
    )


def _element(array: Array, offset: int) -> str:
    if not array.name:
        return f"byte {offset:,} of the dynamic shared memory"
    single = array.bytes == array.item_bytes
    return f"`{array.name}`" if single else f"`{array.name}[{offset // array.item_bytes}]`"


def _at(touch: Touch) -> str:
    return f" at line {touch.line}" if touch.line else ""
