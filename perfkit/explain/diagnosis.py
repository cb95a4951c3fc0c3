"""Apply the rules to a call on a GPU, and keep the findings that are worth acting on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from perfkit.device.capacity import Capacity
from perfkit.explain import idle, waste
from perfkit.explain.finding import Finding
from perfkit.explain.kernels import ProfiledKernel
from perfkit.explain.load import Load
from perfkit.plumbing.words import number, plural
from perfkit.timing import Timing
from perfkit.timing.trace import Trace

_LEAST_GAIN = 1.2
_LEAST_SHARE = 0.03  # of the call's GPU time
_FIXED_US = 2.0  # what an empty kernel takes
# No call from Python takes the host much less than the first. A launch or two can take the second on a slow host.
_QUICKEST_CALL_US, _SLOWEST_LAUNCH_US = 30.0, 100.0
_Found = TypeVar("_Found")


def diagnose(
    timing: Timing, trace: Trace, kernels: Sequence[ProfiledKernel], capacity: Capacity
) -> list[Finding]:
    """Return the findings, the costliest first. Those with no known gain follow, by their kernel's time."""
    findings = list(_host(timing, trace))
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_us):
        findings += _in_kernel(kernel, capacity, _LEAST_SHARE * timing.device_us)
    return sorted(findings, key=lambda finding: -(finding.saved_us or 0))


def remark(kernel: ProfiledKernel, capacity: Capacity) -> str:
    """Return what may still be worth trying in a kernel that has no finding, or an empty string."""
    return "".join(_applied([idle.narrow_loads], Load(kernel, capacity)))


def _in_kernel(kernel: ProfiledKernel, capacity: Capacity, least_us: float) -> Iterator[Finding]:
    load, total_us = Load(kernel, capacity), kernel.device_us
    if total_us < least_us:
        return
    wastes = _applied(waste.RULES, load)
    major = [suspect for suspect in wastes if (suspect.share or 0) > 0.5]
    for suspect in (*wastes, *_applied(idle.RULES, load)):
        if suspect.share is None:
            yield Finding(suspect.kind, kernel.name, suspect.evidence)
            continue
        evidence, most = suspect.evidence, load.gain(suspect.share, suspect.after)
        if most < _LEAST_GAIN and suspect in major and len(major) > 1:
            # Two causes that each fill a unit would hide each other.
            after = {
                unit: min(other.after.get(unit, busy) for other in major) for unit, busy in load.busy.items()
            }
            evidence += " The gain comes only if this kernel's other finding is mended too."
            most = load.gain(suspect.share, after)
        saved_us = max(0.0, total_us - _FIXED_US * kernel.calls) * (1 - 1 / most)
        gain = total_us / (total_us - saved_us)
        if gain >= _LEAST_GAIN and saved_us >= least_us:
            yield Finding(suspect.kind, kernel.name, evidence, gain, saved_us, suspect.metrics)


def _applied(rules: Sequence[Callable[[Load], _Found | None]], load: Load) -> list[_Found]:
    found = []
    for rule in rules:
        # A rule is skipped if the GPU lacks one of its counters, or the kernel did none of what it divides by.
        with contextlib.suppress(KeyError, ZeroDivisionError):
            found.append(rule(load))
    return [result for result in found if result]


def _host(timing: Timing, trace: Trace) -> Iterator[Finding]:
    """In a loop the host runs ahead of the GPU, so it costs time only where it is the slower of the two."""
    launches = trace.launches
    transfers = [launch for launch in launches if "HtoD" in launch.name or "DtoH" in launch.name]
    # A call that only copies was made in order to copy.
    transfer_us = sum(launch.device_us for launch in transfers) if len(launches) > 1 else 0.0
    loop_us = max(timing.host_us, timing.device_us)
    mended_us = max(timing.device_us - transfer_us, _QUICKEST_CALL_US)
    unavoidable_us = _SLOWEST_LAUNCH_US if len(launches) <= 2 else _QUICKEST_CALL_US
    if loop_us - mended_us <= unavoidable_us or loop_us < _LEAST_GAIN * mended_us:
        return
    evidence = (
        f"The host takes {number(timing.host_us)} µs over a call that keeps the GPU busy for "
        f"{number(timing.device_us)} µs, in {plural(len(launches), 'launch')}."
    )
    if trace.waits:
        evidence += f" It waits for the GPU {plural(len(trace.waits), 'time')}."
    if transfer_us > 0.1 * timing.device_us:
        evidence += f" Copies to and from the host take {number(transfer_us)} µs."
    yield Finding("host", "", evidence, loop_us / mended_us, loop_us - mended_us)
