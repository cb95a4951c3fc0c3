"""pk.explore's rows are of the code as it is now, with or without a GPU."""

import dataclasses
import functools

import pytest
import torch

import perfkit as pk
from perfkit.kernel import emulating
from perfkit.kernel.emulator import current
from perfkit.ops import lerp

pytestmark = pytest.mark.slow

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would measure the kernel")
FACTOR, SETTINGS = 2, {"factor": 2}
KERNEL = pk.Kernel(
    """
    template <typename T> __global__ void twice(const T* x, T* y, int n) {
      if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] + x[threadIdx.x];
    }
    """,
    "twice",
)


def one_warp(x):
    """It is right for up to 32 elements."""
    y = x.new_zeros(x.shape)
    KERNEL(x.contiguous(), y, len(x), grid=1, block=32)
    return y


def doubling(variants, n=4):
    def inputs(n, dtype, device):
        return torch.randn(n, dtype=dtype, device=device)

    return pk.Op("double", inputs, lambda x: 2 * x, variants, [{"n": n}], peers={})


def statuses(explorer):
    return [row.status for row in explorer.results.rows]


def test_run_measures_again_what_a_global_a_setting_or_a_partial_has_changed(monkeypatch):
    partial = functools.partial(torch.mul, other=2)
    variants = {"global": lambda x: x * FACTOR, "dict": lambda x: x * SETTINGS["factor"], "partial": partial}
    explorer = pk.explore(doubling(variants), device="cpu")
    for wrong, (holder, key) in enumerate(
        [(globals(), "FACTOR"), (SETTINGS, "factor"), (partial.keywords, "other")], 1
    ):
        monkeypatch.setitem(holder, key, 3)
        explorer.run.click()
        assert statuses(explorer) == ["wrong"] * wrong + ["ok"] * (3 - wrong)


def test_a_panel_opened_in_the_emulator_keeps_its_settings_to_itself():
    def in_reverse(x):
        assert current().reverse
        return one_warp(x)

    with pk.emulate(reverse=True):
        explorer = pk.explore(doubling({"mine": in_reverse}))
    for explorer.fields["n"].value, status in [("32", "ok"), ("33", "wrong")]:
        assert statuses(explorer) == [status]
        assert explorer.results.emulated
        assert not emulating()


@NO_GPU
def test_with_no_gpu_a_copied_op_is_checked_on_a_small_case_and_along_an_axis():
    op = doubling({"v0 original": one_warp}, n=2**24)
    explorer = pk.explore(dataclasses.replace(op, small_cases=[{"n": 32}], recorded=lerp.OP.recorded))
    assert explorer.preset.options == ("n=32, float32",)
    assert explorer.figure.get_suptitle().endswith("of its error budget")
    axis = explorer.form.axes[0]
    axis.slot.value, axis.listed.value, axis.spacing.value = "n", f"8 32 64 {2**24}", "listed"
    assert "Press Run to check 2 of the 4 rows" in explorer.status.value
    explorer.run.click()
    assert statuses(explorer) == ["ok", "ok", "wrong", "skipped"]
    assert "too large for the emulator" in explorer.status.value


@NO_GPU
@pytest.mark.recorded
def test_a_panel_moves_between_the_recording_and_the_emulator():
    op = dataclasses.replace(lerp.OP, variants={**lerp.OP.variants, "mine": lambda x, y, weight: x + 0 * y})
    explorer = pk.explore(op, op.cases[2:], variants=["v0 original", "torch eager"])
    explorer.form.variants["v0 original"].value = False
    explorer.form.variants["mine"].value = True
    assert "too large for the emulator" in explorer.status.value
    explorer.fields["y"].value = "16x3x2x2"
    assert statuses(explorer) == ["wrong", "ok"]
    assert explorer.views.view.value == "error"
    explorer.preset.index = 0
    assert explorer.figure.get_suptitle().startswith("v0 original takes")
    assert "Recorded on" in explorer.status.value
