"""`Cases`: a list of cases that shows itself as a table, and can be saved."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from perfkit.cases.case import RESERVED, as_text
from perfkit.plumbing.display import Result, Table, View
from perfkit.plumbing.files import write_atomically
from perfkit.plumbing.tables import with_literal_headings
from perfkit.plumbing.words import plural

_MAX_SHOWN = 60


class Cases(Result, list[dict[str, Any]]):
    """A list of dicts, as `sweep` and `Op` take it."""

    @property
    def df(self) -> pd.DataFrame:
        """A row for each case, and a column for each key."""
        return pd.DataFrame(self, columns=self._keys())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a JSON list with a case on each line, atomically. `read_cases` reads it."""
        lines = ",\n".join(json.dumps(case, ensure_ascii=False, default=str) for case in self)
        write_atomically(Path(path), f"[\n{lines}\n]\n")
        return Path(path)

    def _keys(self) -> list[str]:
        keys = dict.fromkeys(key for case in self for key in case)
        return sorted(keys, key=lambda key: (key != "label", key in RESERVED, "." in key))

    def _view(self) -> View:
        rows = [{key: as_text(value) for key, value in case.items()} for case in self[:_MAX_SHOWN]]
        table = pd.DataFrame(rows, columns=self._keys())
        if "" not in table:
            table.insert(0, "", range(len(rows)))  # the position, by which an error names a case
        notes = [f"The first {_MAX_SHOWN} are shown. `.df` has all."] if len(self) > _MAX_SHOWN else []
        return View(plural(len(self), "case"), notes, [Table(with_literal_headings(table))])
