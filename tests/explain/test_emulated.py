"""pk.explain with no GPU."""

import pytest
import torch

import perfkit as pk

SOURCE = """
template <int PAD> __global__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][32 + PAD];
  tile[threadIdx.y][threadIdx.x] = x[threadIdx.y * 32 + threadIdx.x];
  __syncthreads();
  y[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
__global__ void direct(const float* x, float* y) {
  y[threadIdx.x * 32 + threadIdx.y] = x[threadIdx.y * 32 + threadIdx.x];  // <b>
}
__global__ void total(const float* x, float* y, int by_warp) {
  float value = x[threadIdx.y * 32 + threadIdx.x];
  for (int step = 16 * by_warp; step > 0; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (!by_warp || threadIdx.x == 0) atomicAdd(y, value);
}
__global__ void uneven(const float* x, float* y, int by_lane) {
  float value = x[threadIdx.y * 32 + threadIdx.x];
  int turns = (by_lane ? threadIdx.x : threadIdx.y) == 0 ? 100 : 1;
  for (int turn = 0; turn < turns; turn++) value = value * 0.5f + 1;
  y[threadIdx.y * 32 + threadIdx.x] = value;
}
"""


def explained(name, *args, **options):
    x, y = torch.randn(32, 32), torch.zeros(32, 32)
    with pk.emulate():
        return pk.explain(lambda: pk.Kernel(SOURCE, name)(x, y, *args, grid=1, block=(32, 32), **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "line", "slow", "mended"),
    [
        ("uncoalesced", 9, ["direct"], ["transpose<1>"]),
        ("bank conflicts", 6, ["transpose<0>"], ["transpose<1>"]),
        ("atomics", 14, ["total", 0], ["total", 1]),
        ("divergence", 19, ["uneven", 1], ["uneven", 0]),
    ],
)
def test_a_finding_names_its_line_and_claims_no_gain(kind, line, slow, mended):
    before, after = explained(*slow), explained(*mended)
    (finding,) = before.findings
    assert (before.level, finding.kind, finding.gain, before.timing) == ("emulator", kind, None, None)
    assert f"At line {line}, `{SOURCE.splitlines()[line - 1].strip()[:20]}" in finding.evidence
    assert after.findings == []
    assert f"No longer found: {kind}" in str(before.beside(after))
    assert "µs" not in str(before) + str(before.beside(after))


@pytest.mark.slow
def test_a_headline_with_no_finding_owns_up_to_the_waste_in_its_table():
    slight, clean = explained("transpose<2>"), explained("transpose<1>")
    assert (slight.findings, slight.df.bank_conflicts.sum()) == ([], 32)
    assert slight.headline.endswith("The waste is probably too little to matter: 32 bank conflicts.")
    assert clean.headline == "1 kernel counted in the emulator. No findings at this level."


@pytest.mark.slow
def test_the_table_has_a_row_for_each_line_and_the_source_stays_text():
    explanation = explained("direct")
    row = explanation.df.set_index("place").loc["line 9"]
    assert (row.sectors, row.fewest_sectors) == (32 * (32 + 4), 32 * 8)
    assert "&lt;b&gt;" in explanation._repr_html_()
    assert pk.Explanation.model_validate_json(explanation.model_dump_json()).findings == explanation.findings


def test_torchs_ops_on_a_cpu_are_not_said_to_have_no_findings():
    explanation = pk.explain(torch.ones(4).neg, device="cpu")
    assert explanation.headline.startswith("Nothing was explained")
    assert explanation.df.empty
    assert list(explanation.beside(explanation).df.loc["findings"]) == ["not explained"] * 2


def test_metrics_that_need_a_gpu_are_not_dropped_in_silence():
    assert "cannot read dram__bytes.sum" in str(pk.explain(print, metrics=["dram__bytes.sum"], device="cpu"))


@pytest.mark.slow
def test_the_table_shows_shared_memory_that_has_no_conflicts():
    assert "shared passes" in str(explained("transpose<1>"))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([torch.ones(1)], {}, "takes a function"),
        ([print], {"metrics": [1]}, "list of names"),
        ([print], {"metrics": None}, "list of names"),
        ([print], {"setup": 3}, "setup is a function"),
        ([print], {"cache": "hot"}, "cold"),
    ],
)
def test_bad_arguments_are_refused(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.explain(*args, **options)
