"""Compiler options as people write them for nvcc, put in one form that every compiler here can read."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

_SHORT = {
    "--include-path": "-I",
    "-isystem": "-I",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--std": "-std",
    "--pre-include": "-include",
}
_PATHS = {"-I": Path.is_dir, "-include": Path.is_file}
# A cubin is made for one GPU, so these have nothing to choose.
_TARGETS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")
_FOR_TOOLS = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options", "-ccbin")
_WITH_VALUE = (*_PATHS, "-D", "-U", "-std", "-maxrregcount", "--maxrregcount", *_TARGETS, *_FOR_TOOLS)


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
        if flag in _PATHS:
            value = str(Path(value).expanduser().resolve())
            if not _PATHS[flag](Path(value)):
                raise ValueError(f"{value}, which the option {flag} names, does not exist.")
        if flag not in _TARGETS:
            found.append(flag + value if flag in ("-I", "-D", "-U") or not value else f"{flag}={value}")
    return tuple(found)


def macros(options: Iterable[str]) -> dict[str, str]:
    """Return the -D macros that are for the user's code, and so must not touch the headers that come before it."""
    found = (re.fullmatch(r"-D(?!NDEBUG|CUDA)([A-Za-z]\w*)=(.*)", word, re.DOTALL) for word in options)
    return {match[1]: match[2] for match in found if match}


def for_compiler(options: Iterable[str]) -> tuple[str, ...]:
    """Return the options that the translation unit does not already hold as #define and #include lines."""
    return tuple(word for word in options if not (macros([word]) or word.startswith("-include=")))


def first_headers(options: Iterable[str]) -> list[str]:
    return [word.removeprefix("-include=") for word in options if word.startswith("-include=")]


def include_folders(options: Iterable[str]) -> list[Path]:
    return [Path(option[2:]) for option in options if option.startswith("-I")]


def with_standard(options: Sequence[str], default: str) -> list[str]:
    """Return `options`, with the C++ standard `default` unless they choose one."""
    return [*options] if any(word.startswith("-std=") for word in options) else [*options, f"-std={default}"]
