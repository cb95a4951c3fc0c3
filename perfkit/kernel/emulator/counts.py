"""What a launch under `counting` did, by source line. counts.h writes the numbers."""

import re
from pathlib import Path

from pydantic import BaseModel

from perfkit.kernel.emulator.messages import NO_FOLDER

_LINE_DIRECTIVE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)(?:\s+"(.*)")?')


class LineCounts(BaseModel, frozen=True):
    """The counts of one line, summed over a launch. A request is one warp-wide load or store, and no atomic is one."""

    file: str  # the base name, or "" for a source that was given as a string
    line: int
    text: str
    global_requests: int = 0
    sectors: int = 0  # of 32 bytes
    fewest_sectors: int = 0  # that the same bytes could have been in
    shared_requests: int = 0
    wavefronts: int = 0
    fewest_wavefronts: int = 0  # with no bank conflict
    atomics: int = 0  # by threads
    most_on_one_address: int = 0  # over the launch, or over a block for shared memory
    shared_atomics: int = 0  # those of `atomics` that were on shared memory
    warp_steps: int = 0  # how often a warp came to this line, if it starts a basic block or accesses memory
    lane_steps: int = 0  # the lanes that were active in those steps
    possible_lane_steps: int = 0  # the lanes that those warps have


class CountedLaunch(BaseModel, frozen=True):
    """One launch, with the lines that have some count, in the order of their files."""

    name: str
    instance: str  # as C++ names it, such as `scale<float>`
    grid: tuple[int, ...]
    block: tuple[int, ...]
    lines: list[LineCounts]


def read_lines(report: str, unit: str) -> list[LineCounts]:
    """Return the lines of a report from counts.h, with their text from the translation unit or from a header."""
    names = list(LineCounts.model_fields)[3:]
    texts = _numbered(unit, "")
    lines = []
    for row in report.splitlines():
        numbers, _, path = row.partition("\t")
        line, *counts = map(int, numbers.split())
        if not any(counts):
            continue
        source = path.removeprefix(f"{NO_FOLDER}/")
        if (source, line) not in texts and Path(path).is_file():
            texts |= _numbered(Path(path).read_text(encoding="utf-8-sig", errors="replace"), source)
        file, text = Path(path).name if source == path else "", texts.get((source, line), "")
        lines.append(LineCounts(file=file, line=line, text=text, **dict(zip(names, counts, strict=True))))
    return lines


def _numbered(text: str, file: str) -> dict[tuple[str, int], str]:
    """Return each stripped line by the file and number that the compiler gives it, which `#line` can change."""
    lines, number = {}, 1
    for line in text.split("\n"):
        if directive := _LINE_DIRECTIVE.match(line):
            number, file = int(directive[1]), directive[2] or file
        else:
            lines[file, number] = line.strip()
            number += 1
    return lines
