"""Compiler options as people write them for nvcc, put in one form that every compiler here can read."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

_SHORT = {
    "--include-path": "-I",
    "-isystem": "-I",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--std": "-std",
}
# A cubin is made for one GPU, so these have nothing to choose.
_TARGETS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")
_FOR_TOOLS = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options", "-ccbin")
_WITH_VALUE = ("-I", "-D", "-U", "-std", "-maxrregcount", "--maxrregcount", *_SHORT, *_TARGETS, *_FOR_TOOLS)


def normalized(options: str | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """Return each option as one word, with absolute include folders. A string is split as by a shell."""
    words = iter(shlex.split(options) if isinstance(options, str) else map(str, options))
    found = []
    for word in words:
        if not (parts := re.fullmatch(r"(-[IDU]|-[\w-]+)[=\s]*(.*)", word.strip(), re.DOTALL)):
            raise ValueError(
                f'A compiler option starts with "-", as in "--use_fast_math" or "-Iinclude", not {word!r}.'
            )
        flag, value = _SHORT.get(parts[1], parts[1]), parts[2]
        if flag in _WITH_VALUE and not (value := value or next(words, "")):
            raise ValueError(f"The compiler option {word} needs a value.")
        if flag == "-I":
            value = str(Path(value).expanduser().resolve())
            if not Path(value).is_dir():
                raise ValueError(f"The include folder {value} does not exist.")
        if flag not in _TARGETS:
            found.append(flag + value if flag in ("-I", "-D", "-U") or not value else f"{flag}={value}")
    return tuple(found)


def include_folders(options: Iterable[str]) -> list[Path]:
    return [Path(option[2:]) for option in options if option.startswith("-I")]
