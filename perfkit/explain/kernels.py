"""A call's launches, with the repeats of one kernel taken together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from perfkit.device.capacity import Capacity, Occupancy
from perfkit.explain.metrics import Counters
from perfkit.timing.trace import Launch


@dataclass(frozen=True)
class ProfiledKernel:
    """The launches of one kernel that have one shape, and take about as long."""

    first: Launch
    position: int  # of that launch among the call's kernels
    calls: int
    device_us: float  # of all of those calls
    metrics: dict[str, float] = field(default_factory=dict)  # of the first launch

    @property
    def name(self) -> str:
        return self.first.short_name

    @property
    def blocks(self) -> int:
        return math.prod(self.first.grid)

    @property
    def threads(self) -> int:
        """The threads of a block."""
        return math.prod(self.first.block)

    @property
    def counters(self) -> Counters:
        return Counters(self.metrics)

    def occupancy(self, capacity: Capacity) -> Occupancy:
        return capacity.occupancy(self.threads, self.first.registers, self.first.shared_bytes)


def grouped(launches: Sequence[Launch]) -> list[ProfiledKernel]:
    """Return the kernels in the order of their first launch. Copies and memsets are left out."""
    by_shape: dict[object, list[ProfiledKernel]] = {}
    for position, launch in enumerate(launch for launch in launches if launch.kind == "kernel"):
        alike = by_shape.setdefault((launch.name, launch.grid, launch.block, launch.shared_bytes), [])
        for index, kernel in enumerate(alike):
            # Another time for the same shape means other arguments, and so perhaps another bottleneck.
            if math.isclose(launch.device_us, kernel.first.device_us, rel_tol=0.25, abs_tol=2):
                total_us = kernel.device_us + launch.device_us
                alike[index] = replace(kernel, calls=kernel.calls + 1, device_us=total_us)
                break
        else:
            alike.append(ProfiledKernel(launch, position, 1, launch.device_us))
    return sorted((kernel for alike in by_shape.values() for kernel in alike), key=lambda k: k.position)
