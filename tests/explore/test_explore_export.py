"""What pk.explore exports is what it shows."""

import asyncio
import functools
import threading

import pytest
import torch

import perfkit as pk
from perfkit.explore.form import EDITED
from perfkit.ops import deform_conv, expand_as, lerp
from perfkit.sweep import passes

pytestmark = pytest.mark.slow

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would measure all these anew")
LERP, EXPAND, DEFORM = (list(op.OP.variants) for op in (lerp, expand_as, deform_conv))
AS_IN_THE_NOTEBOOKS = {
    "lerp": (lerp.OP, lerp.OP.cases[2:], [LERP[0], LERP[6], "torch eager", "torch.compile"]),
    "expand_as": (expand_as.OP, expand_as.OP.cases[8:], [EXPAND[0], EXPAND[-1], "torch eager"]),
    "deform_conv": (deform_conv.OP, None, [DEFORM[3], DEFORM[5], "torchvision"]),
}


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(passes, "measure", functools.partial(pk.measure, budget_s=0.003))


def opened(name):
    op, cases, variants = AS_IN_THE_NOTEBOOKS[name]
    return pk.explore(op, cases, variants=variants)


def doubling(variants):
    def inputs(n, dtype, device):
        return torch.randn(n, dtype=dtype, device=device)

    return pk.Op("double", inputs, lambda x: 2 * x, variants, [{"n": 4}, {"n": 9}])


def export(explorer, folder):
    explorer.folder.value = str(folder)
    explorer.export.click()


def names(explorer):
    return list(dict.fromkeys(row.variant for row in explorer.results.rows))


@NO_GPU
@pytest.mark.parametrize("name", AS_IN_THE_NOTEBOOKS)
@pytest.mark.recorded
def test_every_preset_works_through_the_form(name):
    explorer = opened(name)
    for preset in explorer.preset.options:
        before = None if preset == explorer.preset.value else explorer.figure
        explorer.preset.value = preset
        assert explorer.preset.value == preset
        assert explorer.figure is not before, explorer.status.value
        assert explorer.figure.axes, preset
        request = explorer.form.read()
        assert len(explorer.results.rows) == len(request.cases) * len(request.dtypes) * len(request.variants)
        assert any(row.role == "variant" and row.timings for row in explorer.results.rows), preset
        if "offset_px=n" in preset:
            assert list(request.axes[0].values) == [0, 0.5, 1, 2, 4, 8, 16]
        if "x=[1,16,16,n]" in preset:
            assert names(explorer) == [DEFORM[0], DEFORM[1], "torchvision"]


@NO_GPU
@pytest.mark.recorded
def test_variants_keep_their_order_and_the_files_are_about_the_chosen_two(tmp_path):
    explorer = opened("lerp")
    views, toggles = explorer.views, explorer.form.variants

    def assert_about(subject, baseline):
        for views.view.value in ("kernels", "roofline", "share of limit", "error", "time", "speed-up"):
            assert explorer.figure.get_suptitle().startswith(subject), views.view.value
        assert explorer.figure.axes[0].get_xlabel().startswith(f"speed-up over {baseline}")
        export(explorer, tmp_path)
        saved = pk.load(tmp_path)
        assert (saved.subject_name, saved.baseline) == (subject, baseline)
        assert pk.compare(saved).variants == (baseline, subject)

    toggles[LERP[5]].value, toggles[LERP[0]].value = True, False
    assert names(explorer) == [LERP[5], LERP[6], "torch eager", "torch.compile"]
    assert_about(LERP[6], LERP[5])

    views.variant.value, views.baseline.value = LERP[5], "torch.compile"
    toggles[LERP[0]].value = True
    assert_about(LERP[5], "torch.compile")

    toggles[LERP[5]].value = toggles["torch.compile"].value = False
    assert (explorer.results.subject, explorer.results.baseline) == (LERP[6], LERP[0])
    toggles[LERP[0]].value = False
    assert (explorer.results.subject, explorer.results.baseline) == (LERP[6], "torch eager")


