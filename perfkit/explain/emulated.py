"""Findings from the emulator's counts. They have source lines, but no gain, since emulated code is never timed."""

import math
from collections.abc import Callable, Iterator, Sequence

from perfkit.device.capacity import WARP
from perfkit.explain.finding import Finding
from perfkit.explain.metrics import is_uncoalesced
from perfkit.kernel import CountedLaunch, LineCounts

_LEAST_SHARE = 0.15  # of all of a launch's sectors, wavefronts and atomics
_Waste = tuple[str, float, str]  # a kind, the operations that are wasted, and the evidence


def diagnose(launches: Sequence[CountedLaunch]) -> list[Finding]:
    """Return a finding for each kind in each kernel, those that waste the most operations first."""
    wasted: dict[tuple[str, str], float] = {}
    evidence: dict[tuple[str, str], str] = {}
    for launch in launches:
        for kind, count, words in _wastes(launch):
            wasted[kind, launch.instance] = wasted.get((kind, launch.instance), 0) + count
            evidence.setdefault((kind, launch.instance), words)
    return [Finding(*key, evidence[key]) for key in sorted(wasted, key=lambda key: -wasted[key])]


def place(line: LineCounts) -> str:
    return f"{line.file}:{line.line}" if line.file else f"line {line.line}"


def _wastes(launch: CountedLaunch) -> Iterator[_Waste]:
    lines = launch.lines
    least = _LEAST_SHARE * sum(line.sectors + line.wavefronts + line.atomics for line in lines)
    warps = math.prod(launch.grid) * math.ceil(math.prod(launch.block) / WARP)

    def found(
        kind: str, waste: Callable[[LineCounts], float], words: Callable[[LineCounts], str], least: float
    ) -> Iterator[_Waste]:
        if (total := sum(map(waste, lines))) > least:
            worst = max(lines, key=waste)
            yield kind, total, f"At {place(worst)}, `{worst.text}`, {words(worst)}."

    yield from found(
        "uncoalesced",
        _wasted_sectors,
        lambda line: (
            f"a warp's access touches {line.sectors / line.global_requests:.1f} sectors of 32 bytes on "
            f"average, where {line.fewest_sectors / line.global_requests:.1f} would hold its data"
        ),
        least,
    )
    yield from found(
        "bank conflicts",
        _conflicts,
        lambda line: (
            f"shared memory takes {line.wavefronts / line.fewest_wavefronts:.1f} times the passes that it needs"
        ),
        least,
    )
    yield from found(
        "atomics",
        lambda line: line.atomics if _is_contended(line, warps) else 0,
        lambda line: f"{line.most_on_one_address:,} of {line.atomics:,} atomics go to one address",
        least,
    )
    yield from found(
        "divergence",
        lambda line: line.warp_steps * (1 - line.lane_steps / (line.possible_lane_steps or 1)),
        lambda line: (
            f"only {line.lane_steps / line.warp_steps:.1f} of a warp's "
            f"{line.possible_lane_steps / line.warp_steps:.0f} lanes are active on average"
        ),
        0.35 * sum(line.warp_steps for line in lines),
    )


def _wasted_sectors(line: LineCounts) -> int:
    scattered = is_uncoalesced(line.sectors, line.fewest_sectors, line.global_requests)
    return line.sectors - line.fewest_sectors if scattered else 0


def _conflicts(line: LineCounts) -> int:
    return line.wavefronts - line.fewest_wavefronts if line.wavefronts >= 1.5 * line.fewest_wavefronts else 0


def _is_contended(line: LineCounts, warps: int) -> bool:
    """Whether more atomics meet at one address than one from each warp would explain."""
    return line.most_on_one_address > (2 * WARP if line.shared_atomics else max(warps, WARP))
