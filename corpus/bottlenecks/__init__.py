"""Calls with one planted bottleneck each, and their mended twins, on which `pk.explain` is judged."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Planted:
    """A slow call whose first finding should be of this `kind`, and a twin that should have no such finding.

    `make(device, small)` makes seeded inputs and returns the slow call and the mended one, whose results are equal
    up to rounding. The sizes are for an H100, or for the emulator if `small` is true.
    """

    name: str
    kind: str
    make: Callable[[torch.device, bool], tuple[Call, Call]]
