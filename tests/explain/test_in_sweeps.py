"""Sweeps that explain their rows, with no GPU."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import perfkit as pk
from perfkit.kernel.emulator import current
from perfkit.ops import expand_as
from tests.transposes import launch, reference, transpose, transposes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would take the emulator's place"),
]


def kinds(explanation):
    return [finding.kind for finding in explanation.findings]


def is_counted():
    return hasattr(current(), "launches")


@pytest.fixture(scope="module")
def results():
    return pk.sweep(transposes(), explain=True)


def test_each_pass_is_explained_and_saved(results, tmp_path):
    assert results.passed
    for found in (results, pk.load(results.save(tmp_path / "results.json"))):
        assert kinds(found.explain("direct", phase="backward")) == ["uncoalesced"]
        assert kinds(found.explain("direct")) == kinds(found.explain(phase="backward")) == []
        assert [launch.name for launch in found.explain("direct", phase="backward").emulated] == ["direct"]
    assert "direct, backward: 1 kernel counted in the emulator. Found: uncoalesced." in str(results)


def test_a_large_case_is_explained_at_the_size_that_was_emulated():
    found = pk.sweep(transposes(4096, small_cases=[{"n": 64}]), variants=["tiled"], explain=True)
    assert found.rows[0].case == {"n": 64}
    assert found.explain().emulated[0].grid[:2] == (2, 2)


def test_the_accessor_says_what_to_choose(results):
    other = [row.model_copy(update={"case": {"n": 64}, "explanations": {}}) for row in results.rows]
    both = results.model_copy(update={"rows": [*results.rows, *other]})
    assert both.explain(case="n=32", dtype=torch.float32) == results.explain("tiled")
    for options, words in [
        ({}, "Choose one with case= and dtype=: 'n=32' in float32"),
        ({"variant": "fast"}, "no variant 'fast'"),
        ({"case": "n=5"}, "No row has case 'n=5'"),
        ({"case": "n=32", "phase": "total"}, '"forward" or "backward"'),
        ({"case": "n=64"}, "explain=True"),
    ]:
        with pytest.raises(ValueError, match=words):
            both.explain(**options)
    with pytest.raises(TypeError, match="explain must be True or False"):
        pk.sweep(transposes(), explain="yes")


def test_a_row_is_reused_only_if_it_has_what_is_asked_for(tmp_path):
    sweep = functools.partial(pk.sweep, transposes(), variants=["tiled"], checkpoint=tmp_path / "rows.json")
    assert not sweep().explained
    assert sweep(explain=True).explain().provenance.startswith("Counted now")
    assert sweep(explain=True).explain().provenance.startswith("Recorded")
    assert sweep().explained


def test_an_executor_explains_too():
    with ThreadPoolExecutor(1) as pool, pk.emulate():
        assert pk.sweep(transposes(), variants=["tiled"], executor=pool, explain=True).explain().emulated


def raises_when_counted(x):
    if is_counted():
        raise RuntimeError("not now")
    return transpose("tiled", "tiled", x)


def dies_when_counted(x):
    if is_counted():
        os._exit(3)
    return transpose("tiled", "tiled", x)


@pytest.mark.parametrize(
    ("variant", "isolate", "words"),
    [(raises_when_counted, False, "RuntimeError: not now"), (dies_when_counted, True, "Its process exited")],
)
def test_a_failure_of_explaining_costs_no_verdict_and_no_other_row(variant, isolate, words):
    op = transposes(variants={"fragile": variant, "tiled": functools.partial(transpose, "tiled", "tiled")})
    found = pk.sweep(op, explain=True, isolate=isolate)
    assert found.passed
    assert found.explain("tiled", phase="backward").emulated
    assert f"fragile could not be explained. {words}" in str(found)
    with pytest.raises(ValueError, match=words):
        found.explain("fragile")


def test_a_failure_of_explaining_costs_no_times():
    def variant(x):
        if is_counted():
            raise RuntimeError("not now")
        return reference(x)

    (row,) = pk.sweep(transposes(variants={"torch": variant}), device="cpu", explain=True).rows
    assert (row.status, list(row.timings), row.explanations) == ("ok", ["forward", "backward"], {})


def test_a_variant_is_checked_after_it_was_explained():
    seen = []

    def variant(x):
        seen.append(is_counted())
        return transpose("tiled", "tiled", x) * (2 if any(seen) else 1)

    (row,) = pk.sweep(transposes(variants={"fickle": variant}), explain=True).rows
    assert row.status == "wrong"
    assert "wrong after it was explained" in row.message


def test_a_kernel_that_is_only_found_at_its_launch_is_counted():
    def variant(x):
        return sys.modules[launch.__module__].__dict__["transpose"]("direct", "direct", x)

    assert kinds(pk.sweep(transposes(variants={"hidden": variant}), explain=True).explain()) == [
        "uncoalesced"
    ]


@pytest.mark.recorded
def test_a_recording_with_no_explanations_gives_way_to_the_emulator():
    found = pk.sweep(expand_as.OP, variants=["v0 original"], dtypes=["float32"], explain=True)
    assert found.emulated
    assert "The recording has no explanations" in found.provenance
    assert found.explain(phase="backward").emulated


def test_a_recording_of_torch_code_says_that_explaining_needs_a_gpu(tmp_path):
    variants = {"torch": reference}
    path = pk.sweep(transposes(variants=variants), device="cpu").save(tmp_path / "recorded.json")
    found = pk.sweep(transposes(variants=variants, recorded=path), explain=True)
    assert found.timed
    assert "explaining these variants needs a GPU" in found.provenance


def test_the_command_line_explains_and_reports(tmp_path):
    (tmp_path / "mine.py").write_text("from tests.transposes import transposes\nOP = transposes()\n")
    command = [
        sys.executable,
        "-m",
        "perfkit",
        "run",
        "mine.py:OP",
        "--explain",
        "--no-isolate",
        "--out",
        "out",
    ]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(pk.__path__[0])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "Found: uncoalesced" in done.stdout
    report = (tmp_path / "out/report.md").read_text()
    assert "**The backward pass of `n=32` in float32.**" in report
    assert "`y[column * n + row] = x[row * n + column]; //see <b> and @octocat`" in report
    assert "--explain" in report
    assert "µs" not in report
