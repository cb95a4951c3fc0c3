"""A sweep survives its kernels. A worker takes seconds to start, so each test makes the most of the ones it has."""

import ctypes
import dataclasses
import gc
import importlib
import os
import re
import threading
import time
import weakref

import nbclient
import nbformat
import psutil
import pytest
import torch

import perfkit as pk
from perfkit.device.tf32 import float32_as
from perfkit.sweep import faults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def importable(tmp_path_factory):
    """On the path throughout, since a change of the path replaces the worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder := tmp_path_factory.mktemp("modules"))
        yield folder


def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device, requires_grad=True),)


def double(x):
    return x * 2


def make_op(variants, sizes=(8,), **more):
    return pk.Op("double", inputs, double, variants, [{"n": n} for n in sizes], peers={}, **more)


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


def test_each_way_to_die_costs_one_row(tmp_path):
    def hang(x):
        (tmp_path / "pid").write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)  # holding the GIL

    def starve(x):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 99 GiB")

    def slow_to_compile(graph, example_inputs):
        time.sleep(3)
        return graph

    variants = {
        "segfault": lambda x: ctypes.CDLL(None).strlen(None),
        "hang": hang,
        "starve": starve,
        "exit": lambda x: exit(3),
        "compiled": torch.compile(double, backend=slow_to_compile),
        "good": double,
    }
    rows = {row.variant: row for row in run(make_op(variants), isolate=True, timeout_s=2).rows}
    said = {"segfault": "segmentation fault", "hang": "timed out after 2 s"}
    for name, words in (said | {"starve": "Out of memory", "exit": "SystemExit: 3"}).items():
        assert rows[name].status == "crashed"
        assert words in rows[name].message
    assert "test_isolation.py" in rows["segfault"].message
    assert [(rows[name].status, len(rows[name].timings)) for name in ("compiled", "good")] == [("ok", 2)] * 2
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_one_worker_serves_each_sweep_with_that_sweeps_settings():
    def report(x):
        tf32, autocast = torch.backends.cuda.matmul.fp32_precision == "tf32", torch.is_autocast_enabled("cpu")
        raise LookupError(os.getpid(), tf32, autocast)

    def seen():
        op = dataclasses.replace(make_op({"a": double}), inputs=lambda n, dtype, device: report(n))
        return re.search(r"\((\d+), (\w+), (\w+)\)", run(op, isolate=True).rows[0].message).groups()

    with float32_as("tf32"), torch.autocast("cpu"):
        pid, *settings = seen()
    assert settings == ["True", "True"]
    assert seen() == (pid, "False", "False")
    assert int(pid) != os.getpid()


def test_the_explorers_checkbox_moves_the_variants_to_the_worker():
    home = os.getpid()
    explorer = pk.explore(make_op({"away": lambda x: x * 2 if os.getpid() != home else 1 / 0}), device="cpu")
    assert explorer.results.rows[0].status == "crashed"
    explorer.isolate.value = True
    assert explorer.results.rows[0].status == "ok"
    explorer.form.time_limit.value = "soon"
    explorer.run.click()
    assert "number of seconds" in explorer.status.value


def test_a_module_that_was_edited_and_reloaded_is_not_served_stale(importable):
    statuses = []
    for factor in ("2", "2.5"):
        (importable / "edited_variant.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited_variant"))
        statuses.append(run(make_op({"mine": module.scale}), isolate=True).rows[0].status)
    assert statuses == ["ok", "wrong"]


NOTEBOOK = [
    """
import os
os.environ["TRITON_INTERPRET"] = "1"
import functools, signal, time, torch, triton, triton.language as tl, perfkit as pk

kernel = pk.Kernel("__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }", "twice")

def launch(x):
    y = torch.empty(x.shape)
    kernel(x.contiguous(), y, grid=1, block=len(x))
    return y

class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launch(x))
    backward = staticmethod(lambda ctx, grad: launch(grad))

@triton.jit
def twice(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))

def by_triton(x):
    y = torch.empty(x.shape)
    twice[(1,)](x.contiguous(), y, len(x))
    return y

@functools.cache
def factor():
    return 2

@torch.compile(backend="aot_eager", fullgraph=True)
def compiled(x):
    return x + x

