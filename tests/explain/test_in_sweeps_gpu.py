"""Sweeps, the explorer and reports with explanations from a GPU."""

import pytest

import perfkit as pk
from tests.transposes import transposes

pytestmark = pytest.mark.gpu

OP = transposes(4096)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_sweep_explains_both_passes_and_its_report_says_why(isolate, tmp_path):
    results = pk.sweep(OP, explain=True, isolate=isolate)
    assert results.passed
    for row in results.rows:
        assert row.unexplained is None
        assert {phase: why.timing for phase, why in row.explanations.items()} == row.timings
        assert {timing.method for timing in row.timings.values()} == {"cupti"}
    slow = results.explain("direct", phase="backward")
    assert [kernel.name for kernel in slow.kernels] == ["direct"]
    assert [kernel.name for kernel in results.explain("direct").kernels] == ["tiled"]

    report = (results.export(tmp_path) / "report.md").read_text()
    assert "**The backward pass of `n=4096` in float32.** tiled is" in report
    assert (tmp_path / "why.png").exists()
    assert pk.load(tmp_path).explain("direct", phase="backward").findings == slow.findings
    if slow.level == "counters":
        assert "uncoalesced" in [finding.kind for finding in slow.findings]
        assert "| sectors that they touch |" in report
    else:
        assert not any("did not match" in note for note in slow.notes)


def test_the_why_view_measures_on_demand():
    panel = pk.explore(OP)
    assert not panel.results.explained
    panel.views.view.value = "why"
    assert "The backward pass of n=4096" in panel.findings.value, panel.status.value
    assert "as fast as direct on the GPU" in panel.figure.get_suptitle()
    panel.views.view.value = "time"
    assert panel.results.passed
