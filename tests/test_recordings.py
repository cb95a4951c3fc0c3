"""What the notebooks measure beside their sweeps: saved when asked, read back, and known when stale."""

import dataclasses
import warnings

import nbformat
import pytest
import torch

from benchmarks.notebooks import NOTEBOOKS
from perfkit.models import backends_story, upgrade_story
from perfkit.ops.deform_conv import story as deform_story
from perfkit.results import recording


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def upgrade_source():
    cells, names = nbformat.read(NOTEBOOKS / "upgrade.ipynb", as_version=4).cells, {}
    (source,) = (cell.source for cell in cells if cell.source.startswith("SOURCE ="))
    exec("import perfkit as pk\n" + source, names)
    return names["SOURCE"]


def backends():
    found = [backends_story.result(name, None) for name in ("honest", "faulty", "fixes", "profile")]
    return [each.provenance for each in (*found, found[0]["float16"])]


def upgrade():
    speeds = upgrade_story.speeds(None, None, upgrade_source())
    assert "as many queries" in speeds.plot().get_suptitle()
    return [each.provenance for each in (speeds.plain, speeds.ours, speeds.profile)]


def deform_conv():
    return [deform_story.training().plot().get_supxlabel()]


@pytest.mark.parametrize(
    ("shown", "source_hash"),
    [
        (backends, "perfkit.models.backends_story.recording.source_hash"),
        (upgrade, "perfkit.models.upgrade_story.source_hash"),
        (deform_conv, "perfkit.Op.source_hash"),
    ],
    ids=lambda each: getattr(each, "__name__", "hash"),
)
def test_each_is_labelled_and_listed_when_stale(shown, source_hash, capsys, monkeypatch):
    def stale():
        captions = shown()
        assert all("Recorded on NVIDIA" in caption for caption in captions)
        return "STALE" in "".join([*captions, capsys.readouterr().out])

    if stale():
        name = shown.__name__
        warnings.warn(f"data/{name} is stale. On a GPU: python -m benchmarks.record {name}", stacklevel=1)
    monkeypatch.setattr(source_hash, lambda *_: "edited")
    assert stale()


def test_the_upgrade_notebooks_speeds_come_back_as_they_were_measured(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(upgrade_story, "SHAPES", [(1, 4)])
    with monkeypatch.context() as recording_now:
        recording_now.setenv(recording.RECORD_VARIABLE, str(tmp_path))
        live = upgrade_story.speeds(None, torch.t, "the kernel")
    monkeypatch.setattr(recording, "shipped_folder", lambda _: tmp_path)
    again = upgrade_story.speeds(None, None, "the kernel")
    assert "STALE" not in capsys.readouterr().out
    assert (live.ours.origin, again.ours.origin) == ("measured now", "recorded")
    assert again.ours.df.equals(live.ours.df)
    assert live.ours.compare(again.ours).df["values"].tolist() == ["identical"]


def test_speeds_and_training_can_be_saved_in_a_folder_of_ones_own(tmp_path):
    shipped = upgrade_story.speeds(None, None, upgrade_source())
    dataclasses.replace(shipped, source_hash="mine").save(tmp_path / "gpu")
    again = upgrade_story.speeds(None, None, upgrade_source(), data=tmp_path)
    assert again.source_hash == "mine"
    assert again.ours.df.equals(shipped.ours.df)

    training = deform_story.training()
    training.save(tmp_path / "training.json")
    saved = type(training).model_validate_json((tmp_path / "training.json").read_bytes())
    assert (saved.runs, saved.environment.gpu) == (training.runs, training.environment.gpu)