variants = {"cuda": Twice.apply, "triton": by_triton, "compiled": compiled, "helped": lambda x: factor() * x}
op = pk.Op("twice", lambda dtype, device: (torch.randn(8),), lambda x: 2 * x, variants, [{}])

def show(**options):
    with pk.emulate(sanitize=False):
        print(*(row.message or row.status for row in pk.sweep(op, isolate=True, progress=False, **options).rows))

with pk.emulate(sanitize=False):
    for fn in variants.values():
        fn(torch.ones(8))
show()
""",
    "factor = lambda: 1 / 0\nshow(variants=['helped'])",
    """
notebook = os.getpid()

def factor():
    os.killpg(os.getpgid(notebook), signal.SIGINT)  # as Jupyter's stop button does
    time.sleep(600)

try:
    show(variants=["cuda", "helped"])
except KeyboardInterrupt as interrupt:
    kept = pk.load(interrupt.__notes__[0].split("'")[1])
    os.remove(interrupt.__notes__[0].split("'")[1])
    print(len(kept.rows), kept.unfinished)
""",
]


def test_what_a_notebook_defines_and_redefines_reaches_the_worker_and_an_interrupt_keeps_rows():
    pytest.importorskip("triton")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in NOTEBOOK])
    nbclient.execute(notebook, timeout=300)
    printed = [
        [output.text for output in cell.outputs if output.get("name") == "stdout"] for cell in notebook.cells
    ]
    assert ["".join(texts).strip() for texts in printed] == [
        "ok ok ok ok",
        "ZeroDivisionError: division by zero",
        "1 True",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout_s": 5}, "needs isolation"),
        ({"isolate": True, "timeout_s": float("nan")}, "positive number of seconds"),
        ({"isolate": True}, "cannot be sent to a worker process.*lock"),
        ({"executor": "dask"}, "concurrent.futures.Executor"),
        ({"cases": [{"n": 1}] * 10**6}, "100,000 at most"),
    ],
)
def test_a_bad_request_starts_no_worker(options, message):
    lock = threading.Lock()
    with pytest.raises((TypeError, ValueError), match=message):
        run(make_op({"locked": lambda x: lock and x * 2}), **options)


def test_without_isolation_a_sticky_cuda_error_is_explained_once(monkeypatch):
    error = []
    monkeypatch.setattr(faults, "sticky_error", lambda device: "".join(error[:1]))  # a CPU has no context

    def stray(x):
        error.append("CUDA error: an illegal memory access was encountered")
        return x * 2

    op = make_op({"first": double, "stray": stray, "last": double}, (8, 16))
    with pytest.warns(
        RuntimeWarning, match="stray caused a sticky CUDA error.*restart.*isolate=True"
    ) as caught:
        results = run(op)
    assert len(caught) == 1
    assert [row.status for row in results.rows] == ["ok", "crashed", *["skipped"] * 4]
    assert ["illegal memory access" in row.message for row in results.rows].count(True) == 1
    with pytest.raises(RuntimeError, match="An earlier kernel left a sticky"):
        run(op)


@pytest.mark.parametrize("n", [2**40, (2**31, 2**31, 2**31), 10**30])
def test_an_absurd_shape_is_refused_and_the_other_cases_are_measured(n):
    absurd, sane = run(make_op({"a": double}, (n, 8))).rows
    assert absurd.status == "crashed"
    assert absurd.message.startswith("Refused before anything was allocated")
    assert sane.status == "ok"


def test_no_tensor_outlives_its_case_even_with_the_collector_off():
    given, alive = [], []

    def watched(x):
        given.append(weakref.ref(x.untyped_storage()))
        return x * 2

    def counted(n, dtype, device):
        alive.append(sum(ref() is not None for ref in given))
        return inputs(n, dtype, device)

    variants = {"right": watched, "wrong": lambda x: watched(x) + 1, "raises": lambda x: watched(x)[99]}
    op = dataclasses.replace(make_op(variants, (8, 9, 10)), inputs=counted, reference=watched)
    run(op, cases=[{"n": 7}])  # torch's first imports leave cycles
    gc.collect()
    gc.disable()
    try:
        run(op)
    finally:
        gc.enable()
    assert given
    assert alive == [0] * 4
