"""Take this machine out of results that are to be published: its paths, its name and its user's."""

import hashlib
import os
import re
import socket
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


def publishable(results: Results) -> Results:
    """Paths go from every field. Names go from messages, since elsewhere such a word is the author's choice."""
    content = without_paths(results.model_dump(exclude={"limits"}))
    names = _private_names()
    for row in content["rows"]:
        row["message"] = names.sub("[name]", row["message"])
    return Results.model_validate(content | {"limits": results.limits, "origin": results.origin})


def without_paths(value: Any) -> Any:
    """`value`, with each absolute path in its strings cut to a file name and a tag that tells paths apart."""
    if isinstance(value, dict):
        return {without_paths(name): without_paths(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(each) for each in value]
    return _PATH.sub(_shortened, value) if isinstance(value, str) and "/" in value else value


def _shortened(match: re.Match[str]) -> str:
    path = PurePosixPath(match[0])
    tag = f"{PATH_TAG}{hashlib.sha256(match[0].encode()).hexdigest()[:6]}]"
    name = path.name.rpartition(" ")[2]  # words before it may be a folder's, in a quoted command
    is_file = PurePosixPath(name).suffix and path.parent.name != "home"
    return f"{tag}/{_private_names().sub('[name]', name)}" if is_file else tag


def _private_names() -> re.Pattern[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], Path.home().name, os.environ.get("USER", "")} - {""}
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])")
