"""pk.explore, driven through its widgets."""

import asyncio

import pytest
import torch

import perfkit as pk
from perfkit.ops import lerp

OP = pk.Op(
    "double",
    inputs=lambda shape, dtype, device: (torch.randn(shape, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
    variants={"add": lambda x: x + x, "multiply": lambda x: x * 2},
    cases=[{"shape": [4, 8]}, {"shape": [3], "label": "short", "dtype": "float64"}],
)


def shown(explorer):
    return {(str(row.case["shape"]), row.dtype, row.status) for row in explorer.results.rows}


def test_each_control_runs_the_sweep_again():
    explorer = pk.explore(OP)
    assert shown(explorer) == {("[4, 8]", "float32", "ok")}
    explorer.fields["shape"].value = "2x3x5"
    assert shown(explorer) == {("[2, 3, 5]", "float32", "ok")}
    explorer.dtype.value = "bfloat16"
    assert shown(explorer) == {("[2, 3, 5]", "bfloat16", "ok")}
    explorer.preset.index = 1
    assert shown(explorer) == {("[3]", "float64", "ok")}
    assert explorer.fields["shape"].value == "[3]"


def test_a_bad_shape_shows_in_the_panel_as_text_and_the_last_results_stay():
    explorer = pk.explore(OP)
    explorer.fields["shape"].value = "<img src=x>"
    assert "shape: &#x27;&lt;img src=x&gt;&#x27; is not a shape" in explorer.status.value
    assert shown(explorer) == {("[4, 8]", "float32", "ok")}


def test_cancel_keeps_what_was_measured():
    async def session():
        explorer = pk.explore(OP)
        explorer.fields["shape"].value = "7"
        while explorer.results.rows[0].case != {"shape": [7]}:
            await asyncio.sleep(0)
        explorer.cancel.click()
        await asyncio.sleep(0.1)
        return explorer

    explorer = asyncio.run(session())
    assert [row.variant for row in explorer.results.rows] == ["add"]
    assert "Cancelled" in explorer.status.value


@pytest.mark.skipif(torch.cuda.is_available(), reason="recorded results are shown only where there is no GPU")
def test_with_no_gpu_it_browses_what_was_recorded():
    explorer = pk.explore(lerp.OP, variants=["v0 original", "v6 fused backward"])
    explorer.preset.value = next(name for name in explorer.preset.options if name.startswith("per channel:"))
    assert explorer.results.df.device_us.notna().all()
    assert "Recorded on" in explorer.status.value
    explorer.fields["x"].value = "1"
    assert "not recorded" in explorer.status.value
    assert "no times to show" in explorer.results.plot().get_suptitle()


@pytest.mark.gpu
def test_on_a_gpu_a_new_shape_is_checked_and_timed():
    explorer = pk.explore(lerp.OP, lerp.OP.cases[2:], variants=["v6 fused backward", "torch eager"])
    explorer.fields["x"].value = "3x1x1"
    explorer.dtype.value = "bfloat16"
    assert [(row.case["x"], row.status) for row in explorer.results.rows] == [([3, 1, 1], "ok")] * 2
    assert set(explorer.results.df.method) == {"cupti"}
    assert "Measured now" in explorer.status.value
