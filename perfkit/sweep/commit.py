"""Find the git commit that holds an Op's code."""

import os
import subprocess
from pathlib import Path

from perfkit.fingerprint import reachable
from perfkit.fingerprint.own_code import is_own_function
from perfkit.op import Op
from perfkit.sweep.outcome import Outcome

_PERFKIT = Path(__file__).resolve().parents[1]
# Other untracked files, such as an earlier run's reports, do not make a tree dirty.
_CODE = (b".py", b".cu", b".cuh", b".h", b".hpp", b".c", b".cc", b".cpp")
# A git hook sets these, and they would point git at the hook's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_TIMEOUT_S = 20


def commit_of(op: Op) -> Outcome:
    """Return a row's `commit` and `dirty`, or nothing if git cannot tell."""
    for folder, name in {path.parent: path.name for path in _files(op)}.items():
        # A repository does not hold the files that it ignores, such as those of a virtual environment.
        if _git(folder, "check-ignore", "--", f"./{name}") is not None:
            continue
        status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=all", "-z")
        if status is None:
            continue
        entries = status.split(b"\0")
        commit = next(entry for entry in entries if entry.startswith(b"# branch.oid ")).split()[-1].decode()
        dirty = any(
            entry.startswith((b"1 ", b"2 ", b"u ")) or (entry.startswith(b"? ") and entry.endswith(_CODE))
            for entry in entries
        )
        return {} if commit == "(initial)" else {"commit": commit, "dirty": dirty}
    return {}


def _files(op: Op) -> list[Path]:
    """Return the files of the Op's code, the last variant's first. perfkit's count only for an Op of its own."""

    def names(*roots: object) -> list[str]:
        return [obj.__code__.co_filename for root in roots for obj in reachable(root) if is_own_function(obj)]

    named = [*names(*reversed(list(op.variants.values()))), *op.sources, *names(op.inputs, op.reference)]
    paths = [Path(name).resolve() for name in dict.fromkeys(named) if name != "<string>"]
    paths = [path for path in paths if not path.is_relative_to(_PERFKIT)] or paths
    paths = [path for path in paths if os.path.exists(path) and "site-packages" not in path.parts]
    return [path / "any" if path.is_dir() else path for path in paths]  # a folder may be a repository's top


def _git(folder: Path, *arguments: str) -> bytes | None:
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    try:
        return subprocess.check_output(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
