"""pk.snapshot: what is saved in one environment, and what another makes of it."""

import dataclasses
import json
import math
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import perfkit as pk
from perfkit.learn.stories import upgrade as story
from perfkit.models.snapshot.changes import Changes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "snapshot-v1"


def returning(value):
    return pk.snapshot({"run": (lambda: value, ())}, budget_s=0)


def verdict(before, after, **options):
    return returning(before).compare(returning(after), **options).df["values"][0]


def with_rounds(rounds_us, **index):
    """A snapshot whose times are set, to test the verdict apart from this machine's noise."""
    taken = pk.snapshot({"run": (torch.neg, (torch.ones(2),))}, budget_s=0.001)
    run = taken.index.runs["run"]
    run = run.model_copy(update={"times": run.times.model_copy(update={"rounds_us": rounds_us})})
    return dataclasses.replace(taken, index=taken.index.model_copy(update={"runs": {"run": run}, **index}))


def test_every_kind_of_output_survives_the_files(tmp_path):
    x = torch.randn(3, 4)
    odd = [
        x.bfloat16().t(),
        x > 0,
        torch.complex(x, x).conj(),
        x[:0],
        x[0, 0].expand(5),
        x / 0 * 0,
        7,
        0.1,
        None,
    ]
    taken = returning({"a": x, "again": x, "odd": odd})
    changes = pk.Snapshot.load(taken.save(tmp_path)).compare(taken)
    assert changes
    assert changes.df["values"].tolist() == ["identical"]
    assert len(taken.tensors) == 10
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_a_file_of_version_1_is_still_read():
    w = torch.arange(6.0).reshape(2, 3)
    now = pk.snapshot({"clone(t(w))": (lambda w: w.t().contiguous(), (w,))}, budget_s=0)
    changes = pk.Snapshot.load(FIXTURE).compare(now)
    assert changes.findings == ["clone(t(w)): the strides of output went from [1, 3] to [2, 1]."]
    assert "Before: Recorded on CPU" in repr(changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_summing_is_rounding_and_a_fault_is_not(dtype):
    a, b = torch.randn(2, 48, 2048).to(dtype).float()
    first, second = (a @ b.T).to(dtype), (a[:, None] * b).cumsum(-1)[..., -1]
    second = (second * (1 + torch.finfo(dtype).eps * torch.randn(48, 48) / 2)).to(dtype)
    assert verdict(first, second) == "rounding"
    assert verdict(first, first * 1.05) == "changed"
    assert verdict(first, first * 1.05, budget=1e4) == "rounding"
    for wrong in (200, math.nan, math.inf):
        second[5, 5] = wrong
        assert verdict(first, second) == "changed"


def test_float32_that_went_through_float16_has_changed_and_integers_are_exact():
    x = torch.randn(100)
    assert verdict(x, x.half().float()) == "changed"
    assert verdict(torch.tensor([2**60]), torch.tensor([2**60 + 1])) == "changed"
    assert verdict(torch.zeros(4), torch.full([4], 1e-9)) == "changed"
    masked = x.masked_fill(x < -1, -1e9)  # large values hide nothing beside them
    assert verdict(masked, masked + 0.01) == "changed"


def test_dtypes_shapes_and_outputs_that_changed_are_named():
    x = torch.randn(4, 1)
    before = returning({"a": x, "b": x, "c": x, "d": x})
    after = returning({"a": x.half(), "b": x[:2], "c": x.as_strided((4, 1), (1, 4)), "e": x})
    assert sorted(before.compare(after).findings) == [
        "run: output['d'] is gone.",
        "run: output['e'] is new.",
        "run: the dtype of output['a'] went from float32 to float16.",
        "run: the shape of output['b'] went from [4, 1] to [2, 1].",
    ]


def test_other_weights_an_error_and_a_missing_run_fail_and_are_not_called_wrong_values():
    x = torch.ones(2)
    runs = {"weights": (nn.Linear(2, 2), (x,)), "<b>": (torch.neg, (x,)), "dropped": (torch.neg, (x,))}
    later = {"weights": (nn.Linear(2, 2), (x,)), "<b>": (lambda x: x[5], (x,)), "added": (torch.neg, (x,))}
    changes = pk.snapshot(runs, budget_s=0).compare(pk.snapshot(later, budget_s=0))
    assert changes.df["values"].tolist() == ["other inputs", "error", "missing", "new"]
    assert len(changes.findings) == 3
    assert "&lt;b&gt;: it raises IndexError" in changes._repr_html_()


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"run": lambda: 1 / 0}, {"run": lambda: 1}, "it raised ZeroDivisionError"),
        ({"run": lambda: None}, {"run": lambda: None}, "returns no tensor"),
        ({"run": lambda: math.nan}, {"run": lambda: math.nan}, "all NaN"),
        ({"old": lambda: 1}, {"new": lambda: 1}, "not run before"),
    ],
)
def test_runs_that_were_not_compared_do_not_pass_alone_and_are_counted_among_others(before, after, cause):
    def compared(**others):
        old, new = ({name: (fn, ()) for name, fn in (side | others).items()} for side in (before, after))
        return pk.snapshot(old, budget_s=0).compare(pk.snapshot(new, budget_s=0))

    alone, among = compared(), compared(good=lambda: 2)
    assert not alone
    assert ("no answers were compared" if alone.findings else "nothing was compared") in alone.headline
    assert "the same answers" not in alone.headline
    assert cause in repr(alone)
    assert among.passed == (not among.findings)
    assert f"{len(alone.df)} of {len(among.df)} runs" in among.headline


