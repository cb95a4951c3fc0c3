"""What a measurement returns."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from perfkit.plumbing.display import card

Method = Literal["cupti", "events", "wall"]
Cache = Literal["cold", "warm"]
_LABELS = {"cupti": "GPU busy (CUPTI)", "events": "between CUDA events", "wall": "wall time on the CPU"}


class TimingWarning(UserWarning):
    """A figure may not be the one that an idle GPU would give, or was taken in a less exact way."""


@dataclass(frozen=True)
class KernelTime:
    """One kernel, copy or memset, over one call of the timed function."""

    name: str
    kind: Literal["kernel", "copy", "memset"]
    calls: float
    device_us: float  # of all of those calls

    @property
    def short_name(self) -> str:
        """The name without its namespaces, template arguments and parameters."""
        if self.kind != "kernel":
            return self.name
        plain = self.name.removeprefix("void ").replace("(anonymous namespace)", "")
        return re.split(r"[<(]", plain)[0].rpartition("::")[2]


@dataclass(frozen=True, repr=False)
class Timing:
    """The time of one call, in microseconds."""

    samples: tuple[float, ...]  # every repeat's device time
    wall_us: float  # from the call until the GPU is idle again
    host_us: float  # from the call until it returns
    kernels: tuple[KernelTime, ...]  # in the order of their first launch; only CUPTI sees them
    peak_bytes: int | None  # the most that a call held of torch's GPU memory, above what was held before
    method: Method
    cache: Cache
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.samples:
            raise ValueError("a timing needs at least one sample")

    @property
    def device_us(self) -> float:
        """The median of the samples."""
        return statistics.median(self.samples)

    @property
    def noise(self) -> float:
        """The samples' spread as a share of their median."""
        return relative_spread(self.samples)

    @property
    def host_bound(self) -> bool:
        """Whether the GPU would sit idle for most of a loop over this call."""
        return self.method == "cupti" and self.host_us > 2 * self.device_us

    @property
    def df(self) -> pd.DataFrame:
        """The kernel list."""
        rows = [(each.short_name, each.kind, each.calls, each.device_us) for each in self.kernels]
        return pd.DataFrame(rows, columns=["name", "kind", "calls", "device_us"])

    def __repr__(self) -> str:
        table = [self.df.to_string(index=False, float_format="{:.5g}".format)] if self.kernels else []
        return "\n".join(self._lines() + table)

    def _repr_html_(self) -> str:
        headline, *notes = self._lines()
        table = self.df.to_html(index=False, float_format="{:.5g}".format, border=0) if self.kernels else ""
        return card(headline, notes, table)

    def _lines(self) -> list[str]:
        lines = [
            f"{self.device_us:,.2f} µs ± {self.noise:.1%} {_LABELS[self.method]}, {len(self.samples)} samples"
        ]
        if self.method != "wall":
            bound = " (host-bound)" if self.host_bound else ""
            lines[0] += f", {self.cache} L2"
            lines.append(
                f"wall {self.wall_us:,.1f} µs, host {self.host_us:,.1f} µs{bound}, "
                f"peak memory {(self.peak_bytes or 0) / 2**20:,.1f} MiB"
            )
        return lines + [f"Warning: {warning}" for warning in self.warnings]


def require_cache(cache: str) -> None:
    if cache not in ("cold", "warm"):
        raise ValueError(f'cache is "cold" or "warm", not {cache!r}.')


def relative_spread(samples: Sequence[float]) -> float:
    """A standard deviation that one stray sample cannot move (from the median deviation), over the median."""
    middle = statistics.median(samples)
    return 1.4826 * statistics.median(abs(sample - middle) for sample in samples) / middle if middle else 0.0
