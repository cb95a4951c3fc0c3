"""The manual's samples run, its reference matches the code, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from markdown_it import MarkdownIt

import perfkit as pk
from perfkit.cli import app
from perfkit.ops.deform_conv import DeformConv2d, deform_conv2d
from perfkit.ops.expand_as import expand_as
from perfkit.ops.lerp import lerp
from tools import tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
DROP_INS = {each.__name__: each for each in (lerp, expand_as, deform_conv2d, DeformConv2d)}
NAMES = {"pk": pk, **DROP_INS}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def samples(page):
    """Blocks with a language. One with none is for commands that need a GPU, or change the checkout."""
    return [(each.info, each.content) for each in tokens(page) if each.type == "fence" and each.info]


def follow(page, folder):
    """Do as a reader would: save each sample whose first line names a file, then run the Python and the commands."""
    script, commands = [], []
    for language, text in samples(page):
        if named := re.match(r"(?:#|//) (\S+\.(?:py|cu))\n", text):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(text, encoding="utf-8")
        elif language == "sh":
            commands += [shlex.split(line, comments=True) for line in text.splitlines()]
        else:
            assert language == "python"
            script.append(text)
    return "\n".join(script), commands


def python(folder, *args):
    """`folder` comes first on the path, so that a copy of the package there is the one that runs."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    return subprocess.run([sys.executable, *args], cwd=folder, env=env, capture_output=True, text=True)


# The report is generated, and the investigation has a test of its own.
WITH_SAMPLES = [page for page in PAGES if samples(page) and page.stem not in ("report", "investigation")]


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.stem)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script, commands = follow(page, tmp_path)
    exec(script, {})
    for command in commands:
        done = python(tmp_path, "-m", *command)
        # Times taken beside other tests move, so the gate may say either.
        assert done.returncode == 0 or (command[1] == "compare" and "slower" in done.stdout), done
        assert (
            "--out" not in command or (tmp_path / command[command.index("--out") + 1] / "report.md").exists()
        )


def test_an_investigation_is_added_as_its_page_says(tmp_path):
    shutil.copytree(ROOT / "perfkit", tmp_path / "perfkit")
    script, [command] = follow(ROOT / "docs" / "investigation.md", tmp_path)
    for args in (["-m", *command], ["-c", script]):
        done = python(tmp_path, *args)
        assert done.returncode == 0, done
        assert "v1 warp per row" in done.stdout

    assert python(tmp_path, "-m", *command, "--no-isolate", "--out", "report").returncode == 0
    assert pk.load(tmp_path / "report").emulated  # since nothing is recorded yet

    ladder = tmp_path / "perfkit" / "ops" / "row_sum" / "ladder.py"
    ladder.write_text(ladder.read_text(encoding="utf-8").replace(".contiguous()", ""), encoding="utf-8")
    done = python(tmp_path, "-m", *command, "--no-isolate")
    assert done.returncode == 1, done
    assert "contiguous" in done.stdout


def test_the_api_page_has_every_public_name_with_its_signature():
    assert set(re.findall(r"`pk\.(\w+)", API)) == {*pk.__all__, "models"}
    calls = dict(re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", API, re.MULTILINE))
    functions = {f"pk.{name}" for name in pk.__all__ if not inspect.isclass(getattr(pk, name))}
    assert set(calls) >= {*functions, "pk.Op", "pk.Kernel", *DROP_INS}
    for name, written in calls.items():
        real = inspect.signature(eval(name, dict(NAMES)))
        bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
        assert inspect.signature(eval(f"lambda {written}: None")) == inspect.Signature(bare), name


def test_the_api_page_lists_only_members_that_exist():
    rows = re.findall(r"^\| `(pk\.[\w.]+)` \| (`.*) \|$", API, re.MULTILINE)
    assert rows
    for name, members in rows:
        kind = eval(name, dict(NAMES))
        fields = {field for base in kind.__mro__ for field in inspect.get_annotations(base)}
        assert set(re.findall(r"`(\w+)[`(]", members)) <= {*dir(kind), *fields}, name


def test_the_api_page_has_every_command_and_flag():
    written = {}
    for cell in re.findall(r"^\| (\*\*`perfkit .*?|`--.*?) \|", API, re.MULTILINE):
        if command := re.search(r"perfkit (\w+)", cell):
            flags = written[command[1]] = set()
        flags.update(re.findall(r"--[\w-]+", cell))
    assert written == {
        name: {
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def test_the_format_page_has_every_field_of_a_results_file():
    page = (ROOT / "docs" / "results-format.md").read_text(encoding="utf-8")
    fields = {*pk.Results.model_fields, *pk.results.Row.model_fields} - {"origin"}  # which is never saved
    assert fields <= set(re.findall(r"`(\w+)`", page))


def test_the_results_page_is_what_the_recorded_data_gives():
    assert tables.updated_page() == tables.PAGE.read_text(encoding="utf-8")


def links(page):
    parts = [part for each in tokens(page) for part in each.children or ()]
    return [link for part in parts if (link := part.attrs.get("href") or part.attrs.get("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = [parsed[n + 1].content for n, each in enumerate(parsed) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        if ":" not in path:
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))
