"""`pk.tune` on plain functions, which are timed on the CPU. Their speeds differ by far more than any noise."""

import dataclasses
import functools
import os
import re
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch

import perfkit as pk
from perfkit.plumbing.files import shipped_folder
from perfkit.sweep import engine, faults
from tools.record import listener


def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)


def negation(fn, sizes=(8,), **options):
    return pk.Op("neg", inputs, torch.neg, {"mine": fn}, [{"n": n} for n in sizes], peers={}, **options)


def tune(op, space, **options):
    return pk.tune(op, space, **{"isolate": False, "progress": False, "device": "cpu"} | options)


def paced(x, pause=3):
    """It is fastest with a pause of 0, and is wrong with a negative one."""
    if pause > 0:
        time.sleep(0.002 * pause)
    return x.clone() if pause < 0 else -x


def outcomes(tuning):
    return dict(zip(tuning.df.setting, tuning.df.status, strict=True))


@pytest.fixture(scope="module")
def two_cases():
    def fn(x, tile=1, unroll=1):
        if tile == 3:
            raise ValueError("no such tile")
        time.sleep(0.001 * unroll**2 * {(8, 1): 1, (8, 2): 4, (16, 1): 12, (16, 2): 1}[len(x), tile])
        return -x

    op = negation(fn, (8, 16))
    return op, tune(
        op, {"tile": [1, 2, 3], "unroll": [1, 2]}, constraints=lambda tile, unroll: tile * unroll < 6
    )


@pytest.mark.slow
def test_each_case_has_its_best_and_the_single_winner_loses_something(two_cases):
    _, tuning = two_cases
    assert tuning
    assert tuning.best.to_dict("list") == {"tile": [1, 2], "unroll": [1, 1]}
    assert tuning.winner == {"tile": 2, "unroll": 1}
    assert tuning.loss > 0
    assert "longer than each case's own best" in tuning.headline
    assert (tuning.results.subject, tuning.results.baseline) == ("tile=2 unroll=1", "tile=1 unroll=1")
    assert len(tuning.df) == 2 * 5
    assert tuning.failures == ["tile=3 unroll=1 crashed on n=8: ValueError: no such tile"]
    assert "tile=2 unroll=1" in tuning._repr_html_()


@pytest.mark.slow
def test_the_report_is_about_the_winner_and_its_code_runs(two_cases, tmp_path, monkeypatch):
    op, tuning = two_cases
    monkeypatch.chdir(tmp_path)
    folder = tuning.export("first")
    report = (folder / "report.md").read_text(encoding="utf-8")
    assert report.startswith("## neg: `tile=2 unroll=1`")
    assert {"space.png", "settings.csv"} <= {path.name for path in folder.iterdir()}
    assert pk.load(folder).subject == "tile=2 unroll=1"
    exec(re.search(r"```python\n(.*?)```", report, re.DOTALL)[1], {"op": op})
    assert [row.key() for row in pk.load("rerun").rows] == [row.key() for row in tuning.results.rows]


def test_a_slow_setting_is_dropped_early_and_the_winner_is_measured_three_times():
    tuning = tune(negation(paced), {"pause": [0, 5, -1]})
    fast, slow, wrong = tuning.results.rows
    assert tuning.winner == {"pause": 0}
    assert (len(fast.measurements), slow.caveat, wrong.status) == (3, "dropped early", "wrong")


def test_a_setting_that_only_the_full_check_catches_does_not_win():
    def fn(x, careful):
        time.sleep(0.005 if careful else 0)
        return -x if careful else -x.as_strided(x.shape, (1,))

    tuning = tune(negation(fn), {"careful": [False, True]})
    assert tuning.winner == {"careful": True}
    assert "strided" in tuning.failures[0]


def test_a_slow_setting_that_writes_nothing_is_not_saved_by_the_last_ones_memory():
    def fn(x, writes):
        out = torch.empty_like(x)
        return torch.neg(x, out=out) if writes else time.sleep(0.002) or out

    tuning = tune(negation(fn), {"writes": [True, False]})
    assert outcomes(tuning) == {"writes=True": "ok", "writes=False": "wrong"}
    assert "unwritten" in tuning.failures[0]


