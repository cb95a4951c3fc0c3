"""`pk.tune` on CUDA C."""

import pytest
import torch

import perfkit as pk
from benchmarks import tune as benchmark

KERNEL = pk.Kernel(
    """
    __global__ void __launch_bounds__(256) twice(const float* x, float* y, int n) {
      static_assert(MODE != 1, "this setting does not compile");
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (MODE == 2) y[i + (1ll << 40)] = 0;
      if (i < n) y[i] = (MODE == 3 ? 3 : 2) * x[i];
    }
    """,
    "twice",
)
MODES = ["right", "does not compile", "faults", "wrong", "refused", "narrow"]


def twice(x, mode):
    # The driver refuses a block beyond the launch bounds, and the emulator one that no GPU takes.
    block = {"narrow": 1, "refused": 512 if x.is_cuda else 2048}.get(mode, 256)
    y, grid = x.new_empty(x.shape), -(-len(x) // block)
    KERNEL(x.contiguous(), y, len(x), grid=grid, block=block, defines={"MODE": MODES.index(mode)})
    return y


def doubling(fn):
    def inputs(n, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device),)

    return pk.Op("twice", inputs, lambda x: 2 * x, {"mine": fn}, [{"n": 2**20}], small_cases=[{"n": 300}])


@pytest.mark.slow
def test_settings_that_fail_in_any_way_cost_only_themselves(device, tmp_path):
    tuning = pk.tune(doubling(twice), {"mode": MODES}, progress=False)
    rows = dict(zip(MODES, tuning.results.rows, strict=False))
    assert [row.status for row in rows.values()] == ["ok", "crashed", "crashed", "wrong", "crashed", "ok"], (
        tuning
    )
    assert "this setting does not compile" in rows["does not compile"].message
    assert tuning
    report = (tuning.export(tmp_path) / "report.md").read_text(encoding="utf-8")
    if device == "cuda":
        assert tuning.winner == {"mode": "right"}
        assert (rows["faults"].cause, rows["narrow"].screened) == ("gpu fault", True)
        assert "share of the limit" in report
    else:
        assert tuning.headline.startswith("Checked, not timed: 2 of 6 settings are right")
        assert (tuning.winner, tuning.best["mode"].tolist(), tuning.results.timed) == (None, [None], False)


@pytest.mark.slow
def test_the_benchmarks_product_is_right_with_its_smallest_and_largest_tiles():
    first, *_, last = benchmark.settings()
    with pk.emulate():
        tuning = pk.tune(
            benchmark.OP, benchmark.SPACE, constraints=lambda **k: k in (first, last), isolate=False
        )
    assert tuning.df.status.tolist() == ["ok", "ok"], tuning
