"""What an export holds: the report, its figures, and the numbers behind them."""

import os
from pathlib import Path

import pandas as pd

from perfkit.compare import Comparison, compare
from perfkit.report.description import description
from perfkit.report.folder import write_export
from perfkit.report.speedups import has_errors, has_speedups
from perfkit.report.style import images
from perfkit.results import Results
from perfkit.results.private import publishable, without_real_paths


def export_comparison(comparison: Comparison, folder: str | os.PathLike[str]) -> Path:
    """Everything is made before anything is written, so that an error leaves the folder as it was."""
    public = _published(comparison)
    files = {"results.json": public.after.as_json().encode()}
    if public.before is not public.after:
        files["results-before.json"] = public.before.as_json().encode()
    if not public.after.stale:  # only the JSON can say that its times are of other code
        files |= {"results.csv": _csv(public.after.df), "comparison.csv": _csv(public.df)}
    if any(pair.after and pair.after.timings for pair in public.pairs):
        files |= images(_about_the_pair(public).plot(), "times")
    if has_speedups(public):
        files |= images(public.plot(), "speedups")
    elif has_errors(public):
        files |= images(public.plot(), "errors")
    files["report.md"] = description(public).encode()
    return write_export(folder, files, "report")


def export_results(results: Results, folder: str | os.PathLike[str]) -> Path:
    """One sweep is reported as its subject against its baseline."""
    return export_comparison(compare(results), folder)


def _about_the_pair(comparison: Comparison) -> Results:
    """The results after, about the variants that the caller of `compare` named."""
    if not (comparison.named and comparison.variants):
        return comparison.after
    baseline, subject = comparison.variants
    return comparison.after.about(
        subject, baseline=baseline if comparison.before is comparison.after else None
    )


def _published(comparison: Comparison) -> Comparison:
    """The same comparison, of results that say nothing of this machine."""
    before, after = comparison.before, comparison.after
    return compare(
        publishable(before),
        None if after is before else publishable(after),
        variants=without_real_paths(comparison.variants) if comparison.named else None,
        float16=comparison.float16,
    )


def _csv(table: pd.DataFrame) -> bytes:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""

    def inert(cell: object) -> object:
        return (
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
        )

    return str(table.map(inert).to_csv(index=False, lineterminator="\r\n")).encode()