@pytest.mark.slow
def test_a_setting_that_is_fast_only_at_first_does_not_win():
    rows = Counter()

    def fn(x, lucky):
        rows[lucky] += not x.is_contiguous()  # a full check makes one such call, before its timing
        time.sleep(0.002 if not lucky else 0.02 if rows[lucky] > 1 else 0)
        return -x

    assert tune(negation(fn), {"lucky": [True, False]}).winner == {"lucky": False}


def test_with_no_right_setting_it_is_false_and_still_reports(tmp_path):
    tuning = tune(negation(paced), {"pause": [-1, -2]})
    assert not tuning
    assert tuning.headline == "Failed: no setting is right on 1 of 1 case."
    assert (tuning.best.pause.tolist(), tuning.winner) == ([None], None)
    assert "no times" in tuning.plot().get_suptitle()
    assert "**Failed:**" in (tuning.export(tmp_path) / "report.md").read_text(encoding="utf-8")


def test_a_setting_may_win_one_case_and_be_wrong_on_another(tmp_path):
    tuning = tune(negation(lambda x, size: -x if size == len(x) else x + 0, (8, 16)), {"size": [8, 16]})
    assert tuning
    assert (tuning.best["size"].tolist(), tuning.winner) == ([8, 16], None)
    assert "no single setting" in tuning.headline
    assert "wrong on another" in str(tuning)
    assert "size=16" in tuning.plot(1).get_suptitle()
    tuning.export(tmp_path)


def test_a_reference_that_fails_is_not_blamed_on_the_settings():
    tuning = tune(dataclasses.replace(negation(paced), reference=lambda x: x[99]), {"pause": [0, 1]})
    assert not tuning
    assert tuning.headline.startswith("Not run")
    assert "reference" in tuning.headline


@pytest.mark.slow
def test_a_setting_that_hangs_or_kills_its_process_costs_only_itself():
    def fn(x, mode):
        if mode == "aborts":
            os.abort()
        time.sleep(1000 if mode == "hangs" else 0)
        return -x

    tuning = tune(negation(fn), {"mode": ["aborts", "works", "hangs"]}, isolate=True, timeout_s=2)
    assert tuning.winner == {"mode": "works"}
    assert [row.cause for row in tuning.results.rows] == ["process died", None, "hang"]


@pytest.mark.slow
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_the_settings_first_calls_overlap(tmp_path):
    def fn(x, k):
        (tmp_path / str(k)).touch()
        if k and threading.current_thread() is not threading.main_thread():
            while not (tmp_path / str(3 - k)).exists():
                time.sleep(0.01)
            (tmp_path / f"{k} met").touch()
        return -x

    assert tune(negation(fn), {"k": [0, 1, 2]}, isolate=True)
    assert len(list(tmp_path.glob("* met"))) == 2


@pytest.mark.parametrize("in_finals", [False, True])
def test_an_interrupted_search_resumes(tmp_path, in_finals):
    calls, path = Counter(), tmp_path / "search.json"

    def fn(x, pause):
        calls[pause] += 1
        calls["full"] += not x.is_contiguous()
        if os.path.exists(tmp_path / "stop") and (calls["full"] == 2 if in_finals else pause == 0):
            raise KeyboardInterrupt
        return paced(x, pause)

    (tmp_path / "stop").touch()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        tune(negation(fn), {"pause": [5, 0]}, checkpoint=path)
    assert "pk.tune" in interrupt.value.__notes__[0]
    assert pk.load(path).unfinished
    (tmp_path / "stop").unlink()
    calls.clear()
    tuning = tune(negation(fn), {"pause": [5, 0]}, checkpoint=path)
    assert (tuning.winner, calls[5], calls["full"]) == ({"pause": 0}, 0, 2 if in_finals else 3)
    calls.clear()
    assert tune(negation(fn), {"pause": [5, 0]}, checkpoint=path).results.rows == pk.load(path).rows
    assert not calls


def test_a_sticky_error_without_isolation_leaves_it_unfinished(monkeypatch):
    faulted = []
    monkeypatch.setattr(faults, "sticky_error", lambda device: "".join(faulted))

    def fn(x, k):
        faulted.append("an illegal address" if k == 2 else "")
        return -x

    with pytest.warns(RuntimeWarning, match="k=2 caused a sticky"):
        tuning = tune(negation(fn), {"k": [1, 2, 3]})
    assert not tuning
    assert tuning.headline.startswith("Unfinished")
    assert tuning.winner is None


