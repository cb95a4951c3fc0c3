"""What a sweep says of a kernel that races, or that does not compile, in the emulator."""

import re

import pytest
import torch

import perfkit as pk
from perfkit.report.description import description

pytestmark = pytest.mark.slow

SOURCE = """__global__ void total(const float* x, float* out) {
  __shared__ float sums[64];
  sums[threadIdx.x] = x[threadIdx.x];
  for (int step = 32; step > 0; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
  }
  if (threadIdx.x == 0) *out = sums[0];
}
"""
LOOP = "for (int step = 32; step > 0; step /= 2) {"


def summing(*edits):
    source = SOURCE
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    kernel = pk.Kernel(source, "total")

    def mine(x):
        kernel(x.contiguous(), out := x.new_empty(()), grid=1, block=64)
        return out

    def inputs(n, dtype, device):
        return torch.randn(n, dtype=dtype, device=device)

    return pk.Op("sum", inputs, torch.sum, {"mine": mine}, [{"n": 64}], peers={})


def swept(*edits, **options):
    with pk.emulate():
        return pk.sweep(summing(*edits), progress=False, **options)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_missing_barrier_is_named_with_the_lines_that_race(isolate):
    results = swept(("__syncthreads();", ""), isolate=isolate)
    (row,) = results.rows
    assert row.status == "wrong"
    assert row.message.startswith("A barrier is missing, so there is a race on shared memory in total.")
    assert "writes `sums[1]` at line 3, and thread 0 reads it at line 6." in row.message
    assert "NaN" in row.message
    assert "writes `sums[1]` at line 3" in description(pk.compare(results))


def test_a_barrier_before_the_loop_is_said_to_belong_in_every_round():
    (row,) = swept(("__syncthreads();", ""), (LOOP, f"__syncthreads(); {LOOP}")).rows
    assert "race on shared memory" in row.message
    assert "`__syncthreads()` in every round" in row.message


def test_a_read_of_what_no_thread_stores_is_not_called_a_race():
    (row,) = swept(("sums[threadIdx.x] = x", "if (threadIdx.x < 63) sums[threadIdx.x] = x")).rows
    assert "Thread 31 reads `sums[63]` at line 6, and nothing has been stored there." in row.message
    assert "race" not in row.message


def test_a_kernel_that_is_wrong_for_another_reason_is_not_blamed_for_its_shared_memory():
    (row,) = swept(("*out = sums[0]", "*out = 2 * sums[0]")).rows
    assert row.status == "wrong"
    assert "shared memory" not in row.message.lower()


@pytest.mark.parametrize("isolate", [False, True])
def test_a_compile_error_keeps_its_status_and_is_not_called_a_crash(isolate, tmp_path):
    results = swept(("= x[threadIdx.x]", "= y[threadIdx.x]"), isolate=isolate)
    (row,) = pk.load(results.save(tmp_path / "results.json")).rows
    assert (row.status, row.cause, list(results.df.status)) == ("crashed", "compile error", ["crashed"])
    assert re.fullmatch(
        r"Failed: mine does not compile on 1 of 1 case \(.*:3: error: .*y.*\)\.", results.headline
    )
    assert "crash" not in str(results)


def test_what_the_emulator_lacks_is_not_held_against_the_kernel(monkeypatch):
    with_ptx = swept(("__syncthreads();", 'asm volatile("bar.sync 0;");'))
    monkeypatch.setenv("CXX", "no-such-compiler")
    for results, reason in ((with_ptx, "needs a GPU"), (swept(("64", "128")), "compiler")):
        (row,) = results.rows
        assert (row.status, row.cause, results.passed) == ("skipped", "needs gpu", False)
        assert reason in row.message
