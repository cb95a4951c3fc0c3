"""`Cases`: a list of cases that shows itself as a table, and can be saved."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from perfkit.cases.case import RESERVED, as_text
from perfkit.plumbing.display import PLAIN_TEXT
from perfkit.plumbing.files import write_atomically


class Cases(list[dict[str, Any]]):
    """A list of dicts, as `sweep` and `Op` take it."""

    @property
    def df(self) -> pd.DataFrame:
        """A line for each case, and a column for each key."""
        return pd.DataFrame(self, columns=self._keys())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a JSON list with a case on each line, atomically. `read_cases` reads it."""
        lines = ",\n".join(json.dumps(case, ensure_ascii=False, default=str) for case in self)
        write_atomically(Path(path), f"[\n{lines}\n]\n")
        return Path(path)

    def _keys(self) -> list[str]:
        keys = dict.fromkeys(key for case in self for key in case)
        return sorted(keys, key=lambda key: (key != "label", key in RESERVED, "." in key))

    def _shown(self) -> pd.DataFrame:
        lines = [{key: as_text(value) for key, value in case.items()} for case in self]
        return pd.DataFrame(lines, columns=self._keys()).fillna("")

    def __repr__(self) -> str:
        return self._shown().to_string(max_rows=60) if self else "[]"

    def _repr_html_(self) -> str:
        return str(self._shown().to_html(max_rows=60, border=0, classes=PLAIN_TEXT))
