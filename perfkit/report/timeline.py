"""Draw one call as the profiler saw it: a lane for the host, and one for each stream."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes

from perfkit.plumbing.words import clipped, plural
from perfkit.report.scales import left_labels
from perfkit.report.style import BLUE, GREEN, GRID, INK, ORANGE, PINK, literal
from perfkit.timing.trace import Launch, Trace

_MOST_LANES = 6
_MOST_LINKS = 50  # lines from a launch to its kernel. More would cover each other
_CHARACTERS = 100  # of a kernel's name that fit across the axes
_Span = tuple[float, float]  # a start and a length


def end_us(trace: Trace) -> float:
    """Return when the call had returned and the GPU was done."""
    return max([trace.returned_us, *(launch.start_us + launch.device_us for launch in trace.launches)])


def lanes(trace: Trace) -> dict[str, list[Launch]]:
    """Return the launches by the name of their lane. The streams that have no room share the last one."""
    streams = list(dict.fromkeys(launch.stream for launch in trace.launches))
    names = {stream: f"GPU, stream {stream}" if len(streams) > 1 else "GPU" for stream in streams}
    if streams[_MOST_LANES:]:
        rest = streams[_MOST_LANES - 1 :]
        names |= dict.fromkeys(rest, plural(len(rest), "more stream"))
    found: dict[str, list[Launch]] = {}
    for launch in trace.launches:
        found.setdefault(names[launch.stream], []).append(launch)
    return found


def draw_timeline(axes: Axes, trace: Trace, width_us: float) -> str:
    """Draw `trace` on a scale that ends at `width_us`, and return a summary of it."""
    by_lane, gaps = lanes(trace), list(_gaps(trace))

    def bars(spans: list[_Span], lane: int, colour: str, label: str, **style: Any) -> None:
        if spans:
            style = {"lw": 0, "snap": False} | style
            axes.broken_barh(spans, (lane - 0.3, 0.6), fc=colour, label=label, **style)

    bars([(0, trace.returned_us)], 0, GRID, "_host")
    bars([(start, end - start) for start, end in trace.waits], 0, PINK, "host waits for GPU")
    mark: dict[str, Any] = {"ls": "", "color": INK, "clip_on": False}
    queued = [launch.queued_us for launch in trace.launches]
    axes.plot(
        queued, [0] * len(queued), "|", ms=9, mew=1 if len(queued) < 80 else 0.5, label="launch", **mark
    )
    axes.plot(trace.returned_us, 0, "D", ms=5, mfc="white", label="return", **mark)
    for lane, launches in enumerate(by_lane.values(), start=1):
        bars(gaps, lane, ORANGE, "GPU idles for host", alpha=0.45)
        for label, colour in (("kernel", BLUE), ("copy or memset", GREEN)):
            ran = [launch for launch in launches if (launch.kind == "kernel") == (label == "kernel")]
            # The outline keeps a launch visible that is shorter than a pixel.
            bars(
                [(launch.start_us, launch.device_us) for launch in ran],
                lane,
                colour,
                label,
                ec=colour,
                lw=0.3,
            )
        for launch in launches:
            if len(queued) <= _MOST_LINKS:
                axes.plot([launch.queued_us, launch.start_us], [0.3, lane - 0.3], color=INK, lw=0.4)
            if launch.device_us > 0.02 * width_us:
                axes.vlines(launch.start_us, lane - 0.3, lane + 0.3, color="white", lw=0.6)
            if (room := int(_CHARACTERS * launch.device_us / width_us)) >= 10:
                name, middle = (
                    literal(clipped(launch.short_name, room)),
                    launch.start_us + launch.device_us / 2,
                )
                axes.text(middle, lane, name, ha="center", va="center", color="white", fontsize=8)
    left_labels(axes, ["host", *by_lane])
    axes.set_xlim(0, width_us)
    idle = sum(length for _, length in gaps) / end_us(trace)
    count = plural(len(queued), "launch")
    return f"{count}, and the GPU idles for the host {f'{idle:.0%}' if idle >= 0.01 else '<1%'} of the time"


def _gaps(trace: Trace) -> Iterator[_Span]:
    """Yield the spans in which no stream has work, because the host has not yet handed over any."""
    latency_us = max(0.0, min(launch.start_us - launch.queued_us for launch in trace.launches))
    busy_until = 0.0
    for launch in sorted(trace.launches, key=lambda launch: launch.start_us):
        # The GPU also pauses between two kernels that were both queued in time, and that is not the host's doing.
        if min(launch.start_us, launch.queued_us + latency_us) > busy_until:
            yield busy_until, launch.start_us - busy_until
        busy_until = max(busy_until, launch.start_us + launch.device_us)
    if trace.returned_us > busy_until:
        yield busy_until, trace.returned_us - busy_until