def test_empty_outputs_pass_on_their_layouts_and_numbers_in_the_place_of_nan_have_changed():
    empty = returning(torch.ones(0, 3))
    assert empty.compare(empty)
    assert "nothing was compared but the layouts" in empty.compare(empty).headline
    assert verdict(math.nan, 1.0) == "changed"
    mixed = returning([math.nan, 1.0])
    assert "output[0]: not tested" in repr(mixed.compare(mixed))


@pytest.mark.parametrize("value", [1.0, math.nan, torch.ones(0)])
def test_changes_built_from_their_fields_give_the_same_verdict(value):
    changes = returning(value).compare(returning(value))
    rebuilt = Changes(changes.before, changes.after, changes.df, changes.findings, changes.notes)
    assert (rebuilt.passed, rebuilt.headline) == (value is not math.nan, changes.headline)


def test_the_model_and_its_inputs_are_left_as_they_were():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(8, 3)
    first, second = (pk.snapshot({"run": (model, (x,))}, budget_s=0.001) for _ in range(2))
    assert first.compare(second).df["values"][0] == "identical"
    assert x.min() < 0 == model[1].num_batches_tracked


def test_a_real_slowdown_is_found():
    quick, slow = (
        pk.snapshot({"run": (lambda s=s: time.sleep(s) or 1, ())}, budget_s=0.4) for s in (0.002, 0.06)
    )
    assert "it is slower" in quick.compare(slow).findings[0]
    assert slow.compare(quick)
    assert "1 faster" in slow.compare(quick).plot().get_suptitle()


def test_speed_is_judged_by_the_spread_between_rounds_and_only_on_one_machine():
    steady = with_rounds([1000, 1001, 999, 1000, 1002])
    assert steady.compare(steady).df.speed[0] == "same"
    assert steady.compare(with_rounds([1500, 1501, 1499, 1500, 1502])).df.speed[0] == "slower"
    assert steady.compare(with_rounds([1000, 2100, 1500, 1050, 1900])).df.speed[0] == "inconclusive"
    elsewhere = steady.compare(with_rounds([5000] * 5, cpu="another"))
    assert elsewhere.passed
    assert "speed is not judged" in repr(elsewhere)


def test_a_load_that_falls_on_both_sides_of_each_round_cancels():
    loaded = [1000, 2400, 1100, 1900, 3000, 1400, 1000, 2700, 1600]

    def judged(rounds_us):
        return with_rounds(loaded).compare(with_rounds(rounds_us)).df.iloc[0]

    slower = judged([1.5 * us for us in loaded])
    assert (slower.speed, slower.after_ms, slower.speedup) == ("slower", 2.4, pytest.approx(1 / 1.5))
    assert judged([1.01 * us for us in loaded]).speed == "same"
    assert judged([1.15 * us for us in loaded]).speed == "inconclusive"  # two processes can differ by that
    assert judged(loaded[::-1]).speed == "inconclusive"
    assert judged(loaded[1:]).speed == "inconclusive"


def test_rounds_add_up_and_a_save_replaces_only_its_own_files(tmp_path):
    (tmp_path / "values-mine.safetensors").write_text("mine")
    for us in (10.0, 20.0, 30.0):
        with_rounds([us]).save(tmp_path, add=True)
    assert pk.Snapshot.load(tmp_path).df[["ms", "rounds"]].values.tolist() == [[0.02, 3]]
    with pytest.raises(ValueError, match="has other hardware"):
        with_rounds([1.0], cpu="another").save(tmp_path, add=True)
    returning(1).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    (tmp_path / "snapshot.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match="is not a perfkit snapshot"):
        returning(1).save(tmp_path)
    assert (tmp_path / "snapshot.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("*.json", lambda data: data[:90], "cut short"),
        ("*.json", lambda _: b"[1]", "not a perfkit snapshot"),
        ("*.json", lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(), "format version 2"),
        ("*.json", lambda data: json.dumps(json.loads(data) | {"checksum": "../x"}).encode(), "at checksum"),
        ("*.json", lambda data: data.replace(b'"key":"0"', b'"key":"9"'), "does not match"),
        ("*.safetensors", lambda data: data[:-1], "cut short or altered"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, name, damage, message):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    (path,) = folder.glob(name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        pk.Snapshot.load(folder)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="maps each name"):
        pk.snapshot({"run": (torch.neg, torch.ones(2))})
    with pytest.raises(TypeError, match="output of 'run' is a str"):
        returning("text")
    with pytest.raises(TypeError, match="Compare with a Snapshot"):
        returning(1).compare(tmp_path)
    with pytest.raises(FileNotFoundError, match="no snapshot"):
        pk.Snapshot.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="Copy the whole folder"):
        pk.Snapshot.load(shutil.copy(FIXTURE / "snapshot.json", tmp_path))


@pytest.mark.slow
def test_the_recorded_versions_gave_the_answers_that_this_torch_gives():
    before, after = (pk.Snapshot.load(story.DATA / "versions" / side) for side in ("before", "after"))
    assert before.index.environment.versions["torch"] != after.index.environment.versions["torch"]
    changes = before.compare(pk.snapshot(story.across_versions(), budget_s=0))
    assert changes, changes
