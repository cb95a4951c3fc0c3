"""Run the samples of docs/guide.md, and write what each one prints into the `text` block below it.

    python -m tools.guide [PAGE]

The page should show a GPU's output, so run this on one. It needs neither Jupyter nor an installed perfkit.
"""

import contextlib
import importlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from markdown_it import MarkdownIt
from markdown_it.token import Token

from perfkit.device import default_device, describe
from perfkit.plumbing.files import write_atomically

PAGE = Path(__file__).resolve().parents[1] / "docs" / "guide.md"
_FILE_NAME = re.compile(r"(?:#|//) (\S+\.(?:py|cu|yml))\n")
_PROVENANCE = re.compile(r"^The outputs on this page are from .*$", re.MULTILINE)


def samples(page: str) -> Iterator[tuple[Token, Token | None]]:
    """Yield each sample with the block for its output, if it has one. A block with no language is not a sample."""
    tokens = MarkdownIt().parse(page)
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "fence" and token.info not in ("", "text"):
            yield token, following if following and following.info == "text" else None


def save_if_named(sample: Token, folder: Path) -> bool:
    """Save a sample whose first line names a file, as a reader would, and return whether it was one."""
    if named := _FILE_NAME.match(sample.content):
        write_atomically(folder / named[1], sample.content)
        importlib.invalidate_caches()
    return named is not None


def updated_page(page: str) -> str:
    """Run the page's samples in order, in a scratch folder, and return the page with their outputs."""
    if not _PROVENANCE.search(page):
        raise ValueError('The page needs a line that starts "The outputs on this page are from ".')
    names: dict[str, Any] = {}
    blocks = []
    with _scratch_folder() as folder:
        for sample, output in samples(page):
            if save_if_named(sample, folder):
                continue
            if sample.info != "python":
                raise ValueError(
                    f"A {sample.info} sample cannot be run. Name a file for it in its first line."
                )
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(sample.content, names)
            if output and output.map:
                blocks.append((slice(*output.map), _text_block(printed.getvalue())))
    lines = page.split("\n")
    for old_lines, block in reversed(blocks):
        lines[old_lines] = block
    provenance = f"The outputs on this page are from one run ({describe(default_device())})."
    return _PROVENANCE.sub(provenance, "\n".join(lines))


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Work in an empty folder whose modules can be imported."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.path.insert(0, folder)
        try:
            yield Path(folder)
        finally:
            sys.path.remove(folder)


def _text_block(printed: str) -> list[str]:
    """Return the lines of a fenced block. Its fence is longer than any run of backquotes inside it."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", printed))])
    return [f"{fence}text", *(line.rstrip() for line in printed.strip("\n").splitlines()), fence]


def main(page: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = PAGE) -> None:
    """Write the real output of each sample into the page. If a sample fails, the page stays as it was."""
    write_atomically(page, updated_page(page.read_text(encoding="utf-8")))
    print(f"Saved {page}")


if __name__ == "__main__":
    typer.run(main)
