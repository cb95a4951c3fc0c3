"""Take this machine out of results that are to be published: its paths, its name and its user's."""

import hashlib
import os
import re
import socket
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from perfkit.results.results import Results

PATH_TAG = "[path-"
_PATH = re.compile(
    r"""
    (?: (?<![\w)\]/.*<]) (?!(?<=:)//) (?=/+\.?[^\W\d])  # a slash that starts a word, but not a web address
      | (?<![\w)\]/.*]) (?=/\w+/)                       # a tag or a ratio has only one
      | file:// | (?<=-[IL]) | (?=/(?:home|root|tmp)/)  # and paths that follow a letter
    )
    (?: (?<=(?P<quote>['"`])) )?
    /[^\s'"`:;,()<>\[\]{}|]+
    (?: (?<!\.\w)(?<!\.\w\w)(?<!\.\w{3})(?<!\.\w{4})      # and, unless that ends like a file's name,
        \ [^\n]*? (?=(?P=quote))                          # all up to its closing quote,
      | (?: (?<!\.\w)(?<!\.\w\w)(?<!\.\w{3})(?<!\.\w{4})
            (?:\ [\w&+-]+){1,3} /[^\s'"`:;,()<>\[\]{}|]+  # or folders with spaces in their names,
        ){1,4} \.[^\W\d]\w*                               # if they lead to a file
    )?
    """,
    re.VERBOSE,
)
# Results may have been measured on another machine, which has top folders that this one lacks.
_USUAL_TOP_FOLDERS = (
    "Users",
    "Volumes",
    "content",
    "data",
    "gpfs",
    "lustre",
    "mnt",
    "nfs",
    "scratch",
    "srv",
    "workspace",
)


def publishable(results: Results) -> Results:
    """Remove paths from every field, and the machine's and the user's names from messages."""
    original = results.model_dump(exclude={"limits"})
    content = without_paths(original)
    content |= without_real_paths({field: original[field] for field in ("op", "baseline", "subject")})
    chosen = [
        {field: row[field] for field in ("case", "checked_case", "label", "variant")}
        for row in original["rows"]
    ]
    for fields, source in zip(
        chosen, results.rows, strict=True
    ):  # in a line of code, a slash is rarely a path
        explanations = source.explanations.items()
        fields["explanations"] = {
            phase: why.model_dump() | {"origin": why.origin} for phase, why in explanations
        }
    names = _private_names()
    for row, fields in zip(content["rows"], without_real_paths(chosen), strict=True):
        row.update(fields, message=names.sub("[name]", row["message"]))
        row["weaker"] = row["weaker"] and names.sub("[name]", row["weaker"])
        row["unexplained"] = row["unexplained"] and names.sub("[name]", row["unexplained"])
    return Results.model_validate(content | {"limits": results.limits, "origin": results.origin})


def without_paths(value: Any) -> Any:
    """`value`, with all that looks like an absolute path cut to a file name and a tag that tells paths apart.

    The result is the same on every machine, and for a value that either function here has already cut.
    """
    return _replaced(value, _shortened)


def without_real_paths(value: Any) -> Any:
    """The same for names that the user chose, where `/encoder/layer.0/Add` is more likely a node than a file.

    Such text is a path only if its first folder exists on this machine, or is a usual one such as `/scratch`.
    """
    folders = "|".join(map(re.escape, {*_USUAL_TOP_FOLDERS, *(path.name for path in Path("/").glob("*"))}))
    real = re.compile(rf"(?<![\w.])/(?:{folders})(?![\w-])|/(?:home|root|tmp)/")
    return _replaced(value, lambda match: _shortened(match) if real.search(match[0]) else match[0])


def _replaced(value: Any, replacement: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, dict):
        return {_replaced(key, replacement): _replaced(item, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, replacement) for item in value]
    return _PATH.sub(replacement, value) if isinstance(value, str) and "/" in value else value


def _shortened(match: re.Match[str]) -> str:
    path = PurePosixPath(match[0])
    tag = f"{PATH_TAG}{hashlib.sha256(match[0].encode(errors='backslashreplace')).hexdigest()[:6]}]"
    name = path.name.rpartition(" ")[2]  # words before it may be a folder's, in a quoted command
    is_file = PurePosixPath(name).suffix and path.parent.name != "home"
    return f"{tag}/{_private_names().sub('[name]', name)}" if is_file else tag


def _private_names() -> re.Pattern[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], Path.home().name, os.environ.get("USER", "")} - {""}
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])")
