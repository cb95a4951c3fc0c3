"""Find the Op that the command line names as `file.py:NAME`."""

import re
import sys
import traceback
import types
from pathlib import Path

from perfkit import shipped
from perfkit.op import Op


def split(text: str) -> tuple[Path, str]:
    """Return the file and the name in `file.py:NAME`. The name may be left out."""
    file, name = (text, "") if text.endswith(".py") else text.rpartition(":")[::2]
    if not file.endswith(".py"):
        raise ValueError(
            f"There is no op {text!r}. Choose from: {', '.join(shipped.NAMES)}, or give file.py:NAME or a folder."
        )
    return Path(file).expanduser(), name


def run_file(path: Path, source: bytes) -> dict[str, object]:
    """Run the file as Python runs a script, with its folder first on the path, but not as `__main__`."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # Not under its own name, which may be a library's.
    module = types.ModuleType("perfkit_op_" + re.sub(r"\W", "_", path.stem))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{path} failed{where}. {type(error).__name__}: {error}") from None
    return vars(module)


def from_file(path: Path, source: bytes, name: str) -> Op:
    """Run the file, and return its Op of that name. With no name, it must have only one."""
    names = run_file(path, source)
    found = {key: value for key, value in names.items() if isinstance(value, Op)}
    if name in found or (not name and len(found) == 1):
        return found[name or next(iter(found))]
    if name in names:
        problem = f"{name} in {path} is a {type(names[name]).__name__}, not a pk.Op."
    else:
        problem = f"{path} has no {name!r}." if name else f"Name an Op, as in {path.name}:NAME."
    raise ValueError(f"{problem} " + (f"Its Ops are: {', '.join(found)}." if found else "It defines no Op."))
