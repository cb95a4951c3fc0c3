"""Find all the Ops in the files and folders that the command line names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perfkit import shipped
from perfkit.cases import dtype_name
from perfkit.cli import op_file
from perfkit.cli.request import Request
from perfkit.op import Op
from perfkit.results import Results
from perfkit.results.folder import not_loaded

_NOT_OPS = ("_*", ".*", "test_*", "conftest.py", "setup.py")


def is_folder(word: str) -> bool:
    return word not in shipped.NAMES and Path(word).expanduser().is_dir()


def names_ops(word: str) -> bool:
    """Say whether a word is an Op, a file or a folder, and not one more dtype after --dtype."""
    return word in shipped.NAMES or ".py" in word or (is_folder(word) and not _is_dtype(word))


def _is_dtype(word: str) -> bool:
    try:
        return bool(dtype_name(word))
    except ValueError:
        return False


def requests_for(
    words: Sequence[str], read: Callable[[str, Op], Request]
) -> tuple[list[Request], list[Results]]:
    """Return a request for each Op, and results that say why for each file or Op that could not be loaded."""
    places = list(dict.fromkeys(place for word in words for place in _places(word)))
    found: dict[str, tuple[str, Op]] = {}
    failed: dict[str, str] = {}
    for place in places:
        try:
            ops = _ops_in(place, needed=place in words)
        except (ValueError, OSError) as error:
            name = Path(place).name
            failed[name] = f"{failed.get(name, '')} {error}".strip()
            continue
        for spelling, op in ops.items():
            first, other = found.setdefault(op.name, (spelling, op))
            # A file that imports another's Op has the same one again.
            if other is not op and _content(other) != _content(op):
                raise ValueError(
                    f"{first} and {spelling} are both named {op.name!r}. Rename one of these Ops."
                )
    _refuse_shared_names(
        {op_file.split(place)[0].resolve().parent for place in places if place not in shipped.NAMES}
    )

    requests = []
    for spelling, op in found.values():
        try:
            requests.append(read(spelling, op))
        except ValueError as error:
            failed[op.name] = str(error)
    if not (requests or failed):
        raise ValueError(f"There is no pk.Op in {', '.join(words)}.")
    return requests, [not_loaded(name, error) for name, error in failed.items()]


def _places(word: str) -> Iterator[str]:
    if is_folder(word):
        files = [
            path
            for path in sorted(Path(word).expanduser().glob("*.py"))
            if not any(map(path.match, _NOT_OPS))
        ]
        if not files:
            raise ValueError(
                f"{word} has no Python files to look for Ops in. Its subfolders are not searched."
            )
        yield from map(str, files)
    elif word in shipped.NAMES or op_file.split(word)[0].is_file():
        yield word
    else:
        raise ValueError(f"There is no file {op_file.split(word)[0]}.")


def _ops_in(place: str, needed: bool) -> dict[str, Op]:
    """Return the Ops by their spelling on a command line. Unless one is `needed`, the file may be only a helper."""
    if place in shipped.NAMES:
        return {place: shipped.load(place)}
    path, name = op_file.split(place)
    if name:
        return {place: op_file.from_file(path.resolve(), path.read_bytes(), name)}
    names = op_file.run_file(path.resolve(), path.read_bytes())
    ops = {f"{place}:{name}": value for name, value in names.items() if isinstance(value, Op)}
    if needed and not ops:
        raise ValueError(f"{path} defines no Op.")
    return ops


def _content(op: Op) -> object:
    return op.code_hashes(), [(op.identity(case), dtype) for case, dtype in op.points(op.cases)]


def _refuse_shared_names(folders: set[Path]) -> None:
    """Python imports a name once, so an Op in one folder would be measured with another folder's module."""
    for name in list(sys.modules):
        holders = [
            folder
            for folder in folders
            if (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists()
        ]
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") if holders[1:] else None
        if file and any(Path(file).is_relative_to(folder) for folder in holders):
            raise ValueError(
                f"{min(holders)} and {max(holders)} both have a module {name!r}, and only one can be imported. "
                "Rename one, or run each folder by itself."
            )
