"""Results name the commit of the repository that holds the Op's code."""

import dataclasses
import runpy

import pytest
import torch

import perfkit as pk
from perfkit.ops import lerp
from perfkit.sweep.commit import commit_of
from tests.scratch import commit, git, write_op
from tests.synthetic import results, row


@pytest.fixture
def project(tmp_path):
    return write_op(tmp_path / "project" / "double.py").parent


def op_in(folder):
    return runpy.run_path(str(folder / "double.py"))["OP"]


def sweep(op, *cases, **options):
    return pk.sweep(op, cases or None, progress=False, **options)


@pytest.mark.slow
def test_it_is_the_ops_repository_and_nothing_else_of_it_is_kept(project, tmp_path, monkeypatch):
    made = commit(project)
    commit(write_op(tmp_path / "elsewhere" / "other.py").parent)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere" / ".git"))  # as in a hook
    saved = sweep(op_in(project)).save(tmp_path / "saved.json")
    assert (pk.load(saved).commit, pk.load(saved).dirty) == (made, False)
    assert f"commit {made[:12]}." in pk.load(saved).provenance
    assert not any(word in saved.read_text() for word in ("secret-branch", "Author", "project"))


@pytest.mark.parametrize(
    ("file", "dirty"), [("notes.txt", True), ("new/k.cu", True), ("out/report.md", False)]
)
def test_an_edit_or_untracked_code_is_dirty_but_a_report_is_not(project, file, dirty):
    (project / "notes.txt").touch()
    made = commit(project)
    (project / file).parent.mkdir(exist_ok=True)
    (project / file).write_text("text")
    assert commit_of(op_in(project)) == {"commit": made, "dirty": dirty}


def test_there_is_none_without_a_repository_a_commit_a_tracked_place_or_git(project, monkeypatch):
    op = op_in(project)
    assert commit_of(op) == {}
    assert commit_of(dataclasses.replace(op, variants={"perfkit's": lerp.lerp})) == {}
    git(project, "init", "--quiet")
    assert commit_of(op) == {}
    (project / ".gitignore").write_text("installed/")
    commit(project)
    assert commit_of(op_in(write_op(project / "installed" / "double.py").parent)) == {}
    monkeypatch.setenv("PATH", "")
    assert commit_of(op) == {}


@pytest.mark.slow
def test_resumed_rows_keep_their_own_commit(project, tmp_path):
    first, op, kept = commit(project), op_in(project), tmp_path / "kept.json"
    sweep(op, {"n": 4}, checkpoint=kept)
    second = commit(project)
    resumed = sweep(op, checkpoint=kept)
    assert [row.commit for row in resumed.rows] == [first, second]
    assert resumed.commit is None
    assert f"{first[:12]} and {second[:12]}" in resumed.provenance


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a recording is used only with no GPU")
@pytest.mark.parametrize("in_git", [True, False])
def test_recorded_rows_keep_their_commit_or_their_lack_of_one(project, tmp_path, in_git):
    first = commit(project) if in_git else None
    op = dataclasses.replace(op_in(project), recorded=tmp_path / "recorded.json")
    sweep(op, device="cpu").save(op.recorded)
    commit(project)
    replayed = sweep(op, {"n": 4}, {"n": 5})
    assert (replayed.origin, replayed.commit) == ("recorded", first)


def test_a_comparison_names_both_commits():
    before, after = (
        results(row(10, commit="a" * 40, dirty=False)),
        results(row(10, commit="b" * 40, dirty=True)),
    )
    assert "commit from aaaaaaaaaaaa to bbbbbbbbbbbb (dirty)" in str(pk.compare(before, after))


def test_rows_from_no_commit_are_not_credited_to_the_others_commit():
    mixed = results(row(10, commit="a" * 40, dirty=False), row(10, variant="from a cell"))
    assert "commit aaaaaaaaaaaa (unknown for some rows)." in mixed.provenance
