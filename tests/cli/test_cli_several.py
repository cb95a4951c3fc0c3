"""perfkit run and perfkit compare, on several Ops."""

import re
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import perfkit as pk
from perfkit.report.several import export_overview
from perfkit.results.folder import folder_name
from tests.cli.test_cli import perfkit
from tests.scratch import write_op
from tests.synthetic import results, row

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU these verdicts would depend on times"),
]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("first", "second"):
        write_op(Path("ops", f"{name}.py"))


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    """They take most of an export's time, and have tests of their own."""
    monkeypatch.setattr("perfkit.report.export.images", lambda *_: {})


def run(out, *words):
    return perfkit("run", *(words or ["ops"]), "--no-isolate", "--out", out)


def report(folder):
    return Path(folder, "report.md").read_text(encoding="utf-8")


def statuses(before, after):
    return {op.name: op.status for op in pk.compare(before, after).ops}


def test_a_folder_skips_helpers_and_tests_and_runs_an_imported_op_once():
    Path("ops/helper.py").write_text("FACTOR = 2")
    Path("ops/test_it.py").write_text("raise SystemExit")
    Path("ops/again.py").write_text("from first import OP")
    assert (result := run("out")).exit_code == 0, result.output
    assert "**Passed:** of 2 Ops, 2 passed." in report("out")
    assert run("two", "ops/first.py", "--dtype", "fp32", "float64", "ops/second.py:OP").exit_code == 0
    assert {row.dtype for row in pk.load("two/second").rows} == {"float32", "float64"}
    sys.modules.pop("first")


def test_no_op_that_is_new_missing_or_not_loaded_passes_in_silence(tmp_path):
    run("before")
    write_op(Path("ops/third.py"), "../a *new* one")
    assert run("after").exit_code == 0
    assert "1 new (../a *new* one), 2 passed" in pk.compare("before", "after").headline
    assert pk.compare("before", "after")

    # The same folder again, in which the earlier results must not stand in.
    Path("ops/second.py").write_text("import no_such_module")
    write_op(Path("ops/third.py"), body="x * 3")
    assert run("after").exit_code == 1
    expected = {"second.py": "not loaded", "second": "missing", "third": "failed", "first": "passed"}
    assert statuses("before", "after") == expected
    assert perfkit("compare", "before", "after", "--out", "report").exit_code == 1
    for folder in ("after", "report"):
        assert "no_such_module" in report(folder)
        assert "mine is wrong" in report(folder)
        assert str(tmp_path) not in report(folder)

    Path("ops/third.py").unlink()
    assert run("after").exit_code == 2
    assert not pk.compare("after", "before")
    assert not pk.compare("after", "after")
    write_op(Path("ops/second.py"))
    assert run("after").exit_code == 0
    assert statuses("before", "after") == {"first": "passed", "second": "passed"}
    assert perfkit("compare", "before", "after", "--out", "before").exit_code == 2
    assert perfkit("compare", "before", "after", "--out", "before/first").exit_code == 2


def test_an_interrupted_run_passes_no_comparison_and_resumes_without_repeating_an_op():
    write_op(Path("ops/first.py"), body='open("calls", "a").close() or x + x')
    write_op(Path("ops/second.py"), body='__import__("os").path.exists("stop") and stop() or x + x')
    with Path("ops/second.py").open("a") as file:
        file.write("def stop():\n    raise KeyboardInterrupt\n")
    write_op(Path("ops/third.py"))
    run("whole")
    run("out")
    Path("stop").touch()
    assert run("out").exit_code == 130
    assert set(statuses("whole", "out").values()) == set(statuses("out", "whole").values()) == {"failed"}
    assert perfkit("compare", "whole", "out", "--out", "report").exit_code == 1
    assert "Unfinished" in report("report")

    Path("stop").unlink()
    Path("calls").unlink()
    assert (result := run("out", "ops", "--resume")).exit_code == 0, result.output
    assert not Path("calls").exists()
    assert pk.compare("whole", "out")


def test_names_that_would_mix_two_ops_up_are_refused():
    write_op(Path("other/twin.py"), "first", body="x * 2")
    assert "both named 'first'" in run("out", "ops", "other").output
    for folder in ("ops", "other"):
        Path(folder, "shared_helper.py").touch()
    Path("other/twin.py").write_text("import shared_helper")
    assert "both have a module 'shared_helper'" in run("out", "ops", "other").output
    sys.modules.pop("shared_helper")
    Path("empty").mkdir()
    assert [run("out", *words).exit_code for words in (["empty"], ["ops", "absent.py"])] == [2, 2]


def test_one_report_on_many_ops_fits_github_and_keeps_names_as_text():
    for number in range(120):
        name = f"@op{number} | <b>" + "x" * 300
        for side, us in (("before", 10), ("after", 20)):
            rows = [row(us, n=n) for n in range(4)]
            results(*rows, op=name).save(Path(side, folder_name(name), "results.json"))
    text = report(export_overview(pk.compare("before", "after"), Path("out")))
    assert len(text) < 65_536
    assert "**Failed:** of 120 Ops, 120 failed" in text
    assert "@op" not in re.sub("<code>.*?</code>", "", MarkdownIt().enable("table").render(text))
