"""A progress bar that leaves nothing behind, in a terminal or in a notebook."""

import io
import sys
from typing import Any

from tqdm import tqdm


def progress_bar(*args: Any, **options: Any) -> tqdm:
    """As `tqdm`. Its own bar for notebooks is a widget, which a saved notebook shows as an error."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        options = {
            "file": _NotebookLine(),
            "ncols": 90,
            "ascii": False,
            "mininterval": 0.3,
            "position": 0,
        } | options
    return tqdm(*args, leave=False, **options)


class _NotebookLine(io.TextIOBase):
    """One output of the running cell, which shows the last line that was written."""

    _output: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        content = {"text/plain": text.strip()} if text.strip() else {}
        if self._output:
            self._output.update(content, raw=True)
        elif content:
            self._output = display(content, raw=True, display_id=True)
        return len(text)
