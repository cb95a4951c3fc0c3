"""Notice a module whose file was edited after a worker imported it, since that worker would time the old code."""

import os
import sys

from perfkit.plumbing import torch_internals

_imported: dict[str, tuple[str, int | None] | None] = {}


def note_modules() -> None:
    """Remember the files of the modules that were imported since the last call, as they are now."""
    for name in sys.modules.keys() - _imported.keys():
        path = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
        # A script's definitions come by value, and torch.compile names the modules that it writes by their text.
        watched = path.endswith(".py") and not name.startswith(("__m", torch_internals.GENERATED_MODULES))
        _imported[name] = (path, _changed_ns(path)) if watched else None


def edited_module() -> str | None:
    """Return the file of a module that has changed since this process imported it, if there is one."""
    note_modules()
    files = filter(None, list(_imported.values()))
    return next((path for path, changed_ns in files if _changed_ns(path) != changed_ns), None)


def _changed_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
