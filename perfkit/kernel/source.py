"""A kernel's text and the headers that it includes, as they were when last read."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

INCLUDE_FOLDER = Path(__file__).parent / "include"
PRELUDE_FOLDER = Path(__file__).parent / "prelude"
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    text: str
    filename: str  # as compile errors show it
    folder: Path  # where its includes are looked for
    headers: tuple[str, ...]  # the text of each
    stamps: tuple[
        tuple[str, tuple[int, int]], ...
    ]  # the modification time and size of every file that was read

    def edited(self) -> bool:
        """Return whether a file has changed since it was read."""
        return any(_stamp(path) != stamp for path, stamp in self.stamps)

    def unit(self, defines: Mapping[str, str], checks: str) -> str:
        """Return the translation unit. Its line numbers are those of the user's file."""
        macros = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        # The headers' digest makes this text a full key for any cache of what is built from it.
        digest = hashlib.sha256("".join(self.headers).encode()).hexdigest()
        filename = json.dumps(self.filename, ensure_ascii=False)
        return f'// {digest}\n#include "perfkit_prelude.cuh"\n{macros}#line 1 {filename}\n{self.text}\n\n{checks}'


def read(origin: str | Path, name: str) -> Source:
    """Read CUDA C from a path, or take it as it is from a string."""
    stamps: dict[str, tuple[int, int]] = {}
    headers: list[str] = []

    def load(path: Path) -> str:
        stamps[str(path)] = _stamp(str(path))
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None

    def follow(text: str, here: Path) -> None:
        for included in _INCLUDE.findall(text):
            candidates = (place / included for place in (here, folder, INCLUDE_FOLDER))
            path = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
            if path and str(path) not in stamps:
                headers.append(load(path))
                follow(headers[-1], path.parent)

    if isinstance(origin, Path):
        text, filename, folder = load(origin), str(origin), origin.parent
    else:
        text, filename, folder = origin, f"{name}.cu", Path.cwd()
    follow(text, folder)
    return Source(text, filename, folder, tuple(headers), tuple(stamps.items()))


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size
