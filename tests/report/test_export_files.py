"""What an export does with names that look like paths, with undecodable text, and when it cannot write."""

import errno
import itertools
import os
import re
from pathlib import Path

import pytest
import torch

import perfkit as pk
from perfkit.cases import Cases
from perfkit.plumbing.files import require_folder
from perfkit.report.folder import write_export
from perfkit.results import Results
from perfkit.results.private import publishable, without_paths
from tests.synthetic import results, row

NODE = "/encoder/layer.0/Add"


def named(text):
    return results(row(10, case={"node": [text]}, label=text, variant=text)).about(text, baseline=text)


@pytest.mark.slow
def test_a_nodes_name_is_exported_as_it_is(tmp_path):
    exported = pk.load(named(NODE).export(tmp_path))
    assert exported == named(NODE)
    assert "[path-" not in (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text",
    ["{}/secret", "/Users/secret/x.pt", "/scratch/secret", NODE + "={}/secret", f"'{NODE} /usr/secret'"],
)
def test_a_real_path_in_a_name_is_taken_out(tmp_path, text):
    assert "secret" not in publishable(named(text.format(tmp_path))).as_json()


def test_a_case_matches_its_export_whether_or_not_that_hashed_it():
    sweep = results(row(10, case={"node": NODE, "file": "/home/ann/x.pt"}))
    hashed = Results.model_validate(without_paths(sweep.model_dump()))
    assert hashed.rows[0].case["node"] == "[path-659a4f]"
    for pair in itertools.combinations([hashed, publishable(sweep), sweep], 2):
        assert list(pk.compare(*pair).df.query("phase == 'total'").verdict) == ["same"]


@pytest.mark.slow
def test_an_undecodable_file_name_is_swept_saved_and_exported(tmp_path):
    name, seen = "caf\udce9.pt", set()

    def inputs(file, others, dtype, device):
        seen.add(file)
        return (torch.ones(2, dtype=dtype, device=device),)

    cases = [{"file": name, "others": [Path(name), {name: 1}], "label": name}]
    op = pk.Op("neg", inputs, torch.neg, {"mine": torch.neg}, cases, peers={})
    sweep = pk.sweep(op, device="cpu", progress=False, checkpoint=tmp_path / "checkpoint.json")
    assert seen == {name}
    for path in (sweep.save(tmp_path / "saved.json"), sweep.export(tmp_path / "export")):
        (saved,) = pk.load(path).rows
        assert (saved.status, saved.label, saved.case["file"]) == ("ok", r"caf\udce9.pt", r"caf\udce9.pt")
    assert pk.read_cases(Cases(cases).save(tmp_path / "cases.json"))[0]["file"] == name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_export_that_fails_at_any_step_leaves_the_folder_as_it_was(tmp_path, monkeypatch, step):
    write_export(tmp_path, {"results.json": b"1", "report.md": b"1", "outdated.csv": b"1"}, "report")
    (tmp_path / "times.png").write_bytes(b"the user's")
    before, real = contents(tmp_path), getattr(os, step)
    new = dict.fromkeys(["results.json", "times.png", "report.md"], b"2")
    calls = []

    def full_disk(*args):
        calls.append(args)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device", str(args[0]))
        return real(*args)

    monkeypatch.setattr(os, step, full_disk)
    for failing in range(1, {"fsync": 4, "replace": 13}[step] + 1):  # noqa: B007
        calls.clear()
        with pytest.raises(
            OSError, match=rf"Cannot write {re.escape(str(tmp_path))}[^:]*: No space"
        ) as caught:
            write_export(tmp_path, new, "report")
        assert caught.value.errno == errno.ENOSPC
        assert ".perfkit-export-" not in str(caught.value)
        assert contents(tmp_path) == before
    monkeypatch.undo()
    write_export(tmp_path, {"results.json": b"3", "report.md": b"3"}, "report")
    assert set(contents(tmp_path)) == {".perfkit-export", "results.json", "report.md", "times.png"}


@pytest.mark.parametrize("below", ["", "deeper/still"])
@pytest.mark.parametrize(
    "write",
    [
        require_folder,
        lambda path: write_export(path, {}, "report"),
        lambda path: Cases().save(path / "a.json"),
    ],
    ids=["require_folder", "export", "save"],
)
def test_a_file_in_the_place_of_a_folder_is_named(tmp_path, below, write):
    (file := tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match=rf"{re.escape(str(file))} exists .* Choose another folder"):
        write(file / below)
    assert file.read_text() == "mine"


def test_a_required_folder_is_made_and_left_empty(tmp_path):
    assert list(require_folder(tmp_path / "new" / "folder").iterdir()) == []
