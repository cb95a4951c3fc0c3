"""pk.explain on a GPU. Its score on the planted bottlenecks is in benchmarks/explain.py."""

import pytest
import torch

import perfkit as pk
from perfkit.timing import counters
from perfkit.timing.cupti import CuptiError

pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void strided(const float* x, float* y, int stride) {
  long i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i * stride];
}
__global__ void indexed(float* x, int n) {
  float values[64];
  for (int i = 0; i < n; i++) values[i] = x[blockIdx.x * blockDim.x + threadIdx.x] * i;
  x[blockIdx.x * blockDim.x + threadIdx.x] = values[(threadIdx.x + n) % n];
}
"""
STRIDED, INDEXED = pk.Kernel(SOURCE, "strided"), pk.Kernel(SOURCE, "indexed")
COUNT = 2**23


def kinds(explanation):
    return [finding.kind for finding in explanation.findings]


@pytest.fixture(scope="module")
def _counters():
    explanation = pk.explain(torch.ones(1, device="cuda").neg)
    if any("ERR_NVGPUCTRPERM" in note or "could not be read" in note for note in explanation.notes):
        pytest.skip(explanation.notes[0])


needs_counters = pytest.mark.usefixtures("_counters")


@pytest.fixture
def gather():
    x, y = torch.randn(8 * COUNT, device="cuda"), torch.empty(COUNT, device="cuda")
    return lambda stride: STRIDED(x, y, stride, grid=COUNT // 256, block=256)


@needs_counters
def test_the_counters_are_those_of_the_kernel(gather):
    explanation = pk.explain(lambda: gather(8))
    (row,) = explanation.df.itertuples()
    assert (explanation.level, row.name, row.grid, row.block) == (
        "counters",
        "strided",
        (COUNT // 256, 1, 1),
        (256, 1, 1),
    )
    assert (row.sectors, row.fewest_sectors) == (COUNT + COUNT // 8, COUNT // 4)
    assert row.dram_read_bytes == pytest.approx(32 * COUNT, rel=0.05)
    assert kinds(explanation)[0] == "uncoalesced"
    assert "hardware counters" in str(explanation)


@needs_counters
def test_one_kernel_with_two_arguments_has_two_rows(gather):
    table = pk.explain(lambda: [gather(1), gather(8), gather(1)]).df
    assert list(table.calls) == [2, 1]
    assert list(table.sectors / table.fewest_sectors) == [1, 4.5]


@needs_counters
def test_an_in_place_kernel_is_applied_once_in_each_call():
    x, calls = torch.zeros(2**20, device="cuda"), []
    assert pk.explain(lambda: calls.append(x.add_(1))).level == "counters"
    assert (x == len(calls)).all()
    pk.explain(lambda: x.add_(1), setup=x.zero_)
    assert (x == 1).all()


@needs_counters
def test_a_backward_pass_is_counted_and_its_setup_is_not():
    x, graph = torch.randn(2**22, device="cuda", requires_grad=True), []
    upstream = torch.ones_like(x)
    explanation = pk.explain(
        lambda: torch.autograd.grad(graph.pop(), x, upstream), setup=lambda: graph.append(x.tanh())
    )
    assert list(explanation.df.sectors) == [3 * x.nbytes // 32]


@needs_counters
def test_more_metrics_can_be_asked_for_and_a_missing_one_is_left_out(gather):
    explanation = pk.explain(lambda: gather(1), metrics=["smsp__warps_launched.sum", "no__such_counter.sum"])
    assert explanation.counters.loc["smsp__warps_launched.sum", "strided"] == COUNT // 32
    assert "no__such_counter.sum" not in explanation.counters.index
    assert "no metric no__such_counter.sum" in str(explanation)


@needs_counters
def test_the_timer_and_the_counters_work_after_a_call_that_raised_while_counting(gather, monkeypatch):
    read = counters.read

    def fails():
        gather(1)
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(counters, "read", lambda _, *args: read(fails, *args))
        with pytest.raises(ZeroDivisionError):
            pk.explain(lambda: gather(1))
    assert pk.explain(lambda: gather(1)).level == "counters"
    timing = pk.measure(lambda: gather(1))
    assert (timing.method, [kernel.short_name for kernel in timing.kernels]) == ("cupti", ["strided"])


@needs_counters
def test_a_call_that_launches_other_kernels_while_counting_gets_no_wrong_counters(gather, monkeypatch):
    read, x = counters.read, torch.ones(8, device="cuda")
    for other in (x.neg, lambda: None):
        monkeypatch.setattr(counters, "read", lambda _, *args, other=other: read(other, *args))
        explanation = pk.explain(lambda: gather(1))
        assert explanation.level == "launches"
        assert explanation.notes


def test_where_counters_are_forbidden_the_launches_still_tell_something(monkeypatch):
    def forbidden(*_):
        raise CuptiError("cuptiProfilerInitialize", "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")

    monkeypatch.setattr(counters, "read", forbidden)
    x = torch.ones(2**22, device="cuda")
    explanation = pk.explain(lambda: INDEXED(x, 64, grid=len(x) // 256, block=256))
    assert (explanation.level, explanation.df.local_bytes[0]) == ("launches", 256)
    assert "local memory" in kinds(explanation)
    assert "NVreg_RestrictProfilingToAdminUsers=0" in str(explanation)


def test_a_triton_kernel_tells_its_resources():
    pytest.importorskip("triton")
    from corpus.bottlenecks.development import CASES

    slow, _ = next(case for case in CASES if case.name == "triton_few_programs").make(
        torch.device("cuda"), False
    )
    explanation = pk.explain(slow, counters=False)
    assert (explanation.level, explanation.df.local_bytes[0]) == ("launches", 0)
    assert "too few blocks" in kinds(explanation)


def test_the_timeline_has_the_launches_and_the_hosts_waits():
    x = torch.ones(1000, device="cuda")
    explanation = pk.explain(lambda: [x.sum().item() for _ in range(20)], counters=False)
    assert [launch.kind for launch in explanation.trace.launches] == ["kernel", "copy"] * 20
    assert len(explanation.trace.waits) == 20
    assert kinds(explanation) == ["host"]
    assert explanation.plot()._repr_png_()


def test_a_cuda_graph_is_explained_by_its_launches():
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.neg_().abs_()
    explanation = pk.explain(graph.replay)
    assert (explanation.level, len(explanation.df)) == ("launches", 2)
    assert "CUDA graph" in explanation.notes[0]


def test_a_call_with_no_kernel_says_so():
    x = torch.ones(2**20, device="cuda")
    assert "Nothing was explained" in str(pk.explain(lambda: None))
    assert "copies" in pk.explain(x.clone).headline


def test_cpu_tensors_go_to_the_emulator():
    x, y = torch.randn(8 * 256), torch.empty(256)
    explanation = pk.explain(lambda: STRIDED(x, y, 8, grid=1, block=256))
    assert (explanation.level, kinds(explanation)) == ("emulator", ["uncoalesced"])