def test_the_recorder_keeps_a_search_which_then_stands_in(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(listener, "sweep_listeners", listeners := [])
    monkeypatch.setattr(engine, "sweep_listeners", listeners)
    recorder, space = listener.Listener("tiny", str(tmp_path), []), {"pause": [0, 5, 6, -1]}
    measured = tune(negation(paced, recorded=shipped_folder("data") / "tiny" / "pauses.json"), space)
    recorder.finish()
    listeners.clear()

    op = negation(paced, recorded=tmp_path / "tiny" / "pauses.json")
    replayed = tune(op, space, device=None)
    assert replayed.results.origin == "recorded"
    assert replayed.headline == measured.headline
    assert replayed.df.equals(measured.df)
    # Neither of these was checked in full, so the recording cannot name a winner between them.
    part = tune(op, {"pause": [5, 6]}, device=None)
    assert (part.results.emulated, part.winner) == (True, None)
    edited = dataclasses.replace(op, variants={"mine": lambda x, pause: -x})
    assert tune(edited, space, device=None).headline.startswith("Checked, not timed: 4 of 4")


def test_a_sweep_of_the_same_code_under_other_names_does_not_stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    op = negation(paced, recorded=tmp_path / "pauses.json")
    by_hand = dataclasses.replace(op, variants={"no pause": functools.partial(paced, pause=0)})
    pk.sweep(by_hand, device="cpu", progress=False).save(op.recorded)
    assert tune(op, {"pause": [0]}, device=None).headline.startswith("Checked, not timed")


@pytest.mark.parametrize("knobs", [1, 2, 5])
def test_the_figure_names_the_best_and_has_every_knob(knobs):
    space = {f"knob{number}": [1, 2] for number in range(knobs)}
    tuning = tune(
        negation(lambda x, **knobs: -x), space, constraints=lambda **k: sum(k.values()) <= knobs + 1
    )
    figure = tuning.plot()
    assert tuning.results.subject in figure.get_suptitle()
    assert set(space) <= {label for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())}
    with pytest.raises(ValueError, match="from 0 to 0"):
        tuning.plot(1)


def test_values_of_any_kind_come_back_as_they_were_given(tmp_path):
    space = {
        "tile": [(8, 4)],
        "dtype": [torch.float32],
        "n": np.array([2, 2]),
        "scale": [0.5],
        "fn": [torch.neg],
    }
    tuning = tune(negation(lambda x, fn, **knobs: fn(x)), space)
    assert dict(tuning.best.iloc[0]) == {knob: values[0] for knob, values in space.items()}
    assert type(tuning.best.n[0]) is int
    assert tuning.df["dtype"].tolist() == ["float32"]
    assert "your own `space`" in (tuning.export(tmp_path) / "report.md").read_text(encoding="utf-8")


def test_of_several_variants_the_one_that_takes_the_knobs_is_tuned():
    op = dataclasses.replace(negation(paced), variants={"plain": lambda x: -x, "paced": paced})
    assert tune(op, {"pause": [0]}).variant == "paced"
    both = dataclasses.replace(op, variants={"first": paced, "second": paced})
    with pytest.raises(ValueError, match="Choose one with variant="):
        tune(both, {"pause": [0]})
    assert tune(both, {"pause": [0]}, variant="second").variant == "second"


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "at least one knob"),
        ([0, 1], {}, "at least one knob"),
        ({"pause": []}, {}, "at least one value"),
        ({"pause": 1}, {}, "needs a list"),
        ({"pause": [lambda: 0, lambda: 1]}, {}, "print as <lambda>"),
        ({"paws": [0]}, {}, "mine does not take paws"),
        ({"pause": range(10_001)}, {}, "over 10,000 settings"),
        ({"pause": [0]}, {"constraints": lambda pause: pause}, "rule out all 1"),
        ({"pause": [0]}, {"constraints": lambda block: block}, "block, which is no knob"),
        ({"pause": [0]}, {"constraints": ["pause < 2"]}, "is a function"),
        ({"pause": [0]}, {"variant": "other"}, "must be one of"),
        ({"pause": [0]}, {"cases": []}, "no case"),
    ],
)
def test_a_bad_request_is_refused(space, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(negation(paced), space, **options)
