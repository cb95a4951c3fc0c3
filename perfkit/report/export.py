"""What an export holds: the report, its figures, and the numbers behind them."""

import os
from pathlib import Path

from perfkit.report.folder import write_export
from perfkit.report.style import images
from perfkit.results import Results


def export_results(results: Results, folder: str | os.PathLike[str]) -> Path:
    files = {
        "results.json": f"{results.model_dump_json()}\n".encode(),
        "results.csv": results.df.to_csv(index=False).encode(),
        **images(results.plot(), "times"),
        "report.md": f"```\n{results}\n```\n".encode(),
    }
    return write_export(folder, files, "report")
