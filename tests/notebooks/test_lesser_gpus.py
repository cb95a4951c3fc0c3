"""Notebooks run to their end, and say what they cannot show, without CUPTI, on a T4 and with rows out of memory."""

import ast
import re
import zlib

import nbformat
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

from perfkit.results import recording
from tests.notebooks.lesser_gpus import altered_data, like_a_t4, out_of_memory, without_cupti
from tools.notebooks import NOTEBOOKS, run

pytestmark = [pytest.mark.slow, pytest.mark.recorded]

NAN = re.compile(r"\bnan\b", re.IGNORECASE)
# The cells that only read times. The others run kernels in the emulator.
READS_TIMES = re.compile(r"results|story\.|\.plot|pk\.sweep\(OP|^plain = ")
LOSSES = {
    "the baseline": lambda row: row["variant"].startswith("v0"),
    "ours": lambda row: row["variant"].startswith(("v3 split", "v5", "v6")),
    "the peers": lambda row: row["role"] == "peer",
    "float32": lambda row: row["dtype"] == "float32",
    "a third of the rows": lambda row: (
        zlib.crc32(f"{row['case']}{row['dtype']}{row['variant']}".encode()) % 3 == 0
    ),
    "every row": lambda row: True,
}


def words(shown):
    if isinstance(shown, Figure):
        shown._repr_png_()
        return "\n".join(text.get_text() for text in shown.findobj(Text))
    if isinstance(shown, pd.DataFrame):
        return shown.to_string()
    html = re.sub(
        r"<pre.*?</pre>", "", getattr(shown, "_repr_html_", str)(), flags=re.DOTALL
    )  # less any source
    return f"{shown}\n{html}"


@pytest.fixture
def story(monkeypatch, tmp_path):
    """Return a function that runs the cells of an op's notebook on altered recordings, and returns their words."""

    def run_cells(name, *changes):
        data, load = altered_data(tmp_path, *changes), recording.load
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(recording, "load", lambda path: load(data / path.parent.name / path.name))
        monkeypatch.setattr(recording, "shipped_folder", lambda _: data)
        names, said = {}, []
        monkeypatch.setattr("IPython.display.display", lambda shown: said.append(words(shown)))
        monkeypatch.chdir(tmp_path)  # for the export
        for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells:
            if cell.cell_type == "code" and READS_TIMES.search(cell.source) and "%%" not in cell.source:
                *body, last = ast.parse(cell.source.replace("%load_ext", "#")).body
                path = tmp_path / f"{name}-{cell.id}.py"  # a function's hash is of its source
                path.write_text(ast.unparse(body), encoding="utf-8")
                exec(compile(path.read_bytes(), path, "exec"), names)
                said.append(words(eval(ast.unparse(last), names)))
        return "\n".join(said)

    return run_cells


@pytest.mark.parametrize("lost", LOSSES)
@pytest.mark.parametrize("name", ["lerp", "expand_as", "deform_conv"])
def test_rows_that_ran_out_of_memory_are_named_and_not_judged(story, name, lost):
    status = "crashed" if lost in ("ours", "the peers") else "skipped"  # older files have the first
    text = story(name, out_of_memory(LOSSES[lost], status))
    assert ("out of memory" if status == "crashed" else "left out for lack of memory") in " ".join(
        text.split()
    )
    assert not NAN.search(text)
    assert "WITHOUT A FLOAT16 GAIN" not in text
    assert "There are no limits to draw" in text or name != "lerp"
    assert not re.search(r"^(?!.*by the clock).*MISSED", text, re.MULTILINE) or lost == "the baseline"
    if lost in ("ours", "every row"):
        assert "not measured" in text


@pytest.mark.parametrize("name", ["lerp", "expand_as", "deform_conv"])
def test_with_only_cuda_events_no_kernel_is_timed_and_no_gpu_time_is_judged(story, name):
    text = story(name, without_cupti)
    assert "The times of single kernels need CUPTI" in text
    assert not NAN.search(text)
    if name == "deform_conv":
        assert text.count("not judged: needs CUPTI") == 7
        assert "Its GPU time needs CUPTI" in text


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("start", [without_cupti, like_a_t4], "timed by events"),
        ("why", [without_cupti], "CUPTI gave no trace"),
        ("why", [like_a_t4], "with no hardware counters"),
        ("template", [without_cupti, like_a_t4], "timed by events"),
        ("template", [out_of_memory(LOSSES["a third of the rows"], "skipped")], "not enough memory"),
        ("template", [out_of_memory(LOSSES["every row"], "skipped")], "not enough memory"),
        ("backends", [without_cupti, like_a_t4], "its time by op needs CUPTI"),
        ("upgrade", [without_cupti, like_a_t4], "its time by op needs CUPTI"),
        ("lerp", [without_cupti, like_a_t4], "timed by events"),
        ("expand_as", [without_cupti, like_a_t4], "timed by events"),
        ("deform_conv", [without_cupti, like_a_t4], "timed by events"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_whole_notebook_runs(tmp_path, name, changes, expected):
    altered_data(tmp_path, *changes)
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    redirect = f"import perfkit.plumbing.files as files\nfiles.shipped_folder = files.Path({str(tmp_path)!r}).joinpath"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(redirect))
    cells = run(notebook, {"CUDA_VISIBLE_DEVICES": ""}).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("text", output.get("data", {}).get("text/plain", "")) for output in outputs)
    assert expected in text
    assert "nan×" not in text
