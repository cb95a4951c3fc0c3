"""The `perfkit` command."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, cast

import typer

from perfkit import shipped
from perfkit.cli.notebooks import copy_notebooks
from perfkit.cli.progress import checkpoint_for
from perfkit.cli.request import Request
from perfkit.compare import Comparison, compare
from perfkit.results import Results
from perfkit.stress.search import BUDGET_S
from perfkit.sweep import Sweep
from perfkit.sweep.request import TIMEOUT_S, finish

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_OUT = "A folder for report.md, its figures, CSV and results.json."


@app.callback()
def _start() -> None:
    """Is a GPU kernel right, how fast is it, and how far is it from the limit?"""
    # A terminal that lacks µ or × must not end in status 1, which means a regression.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context, folder: Annotated[str, typer.Argument()] = "perfkit-notebooks") -> None:
    """Open the notebooks in JupyterLab.

    They are copied to FOLDER, never over a file that is there.
    Other options, such as --no-browser or --port=8890, go to JupyterLab.
    """
    options = context.args
    if folder.startswith("-"):  # an option for JupyterLab, with no folder before it
        folder, options = "perfkit-notebooks", [folder, *options]
    with _bad_input():
        for path in copy_notebooks(Path(folder)):
            print(f"Keeping your {path}. Move it away to get perfkit's own version.", flush=True)
    root = f"--ServerApp.root_dir={Path(folder).resolve()}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", root, *options])


@app.command(context_settings={"allow_extra_args": True})
def run(
    context: typer.Context,
    op: Annotated[str, typer.Argument(help=f"One of: {', '.join(shipped.NAMES)}, or file.py:NAME.")],
    cases: Annotated[
        Path | None, typer.Option(help="A JSON, CSV or Paddle file of cases, in place of the Op's.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="One or more dtypes, in place of the cases' own.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT)] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the rows that an interrupted run finished.")
    ] = False,
    isolate: Annotated[
        bool, typer.Option(help="Use a worker process, where a crash or a hang costs only its row.")
    ] = True,
    timeout: Annotated[
        float | None, typer.Option(help=f"Seconds for one call, compiling aside.  [default: {TIMEOUT_S:g}]")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(help="Check each variant. Times with no check never pass, so the status is then 1."),
    ] = True,
    explain: Annotated[
        bool, typer.Option("--explain", help="Also say why each pass takes the time that it does.")
    ] = False,
    stress: Annotated[
        bool, typer.Option("--stress", help="Then search for sizes and values that break a variant.")
    ] = False,
    stress_seconds: Annotated[
        float | None, typer.Option(help=f"About how long --stress searches.  [default: {BUDGET_S:g}]")
    ] = None,
) -> None:
    """Check and time each variant of OP.

    With no GPU, check the kernels in the emulator, and show the recorded times if they are of this code.
    """
    with ExitStack() as stack:
        with _bad_input():
            if context.args and not dtype:
                raise ValueError(
                    f"{context.args[0]!r} was not expected. Give one op, and dtypes after --dtype."
                )
            request = Request.read(
                op, cases, [*(dtype or ()), *context.args], isolate, timeout, check, explain
            )
            if stress_seconds is not None and not (stress and stress_seconds > 0):
                raise ValueError("--stress-seconds takes a positive number, and goes with --stress.")
            sweep = request.plan()
            checkpoint = stack.enter_context(checkpoint_for(request.command, out, resume))
            if sweep.recorded is None:
                sweep.keep_in(checkpoint)

        with _interruptible(sweep):
            exported = judged = finish(sweep)
            if sweep.recorded is not None and check:
                judged = finish(request.plan(replay=False))
                # A recording must not hide a failure that the code has here and now.
                if judged.passed and exported.timed:
                    print(
                        f"{exported}\n\nThere is no GPU here, so the kernels were also run in the emulator."
                    )
                else:
                    exported = judged
            print(judged)
        kept = sweep.checkpoint
        if out:
            if kept:  # out of the export's way, and there until that is written
                kept = kept.replace(out / "unfinished.json")
            _export(
                exported.model_copy(update={"command": request.command}) if request.has_files else exported,
                out,
            )
        if kept:
            kept.unlink(missing_ok=True)
    status = _status(judged)
    if out and not status and not (comparison := compare(exported)):
        print(
            f"The report holds {comparison.subject}. {comparison.headline} That does not set the exit status."
        )
    if stress:
        with _interruptible(sweep):
            found = request.stress(stress_seconds or BUDGET_S)
        print(f"\nThe search for hard inputs, which is in no report:\n{found}")
        status = 1 if found.findings else status or int(not found.passed)
    raise typer.Exit(status)


def _status(results: Results) -> int:
    """Return the exit status. A case that could not be set up reached no variant, so it counts as bad input."""
    if results.passed:
        return 0
    causes = {row.cause for row in results.rows if row.fails}
    if not causes or not causes <= {"setup", "too large"}:
        return 1
    print("perfkit: A case could not be set up, so no variant ran on it. Its rows say why.", file=sys.stderr)
    return 2


@app.command("compare")
def compare_results(
    before: Annotated[Path, typer.Argument(help="A results file, or a folder that --out wrote.")],
    after: Annotated[
        Path | None, typer.Argument(help="Likewise. Without it, two variants of BEFORE.")
    ] = None,
    variants: Annotated[
        tuple[str, str] | None, typer.Option(help="Two variants to compare: before, then after.")
    ] = None,
    float16: Annotated[bool, typer.Option("--float16", help="Also require float16 to beat float32.")] = False,
    out: Annotated[Path | None, typer.Option(help=_OUT)] = None,
) -> None:
    """Check each case of AFTER for a regression against BEFORE.

    The status is 1 if any is over 5% slower, less accurate, wrong or missing.
    """
    with _bad_input():
        if after is None and variants is None:
            raise ValueError(
                "Give two results, BEFORE and AFTER, or one and --variants with two of its names."
            )
        if (
            out
            and after
            and (out / "results.json").resolve() in (before.resolve(), (before / "results.json").resolve())
        ):
            raise ValueError(
                f"--out {out} would put AFTER's results in the place of BEFORE's. Give another folder."
            )
        comparison = compare(before, after, variants=variants, float16=float16)
    print(comparison)
    if out:
        _export(comparison, out)
    raise typer.Exit(0 if comparison.passed else 1)


def _export(found: Results | Comparison, folder: Path) -> None:
    with _bad_input(), warnings.catch_warnings(record=True) as caught:
        found.export(folder)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"perfkit: {message}", file=sys.stderr)
    print(f"\nSaved {folder / 'report.md'}, with its figures, CSV and results.json")


@contextmanager
def _interruptible(sweep: Sweep) -> Iterator[None]:
    try:
        with _bad_input():  # such as a file that a worker cannot load, or a full disk
            yield
    except (KeyboardInterrupt, typer.Exit) as stop:
        if sweep.checkpoint and sweep.checkpoint.exists():
            kept = f"The finished rows are in {sweep.checkpoint}. Add --resume to go on from there."
            print(f"\nperfkit: Interrupted. {kept}", file=sys.stderr)
        raise typer.Exit(stop.exit_code if isinstance(stop, typer.Exit) else 130) from None


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        print(f"perfkit: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
