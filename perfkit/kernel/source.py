"""A kernel's text and the headers that it includes, as they were when last read."""

import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfkit.kernel import options

INCLUDE_FOLDER = Path(__file__).parent / "include"
PRELUDE_FOLDER = Path(__file__).parent / "prelude"
PROBE_FILE = "the launch"  # as compile errors name the lines that follow the user's
_COMPUTED_INCLUDE = re.compile(r"^[ \t]*#\s*include\s+\w", re.MULTILINE)
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    text: str
    filename: str  # as compile errors show it
    folder: Path  # where its includes are looked for
    headers: tuple[str, ...]  # the text of each
    # The modification time and size of every file that was read.
    stamps: tuple[tuple[str, tuple[int, int]], ...]
    digest: str  # of the headers, which makes a unit's text a full key for any cache of what is built from it
    macros: Mapping[str, str]  # from the options
    includes: str  # the #include lines that the options ask for

    def edited(self) -> bool:
        """Return whether a file has changed since it was read."""
        for path, stamp in self.stamps:  # noqa: SIM110 (each launch asks, and a generator is slow to start)
            if _stamp(path) != stamp:
                return True
        return False

    def unit(self, instance: str, macros: Mapping[str, str], constants: Sequence[str] = ()) -> str:
        """Return the translation unit. Its line numbers are those of the user's file.

        After the user's text, it has the compiler note the types and the symbols of `instance` and `constants`.
        """
        macros = {**self.macros, **macros}
        types = ", ".join(f"decltype({name})" for name in (f"&{instance}", *constants))
        addresses = "".join(f", (void*)&{name}" for name in constants)
        lines = [
            f"// {self.digest}",
            '#include "perfkit_prelude.cuh"',
            *(["#include <cuda_fp8.h>"] if "__nv_fp8" in str((instance, macros)) else []),
            *(f"#define {name} {value}" for name, value in macros.items()),
            self.includes,
            f"#line 1 {json.dumps(self.filename, ensure_ascii=False)}",
            self.text,
            f'\n#line 1 "{PROBE_FILE}"',
            *(_still_defined(name, value) for name, value in macros.items() if name.isidentifier()),
            f"__device__ auto pk_signature = pk::signature::of<{types}>;",
            "#ifndef __CUDACC_RTC__",
            f"__device__ void* pk_symbols[] = {{(void*)&{instance}{addresses}}};",
            "#endif\n",
        ]
        return "\n".join(lines)


def _still_defined(name: str, value: str) -> str:
    """Return a check that the source has not replaced a macro, which a compiler would only warn of."""
    message = (
        f"the source has its own #define {name}, which replaces the value given. Put it under #ifndef {name}."
    )
    same = f"pk::signature::same(PK_TEXT({name}), PK_TEXT({value}))"
    return f'#ifdef {name}\nstatic_assert({same}, "{message}");\n#endif'


def read(origin: str | Path, name: str, words: Sequence[str] = ()) -> Source:
    """Read CUDA C from a path, or take it as it is from a string. `words` are its compiler options."""
    listed = (Path(folder) for folder in os.environ.get("CPATH", "").split(os.pathsep) if folder)
    include_folders = [*options.include_folders(words), *listed]
    includes = "".join(f'#include "{header}"\n' for header in options.first_headers(words))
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
            candidates = (place / included for place in (here, folder, INCLUDE_FOLDER, *include_folders))
            # Of several files with this name, any may be the one that the compiler takes.
            for path in (candidate.resolve() for candidate in candidates if candidate.is_file()):
                if str(path) not in stamps:
                    headers.append(load(path))
                    follow(headers[-1], path.parent)

    if isinstance(origin, Path):
        text, filename, folder = load(origin), str(origin), origin.parent
    else:
        text, filename, folder = origin, f"{name.partition('<')[0].rpartition(':')[2]}.cu", Path.cwd()
    follow(includes + text, folder)
    # A header that a macro names is not followed, so no earlier build may be taken for this one.
    unknown = any(map(_COMPUTED_INCLUDE.search, (text, *headers)))
    digest = uuid.uuid4().hex if unknown else hashlib.sha256("".join(headers).encode()).hexdigest()
    return Source(
        text, filename, folder, tuple(headers), tuple(stamps.items()), digest, options.macros(words), includes
    )


@functools.cache
def own_digest(*folders: Path) -> str:
    """Return a digest of perfkit's headers and of its files in `folders`, so that a new perfkit builds again."""
    paths = sorted(
        path for folder in (INCLUDE_FOLDER, PRELUDE_FOLDER, *folders) for path in folder.glob("*.*")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size
