"""One report for several Ops, above each Op's own export."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from perfkit.compare import Comparisons
from perfkit.compare.several import OpVerdict, alone
from perfkit.plumbing.files import require_folder
from perfkit.report.description import Tables
from perfkit.report.export import as_csv, published
from perfkit.report.folder import write_export
from perfkit.report.markdown import Line, bullets, code, page, table, text
from perfkit.results.folder import RESULTS, folder_name, load_error, set_aside_others
from perfkit.results.private import publishable, without_paths, without_real_paths

_MOST_TABLES, _MOST_SOURCES = 20, 6
_CSV = "comparison.csv"


def export_comparisons(found: Comparisons, folder: str | os.PathLike[str]) -> Path:
    """Export each Op in a folder of its own, then write the report on them all."""
    folder = require_folder(Path(folder).expanduser())
    for kept in set_aside_others(folder, [op.name for op in found.ops if op.results is not None]):
        warnings.warn(f"Results that an earlier export left are now {kept}.", stacklevel=2)
    for op in found.ops:
        place = folder / folder_name(op.name)
        if op.comparison is not None:
            op.comparison.export(place)
        elif op.results is not None and load_error(op.results) is not None:
            publishable(op.results).save(place / RESULTS)
        elif op.results is not None:
            op.results.export(place)
    return export_overview(found, folder)


def export_overview(found: Comparisons, folder: Path) -> Path:
    """Write only the report on all of the Ops, and its CSV."""
    public = dataclasses.replace(found, ops=[_published(op) for op in found.ops])
    return write_export(folder, {"report.md": _overview(public).encode(), _CSV: as_csv(public.df)}, "report")


def _published(op: OpVerdict) -> OpVerdict:
    comparison = None if op.comparison is None else published(op.comparison)
    results = None if op.results is None else publishable(op.results)
    if results is not None and load_error(results) is not None:
        return alone(results)
    headline = without_paths(op.headline) if comparison is None else comparison.headline
    return OpVerdict(without_real_paths(op.name), op.status, headline, results, comparison)


def _overview(found: Comparisons) -> str:
    verdict, _, details = found.headline.partition(": ")
    title = "The regression check" if found.compared else "The check of each Op"
    opening = [f"## {title}", f"**{verdict}:** {text(details, 1200)}"]
    opening += [text(line, 700) for line in found.provenance[:_MOST_SOURCES]]
    lines: Iterator[list[Line]] = (
        [[code(op.name, 80), op.status if op.passed else f"**{op.status}**", text(op.headline, 600)]]
        for op in found.ops
    )
    sections = [
        table("Each Op", ["Op", "status", "verdict"], lines, _CSV),
        bullets("What fails", [f"{op.name}: {words}" for op in found.ops for words in op.details], _CSV),
        bullets("Warnings", found.warnings, "each Op's report.md"),
    ]
    for name, comparison in list(found.comparisons.items())[:_MOST_TABLES]:
        if times := Tables(comparison).times(gated=True):
            sections.append(dataclasses.replace(times, title=f"Time of {code(name, 80)}"))
    closing = (
        "The folder of each Op that ran has its full report, with its times and the commands to run it again."
    )
    return page("\n\n".join(opening), filter(None, sections), closing)
