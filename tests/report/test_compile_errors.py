"""Every table, figure and panel says that a kernel does not compile, and none says that it crashed."""

import pytest
import torch
from matplotlib.text import Text

import perfkit as pk
from tests.synthetic import results, row

pytestmark = pytest.mark.slow

LINE = 'cell.cu:61: error: expected a ";"'
BROKEN = {"status": "crashed", "cause": "compile error", "message": f"{LINE}\nsum does not compile."}


def words(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def assert_said(shown):
    assert "does not compile" in shown.lower()
    assert "cell.cu:61" in shown
    assert "crash" not in shown.lower()


@pytest.mark.parametrize("sizes", [[1], [1, 2]])
def test_results_comparisons_and_reports(sizes, tmp_path):
    rows = [(row(10, n=n, variant="old", calls=2), row(n=n, calls=2, **BROKEN)) for n in sizes]
    swept = results(*(one for pair in rows for one in pair))
    comparison = pk.compare(swept)
    report = (swept.export(tmp_path) / "report.md").read_text(encoding="utf-8")
    for shown in (swept.headline, str(swept), comparison.headline, str(comparison), report):
        assert_said(shown)
    for figure in (swept.plot(), comparison.plot()):
        assert_said(words(figure))
    assert set(comparison.df.verdict) == {"crashed"}


def test_a_kernel_that_never_ran_is_not_said_to_have_had_a_partial_check():
    shown = results(row(10, n=9, variant="old"), row(**BROKEN).in_place_of({"n": 9}))
    assert shown.plot().get_suptitle() == f"mine DOES NOT COMPILE\n{LINE}"
    assert "It ran" not in str(shown)


def test_a_mended_kernel_is_not_said_to_have_crashed():
    headline = pk.compare(results(row(**BROKEN)), results(row(10))).headline
    assert "It did not compile before in 1 case." in headline


@pytest.mark.parametrize("size", ["4", "4, 8"])
def test_the_explorer(size):
    def mine(x):
        raise pk.CompileError(BROKEN["message"])

    def inputs(n, dtype, device):
        return torch.randn(n, dtype=dtype, device=device)

    op = pk.Op("sin", inputs, torch.sin, {"old": torch.sin, "mine": mine}, [{"n": 4}], peers={})
    explorer = pk.explore(op, device="cpu")
    explorer.fields["n"].value = size
    explorer.run.click()
    assert_said(explorer.status.value)
    for view in ("time", "speed-up", "error"):
        explorer.views.view.value = view
        assert_said(words(explorer.figure))