@NO_GPU
@pytest.mark.recorded
def test_a_faster_peer_that_is_switched_off_is_named(tmp_path):
    explorer = opened("expand_as")
    explorer.views.view.value, explorer.views.quantity.value = "speed-up", "speed-up over the best peer"
    assert "torch eager's speed" in explorer.figure.get_suptitle()
    export(explorer, tmp_path)
    for text in (explorer.figure.get_supxlabel(), (tmp_path / "report.md").read_text()):
        assert "is left out, and is faster than the peers shown" in text
    explorer.form.variants["torch.compile"].value = True
    assert "left out" not in explorer.status.value


def test_an_old_figure_is_not_exported(tmp_path):
    explorer = pk.explore(doubling({"add": lambda x: x + x}))
    explorer.fields["n"].value = "0.5"
    export(explorer, tmp_path)
    assert "Nothing was exported, because the form has an error" in explorer.status.value
    assert "n: &#x27;0.5&#x27; is not" in explorer.status.value
    explorer.fields["n"].value, explorer.form.axes[0].slot.value = "4", "n"
    export(explorer, tmp_path)
    assert "have not been run yet" in explorer.status.value
    assert "Press Run" in explorer.status.value
    assert not list(tmp_path.iterdir())

    explorer.run.click()
    (tmp_path / "file").write_text("mine")
    export(explorer, tmp_path / "file")
    assert "or move that file" in explorer.status.value
    assert "Error:" not in explorer.status.value
    export(explorer, tmp_path)
    assert "Exported 10 rows and this figure" in explorer.status.value
    explorer.views.view.value = "error"
    assert "Exported" not in explorer.status.value


def test_a_cancelled_sweep_is_exported_as_unfinished(tmp_path):
    reached, clicked = threading.Event(), threading.Event()

    def slow(x):
        if len(x) == 8:
            reached.set()
            clicked.wait(30)
        return x + x

    async def session():
        explorer = pk.explore(doubling({"slow": slow}))
        explorer.form.axes[0].slot.value = "n"
        explorer.run.click()
        await asyncio.to_thread(reached.wait, 30)
        explorer.cancel.click()
        clicked.set()
        while explorer.running:
            await asyncio.sleep(0.01)
        return explorer

    explorer = asyncio.run(session())
    export(explorer, tmp_path)
    assert "Unfinished: it stopped after 6 rows" in explorer.status.value
    assert "6 rows of an unfinished sweep" in explorer.status.value
    assert pk.load(tmp_path).unfinished
    assert "Unfinished" in (tmp_path / "report.md").read_text()


def test_the_preset_box_names_no_edited_case_and_resets_it():
    explorer = pk.explore(doubling({"add": lambda x: x + x}))
    presets = explorer.preset.options
    for control, value in [
        (explorer.fields["n"], "5"),
        (explorer.fields["n"], "x"),
        (explorer.dtype, "float64"),
    ]:
        control.value = value
        assert explorer.preset.value == EDITED
        explorer.preset.value = presets[0]
        assert explorer.preset.options == presets
        assert {(row.case["n"], row.dtype) for row in explorer.results.rows} == {(4, "float32")}


def test_a_large_error_is_written_without_an_exponent():
    explorer = pk.explore(doubling({"huge": lambda x: 2 * x * 581}))
    assert "Failed: huge is wrong" in explorer.status.value
    explorer.views.view.value, explorer.views.quantity.value = "error", "relative error"
    assert "a relative error of 580," in explorer.figure.get_suptitle()


def test_the_default_folder_replaces_no_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (pk.explore(doubling({"mine": lambda x: x + x}), device="cpu") for _ in range(2))
    first.results.export("double-report")  # as a notebook's last cell does
    first.export.click()
    first.preset.value = first.preset.options[1]
    first.export.click()
    second.export.click()
    sizes = {path.parent.name: pk.load(path).rows[0].case["n"] for path in tmp_path.glob("*/results.json")}
    assert sizes == {
        "double-report": 4,
        "double-explorer-1": 4,
        "double-explorer-2": 9,
        "double-explorer-3": 4,
    }
    assert "to double-explorer-3." in second.status.value
    assert "takes the place" not in second.status.value

    export(first, "double-report")
    assert "It takes the place of the report" in first.status.value
    assert first.folder.value == "double-report"
