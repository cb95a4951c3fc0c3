"""What an export holds: the report, its figures, and the numbers behind them."""

import os
from pathlib import Path

import pandas as pd

from perfkit.compare import Comparison, compare
from perfkit.report.description import description
from perfkit.report.folder import write_export
from perfkit.report.speedups import has_errors, has_speedups
from perfkit.report.style import images
from perfkit.report.why import chosen_why
from perfkit.results import Results
from perfkit.results.private import publishable, without_real_paths


def export_comparison(comparison: Comparison, folder: str | os.PathLike[str]) -> Path:
    """Write the export in `folder`, and return it. All files are made first, so an error changes nothing."""
    public = published(comparison)
    files = {"results.json": public.after.as_json().encode()}
    if public.before is not public.after:
        files["results-before.json"] = public.before.as_json().encode()
    if not public.after.stale:  # only the JSON can say that its times are of other code
        files |= {"results.csv": as_csv(public.after.df), "comparison.csv": as_csv(public.df)}
    if any(pair.after and pair.after.timings for pair in public.pairs):
        files |= images(_about_named_variants(public).plot(), "times")
    if has_speedups(public):
        files |= images(public.plot(), "speedups")
    elif has_errors(public):
        files |= images(public.plot(), "errors")
    if why := chosen_why(public):
        files |= images(why.plot(), "why")
    files["report.md"] = description(public, why).encode()
    return write_export(folder, files, "report")


def export_results(results: Results, folder: str | os.PathLike[str]) -> Path:
    """Export one sweep, as a comparison of its subject with its baseline."""
    return export_comparison(compare(results), folder)


def _about_named_variants(comparison: Comparison) -> Results:
    """Return the results after, about the variants that the caller of `compare` named."""
    if not (comparison.named and comparison.variants):
        return comparison.after
    baseline, subject = comparison.variants
    return comparison.after.about(
        subject, baseline=baseline if comparison.before is comparison.after else None
    )


def published(comparison: Comparison) -> Comparison:
    """Return the same comparison, without this machine's paths, host name or user name."""
    before, after = comparison.before, comparison.after
    return compare(
        publishable(before),
        None if after is before else publishable(after),
        variants=without_real_paths(comparison.variants) if comparison.named else None,
        float16=comparison.float16,
        fail_on=comparison.fail_on,
    )


def as_csv(table: pd.DataFrame) -> bytes:
    return str(table.map(_not_a_formula).to_csv(index=False, lineterminator="\r\n")).encode()


def _not_a_formula(cell: object) -> object:
    """Put an apostrophe before a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
