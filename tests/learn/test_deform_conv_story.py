"""The wall times and the detector's step that deform_conv's notebook shows. No test compares real times."""

import json

import pytest
import torch

import perfkit as pk
from benchmarks.deform_conv import KINDS, random_layers
from perfkit.learn.stories import deform_conv as story
from perfkit.learn.stories.deform_conv import detector, eager
from perfkit.learn.stories.deform_conv.training import Training
from perfkit.ops.deform_conv import OP, deform_conv2d
from perfkit.ops.deform_conv.investigation import MODELS
from perfkit.results.recording import NotRecordedError
from perfkit.timing import back_to_back_us
from tools import tables

CPU = torch.device("cpu")


def with_half_the_offsets_gradient(x, offset, *others):
    return deform_conv2d(x, offset.detach() + (offset - offset.detach()) / 2, *others)


def made_up_run(**ours):
    theirs = {"losses": [2.0, 1.0], "wall_ms": 6.0, "device_ms": 3.0}
    runs = {"perfkit": theirs | {"wall_ms": 3.0} | ours, "torchvision": theirs}
    return Training.model_validate_json(json.dumps({"shape": [2, 3, 8, 8], "runs": runs}))


@pytest.mark.slow
@pytest.mark.usefixtures("_one_thread")
def test_the_detector_learns_as_it_does_with_torchvision():
    shape, runs = [2, 3, 64, 64], {}
    for name, convolve in {"perfkit": deform_conv2d, "torchvision": OP.reference}.items():
        trainer = story.Trainer(shape, convolve)
        for _ in range(5):
            trainer.step()
        runs[name] = trainer.run(1.0, pk.measure(int, device="cpu", budget_s=0.01))
    run = Training(shape=shape, runs=runs)
    assert run.runs["perfkit"].layer_error > 0
    ours, theirs = (found.losses for found in run.runs.values())
    assert run.fault is None
    assert ours == pytest.approx(theirs, rel=0.01)
    assert ours[-1] < ours[0]


@pytest.mark.slow
@pytest.mark.usefixtures("_one_thread")
def test_offsets_are_about_a_pixel_and_one_wrong_layer_is_found():
    shape, sizes = [2, 3, 128, 128], []
    model = detector.detector(shape, deform_conv2d)
    layers = [layer for layer in model.modules() if isinstance(layer, detector.Deformable)]
    for layer in layers:
        layer.points.register_forward_hook(lambda *call: sizes.append(call[2][:, :18].std().item()))
    layers[5].convolve = with_half_the_offsets_gradient
    assert detector.layer_error(model, detector.random_batch(shape, CPU)) == pytest.approx(0.5, rel=0.01)
    assert len(layers) == 13
    assert 0.5 < min(sizes) < max(sizes) < 1.5


@pytest.mark.parametrize(
    "ours", [{"layer_error": 0.01}, {"losses": [2.1, 1.0]}, {"losses": [2.0, float("nan")]}], ids=str
)
def test_a_wrong_run_is_credited_with_no_gain(ours):
    title = made_up_run(**ours).plot().get_suptitle()
    assert "WRONG" in title
    assert "×" not in title


def test_a_run_with_only_the_released_fields_is_drawn():
    assert "2.00×" in made_up_run().plot().get_suptitle()


@pytest.mark.slow
def test_a_wrong_case_has_no_gain_by_the_clock():
    us = {phase: {"perfkit": 1.0, "torchvision": 5.0} for phase in ("forward", "total")}
    wall = [eager.WallTime(case=MODELS[n], error=error, us=us) for n, error in ((8, 1e-4), (2, 1.0))]
    models = tables.recorded(OP, OP.cases)
    table = story.by_clock(models, wall)
    assert table["wall gain, total"].tolist() == ["5.00×", "WRONG", "WRONG"]
    assert table["GPU gain, total"][0] == story.by_case(models, "float16")["gain, total"][8]
    targets = story.targets(models, models, wall)
    assert set(targets.verdict[targets.what.str.contains("clock")]) == {"MISSED"}


@pytest.mark.slow
def test_wall_times_stand_in_only_for_the_same_calls_and_the_same_timer(monkeypatch, tmp_path):
    def by_the_clock(calls):
        return {"total": back_to_back_us({name: call.total for name, call in calls.items()}, rounds=1)}

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("perfkit.results.recording.shipped_folder", lambda name: tmp_path)
    monkeypatch.setattr(eager, "MODELS", MODELS[8:9])
    with monkeypatch.context() as recording:
        recording.setenv("PERFKIT_RECORD", str(tmp_path))
        taken = story.wall_times(by_the_clock)
    replayed = story.wall_times(by_the_clock)
    assert (replayed.value, replayed.origin) == (taken.value, "Recorded")
    with pytest.raises(NotRecordedError, match="not the code that was recorded"):
        story.wall_times(lambda calls: {"total": back_to_back_us({})})
    monkeypatch.setattr(eager, "deform_conv2d", with_half_the_offsets_gradient)
    with pytest.raises(NotRecordedError, match="not the code that was recorded"):
        story.wall_times(by_the_clock)


def test_random_layers_are_seeded_and_are_cases_of_the_op():
    layers = random_layers(seed=1)
    assert layers == random_layers(seed=1) != random_layers(seed=2)
    assert len(layers) == 2 * len(KINDS)
    assert OP.points(layers)
