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
    """The file of a module that has changed since this process imported it."""
    note_modules()
    return next(
        (each[0] for each in list(_imported.values()) if each and _changed_ns(each[0]) != each[1]), None
    )


def _changed_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
