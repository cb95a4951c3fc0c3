"""pk.sweep(executor=), on threads and on a Dask cluster."""

import itertools
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

import perfkit as pk
from tests.synthetic import results, row

pytestmark = pytest.mark.slow


def make_op(variants, count=4):
    def inputs(n, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device),)

    cases = [{"n": n} for n in range(1, count + 1)]
    return pk.Op("double", inputs, lambda x: x * 2, variants, cases, peers={}, dtypes=["float32", "float64"])


def test_threads_take_turns_and_each_has_whole_cases():
    calls = []

    def noted(x):
        calls.append((len(x), threading.get_ident()))
        return x * 2

    with ThreadPoolExecutor(3) as executor:
        found = pk.sweep(make_op({"a": noted, "b": noted}), executor=executor, progress=False)
    assert found.passed
    assert [row.case["n"] for row in found.rows] == [n for n in (1, 2, 3, 4) for _ in range(4)]
    assert sorted(n for (n, _), _ in itertools.groupby(calls)) == [1, 2, 3, 4]
    assert {row.gpu for row in found.rows} == {found.environment.gpu}


def test_a_failed_future_costs_its_rows_and_only_those_are_redone(tmp_path):
    class Flaky(ThreadPoolExecutor):
        submitted = 0

        def submit(self, *args):
            self.submitted += 1
            if self.submitted != 2:
                return super().submit(*args)
            future = Future()
            future.set_exception(ConnectionError("the node went away"))
            return future

    op = make_op({"a": lambda x: x + x}, 3)
    with Flaky(1) as executor:
        options = {"executor": executor, "checkpoint": tmp_path / "kept.json", "progress": False}
        first = pk.sweep(op, **options)
        assert [row.status for row in first.rows] == ["ok", "ok", "crashed", "crashed", "ok", "ok"]
        assert "the node went away" in first.rows[2].message
        assert pk.sweep(op, **options).passed
    assert executor.submitted == 4


def test_on_dask_all_of_a_case_runs_on_one_worker_and_isolation_still_holds():
    distributed = pytest.importorskip("distributed")

    def where(x):
        time.sleep(0.05)
        raise LookupError(os.getpid())

    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        distributed.Client(cluster) as client,
    ):
        options = {"executor": client.get_executor(), "progress": False}
        found = pk.sweep(make_op({"right": lambda x: x + x, "a": where, "b": where}, 8), **options)
        isolated = pk.sweep(
            make_op({"right": lambda x: x + x, "abort": lambda x: os.abort()}, 1),
            dtypes=["float32"],
            isolate=True,
            **options,
        )
    workers = defaultdict(set)
    for result in found.rows:
        assert bool(result.timings) == (result.variant == "right")
        workers[result.case["n"]] |= {result.message} - {""}
    assert [len(pids) for pids in workers.values()] == [1] * 8
    assert len(set.union(*workers.values()) - {f"LookupError: {os.getpid()}"}) == 2
    assert [row.status for row in isolated.rows] == ["ok", "crashed"]
    assert "aborted" in isolated.rows[1].message


@pytest.mark.gpu
def test_on_dask_two_workers_take_turns_on_one_gpu_and_time_with_cupti(tmp_path):
    distributed, dask = pytest.importorskip("distributed"), pytest.importorskip("dask")
    log = tmp_path / "calls"
    source = """__global__ void twice(const float* x, float* y) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        y[i] = 2 * x[i];
    }"""
    kernel = pk.Kernel(source, "twice")

    def cuda(x):
        with log.open("a") as file:
            print(os.getpid(), len(x), file=file)
        y = torch.empty(x.shape, device=x.device)
        kernel(x.contiguous(), y, grid=len(x) // 64, block=64)
        return y

    def inputs(n, grad, dtype, device):
        return (torch.randn(n, dtype=dtype, device=device, requires_grad=grad),)

    def op(variants, grad, count):
        cases = [{"n": 64 * blocks, "grad": grad} for blocks in range(1, count + 1)]
        return pk.Op("double", inputs, lambda x: x * 2, variants, cases, peers={})

    def start():
        """Pay for the imports and for CUPTI in both workers at once, on the thread that will run the sweep."""
        from torch.utils.flop_counter import FlopCounterMode

        from perfkit import check, measure
        from perfkit.sweep import runner

        runner.limits = lambda *args, **kwargs: None  # measuring them would take 20 s
        x = torch.ones(64, device="cuda", requires_grad=True)
        with FlopCounterMode(display=False):
            x.sin().sum().backward()
        check(torch.neg, torch.neg, (x,))
        measure(x.neg, budget_s=0.01)
        return os.getpid()

    torch.cuda.init()  # after which a forked worker could not use the GPU
    settings = {"distributed.worker.multiprocessing-method": "spawn", "distributed.diagnostics.nvml": False}
    # CUDA's libraries would count against Dask's memory limit, at which it pauses or kills a worker.
    options = {"threads_per_worker": 1, "memory_limit": 0, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids = client.gather(
            [client.submit(start, workers=[worker], pure=False) for worker in client.nthreads()]
        )
        on_dask = {"executor": client.get_executor(), "progress": False}
        forward = pk.sweep(op({"cuda": cuda, "wrong": lambda x: x * 3}, False, 4), **on_dask)
        backward = pk.sweep(op({"torch": lambda x: x * 2}, True, 1), **on_dask)

    assert [row.status for row in forward.rows] == ["ok", "wrong"] * 4, forward
    assert backward.passed, backward
    assert set(backward.rows[0].timings) == {"forward", "backward"}
    rows = [*forward.rows, *backward.rows]
    assert {row.gpu for row in rows} == {torch.cuda.get_device_name()}
    assert len({row.gpu_id for row in rows}) == 1
    assert {timing.method for row in rows for timing in row.timings.values()} == {"cupti"}, forward.provenance
    assert any("twice" in launch.name for launch in forward.rows[0].timings["forward"].kernels)
    turns = [line.split() for line, _ in itertools.groupby(log.read_text().splitlines())]
    assert len(turns) == 4, "the calls of two cases were interleaved"
    assert {int(pid) for pid, _ in turns} == set(pids) - {os.getpid()}


def test_rows_from_several_gpus_say_so_and_so_does_a_comparison_across_them():
    def spread(*names):
        rows = [row(10, n=n, gpu=name, gpu_id=name) for n, name in enumerate(names)]
        return results(*rows, environments=[results(gpu=name).environment for name in sorted(names)])

    before = spread("A", "B")
    assert "rows are from 2 GPUs" in before.provenance
    assert set(before.df.gpu) == {"A", "B"}
    assert "different GPUs" not in pk.compare(before, spread("A", "B")).headline
    assert "different GPUs" in pk.compare(before, spread("B", "A")).headline


def test_an_executor_that_takes_no_work_is_an_error():
    with ThreadPoolExecutor(1) as executor:
        pass
    with pytest.raises(RuntimeError, match="after shutdown"):
        pk.sweep(make_op({"a": lambda x: x + x}), executor=executor, progress=False)
