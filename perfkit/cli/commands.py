"""The `perfkit` command."""

import importlib
import io
import os
import pkgutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, cast

import torch
import typer

from perfkit import ops
from perfkit.cases import FLOAT_DTYPES
from perfkit.cli.notebooks import copy_notebooks
from perfkit.compare import Comparison, compare
from perfkit.kernel import emulate
from perfkit.op import Op
from perfkit.results import Results
from perfkit.sweep import plan, sweep

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_OPS = [module.name for module in pkgutil.iter_modules(ops.__path__) if not module.name.startswith("_")]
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
    op: Annotated[str, typer.Argument(help=f"One of: {', '.join(_OPS)}.")],
    dtype: Annotated[
        list[str] | None, typer.Option(help="One or more dtypes, in place of the cases' own.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT)] = None,
) -> None:
    """Check and time each variant of OP.

    With no GPU, check the kernels in the emulator and show the recorded times.
    """
    with _bad_input():
        if context.args and not dtype:
            raise ValueError(f"{context.args[0]!r} was not expected. Give one op, and dtypes after --dtype.")
        chosen, dtypes = _find(op), [*dtype, *context.args] if dtype else None
        for _, name in plan(chosen, dtypes=dtypes).points:
            if name not in FLOAT_DTYPES:
                raise ValueError(f"{op} does not run in {name}. Choose from: {', '.join(FLOAT_DTYPES)}.")
        if out:  # now, so that a folder that cannot be written does not cost a whole sweep
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()

    results = sweep(chosen, dtypes=dtypes)
    print(results)
    if out:
        _export(results, out)
    if not torch.cuda.is_available():
        with emulate():
            results = sweep(chosen, dtypes=dtypes)
        print(f"\nThere is no GPU here, so the kernels as they are now were run on small cases.\n{results}")
    raise typer.Exit(0 if results.passed else 1)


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
    """Judge each case of AFTER against BEFORE.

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


def _find(name: str) -> Op:
    if name not in _OPS:
        raise ValueError(f"There is no op {name!r}. Choose from: {', '.join(_OPS)}.")
    found: Op = importlib.import_module(f"perfkit.ops.{name}").OP
    return found


@contextmanager
def _bad_input() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        print(f"perfkit: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
