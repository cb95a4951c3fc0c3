"""One cause of lost time, and the usual cure for each kind."""

from dataclasses import dataclass

from perfkit.plumbing.words import clipped, number

CURES = {
    "uncoalesced": "Let neighbouring threads touch neighbouring addresses, or pass the data through a tile of "
    "shared memory.",
    "bank conflicts": "Pad each row of the shared array by one access, or index it so that a warp's lanes fall in "
    "different banks.",
    "divergence": "Arrange the work so that the 32 lanes of a warp take the same branches, and loop about as often.",
    "local memory": "Index arrays only by constants, in unrolled loops. If registers spill, keep fewer values alive "
    "or loosen __launch_bounds__.",
    "atomics": "Combine values within the warp or the block first, and then use one atomic for all of them.",
    "too few blocks": "Split the work over more blocks. For a reduction, give each output several blocks.",
    "low occupancy": "Use less of what limits it, or give each thread several independent loads.",
    "uneven blocks": "Split the longest blocks' work, or use more and smaller blocks.",
    "little reuse": "Use each loaded value for more arithmetic: keep tiles in shared memory, and let each thread "
    "compute several outputs in registers.",
    "host": "Launch fewer and larger kernels, avoid .item() and copies to the CPU, or replay the call as a CUDA graph.",
}


@dataclass(frozen=True)
class Finding:
    """One cause of lost time.

    Attributes:
        kind: a key of `CURES`, such as "uncoalesced".
        kernel: the kernel's name. It is empty for the kind "host".
        gain: roughly how many times faster that kernel could be, or for "host" the call. None where it is not known.
        saved_us: what that gain would take off the call.
        metrics: the counters behind the evidence, as Nsight Compute names them.
    """

    kind: str
    kernel: str
    evidence: str
    gain: float | None = None
    saved_us: float | None = None
    metrics: tuple[str, ...] = ()

    @property
    def cure(self) -> str:
        return CURES[self.kind]

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()} in {clipped(self.kernel, 48)}" if self.kernel else "Host overhead"

    def __str__(self) -> str:
        gain = ""
        if self.gain and self.saved_us:
            times = f"{self.gain:.1f}" if self.gain < 10 else f"{self.gain:,.0f}"
            gain = f" Without that it could be about {times}× faster, which would save {number(self.saved_us)} µs."
        return f"{self.title}. {self.evidence}{gain} {self.cure}"
