"""Wherever memory runs out, the result is "not tested". The errors are those of a GPU, raised on the CPU."""

import dataclasses
import itertools
import re

import pytest
import torch

import perfkit as pk
from perfkit import learn
from perfkit.explore.messages import results_status
from perfkit.learn.exercises import marking
from perfkit.learn.stories import deform_conv
from perfkit.learn.stories.deform_conv.detector import Run
from perfkit.report.description import description
from perfkit.sweep import passes, size
from perfkit.sweep.workers import child
from tests import synthetic

TENSOR = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 8 GiB. See more.")
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
LIBRARIES = [
    CUBLAS,
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    pk.KernelError("It could not be launched: CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
]


def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device, requires_grad=True),)


def raising(error, when=lambda *args, **keys: True, otherwise=torch.sin):
    def fn(*args, **keys):
        if when(*args, **keys):
            raise type(error)(*error.args)
        return otherwise(*args, **keys)

    return fn


def run(fn=torch.sin, reference=torch.sin, make=inputs, **options):
    op = pk.Op("sin", make, reference, {"mine": fn}, [{"n": 64}, {"n": 8}], peers={})
    return pk.sweep(op, device="cpu", progress=False, **options)


def assert_first_is_left_out(results):
    first, second = results.rows
    assert (first.status, first.cause, first.fails, first.tested) == (
        "skipped",
        "out of memory",
        False,
        False,
    )
    assert (first.timings, first.error_over_budget, second.status) == ({}, None, "ok")
    assert first.message.startswith("There was not enough memory, so it was not tested.")
    assert results.headline.startswith("Not run in full: mine was left out for lack of memory on 1 of 2")
    assert "mine was left out for lack of memory on 1 of 2 cases." in results.provenance
    assert not results


@pytest.mark.slow
@pytest.mark.parametrize("role", ["variant", "peer"])
@pytest.mark.parametrize("others_us", [(), (10,)])
def test_a_row_that_is_left_out_is_told_of_once(role, others_us):
    lacking = synthetic.row(variant="big", role=role, status="skipped", cause="out of memory")
    results = synthetic.results(synthetic.row(*others_us), lacking, synthetic.row(*others_us, n=2))
    figures = results.plot(), results.select("n=1").plot_kernels("big")
    captions = [f"{figure.get_suptitle()} {figure.get_supxlabel()}" for figure in figures]
    for shown in (str(results), results_status(results), description(pk.compare(results)), *captions):
        assert len(re.findall(r"(?:lack|out)\sof\smemory", shown)) == 1, shown
    assert "memory" not in results.select("n=2").provenance


@pytest.mark.slow
@pytest.mark.parametrize("isolate", [False, True])
def test_inputs_that_do_not_fit_are_left_out(isolate, tmp_path):
    def make(n, dtype, device):
        if n > 8:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return (torch.randn(n, dtype=dtype, device=device),)

    assert_first_is_left_out(results := run(make=make, isolate=isolate))
    assert "not enough memory" in (results.export(tmp_path) / "report.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("error", LIBRARIES)
def test_a_library_that_gets_no_memory_is_not_the_variants_fault(error):
    assert_first_is_left_out(run(raising(error, lambda x: len(x) > 8)))


@pytest.mark.slow
def test_a_variant_is_not_blamed_where_the_reference_does_not_fit_either():
    hungry = raising(TENSOR, lambda x: len(x) > 8)
    results = run(hungry, hungry)
    assert_first_is_left_out(results)
    assert "Tried to allocate 2.00 GiB" in results.rows[0].message


@pytest.mark.slow
def test_a_timer_with_no_room_gives_no_pass_and_hides_no_wrong_result(monkeypatch):
    monkeypatch.setattr(
        passes, "measure", raising(TENSOR, lambda fn, **_: len(fn.__self__.args[0]) > 8, passes.measure)
    )
    assert_first_is_left_out(run())
    assert [row.status for row in run(torch.cos).rows] == ["wrong", "wrong"]


def no_context(*_):
    raise torch.AcceleratorError("CUDA error: out of memory")


@pytest.mark.slow
def test_a_worker_that_cannot_start_tests_nothing_and_the_next_sweep_tries_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(child, "start", no_context)
        results = run(isolate=True)
    assert [(row.status, row.cause) for row in results.rows] == [("skipped", "out of memory")] * 2
    assert results.headline.startswith("Nothing was tested")
    assert "worker process could not start" in results.rows[0].message
    assert run(isolate=True)


def test_an_input_is_refused_if_it_is_more_than_what_is_free(monkeypatch):
    monkeypatch.setattr(size, "free_bytes", lambda device: 2**30)
    monkeypatch.setattr(size, "_capacity", lambda device: 2**33)
    with size.SizeGuard(), pytest.raises(MemoryError, match=r"needs about 4.0 GiB, and 1.0 GiB is free"):
        torch.empty(2**30, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("side", ["fn", "reference"])
@pytest.mark.parametrize("tool", [pk.check, pk.tolerance], ids=["check", "tolerance"])
def test_no_call_of_a_check_takes_a_lack_of_memory_for_a_refusal(tool, side):
    def attempt(failing):
        calls = itertools.count()
        fn = raising(CUBLAS, lambda x: next(calls) == failing)
        given = {"fn": torch.sin, "reference": torch.sin, side: fn}
        tool(given["fn"], reference=given["reference"], args=inputs(8, torch.float32, "cpu"))
        return next(calls)

    for failing in range(min(attempt(None), 12)):
        with pytest.raises(RuntimeError, match="ALLOC_FAILED") as raised:
            attempt(failing)
        assert raised.value.__notes__[-1].startswith("There was not enough memory, so it was not tested.")


def test_a_snapshot_does_not_store_a_lack_of_memory_as_the_functions_error():
    with pytest.raises(torch.OutOfMemoryError, match="not tested"):
        pk.snapshot({"sin": (raising(TENSOR), (torch.ones(3),))}, budget_s=0)


@pytest.mark.slow
def test_a_search_for_hard_inputs_finds_no_fault_in_it():
    op = pk.Op("sin", inputs, torch.sin, {"mine": raising(LIBRARIES[-1])}, [{"n": 8}])
    found = pk.stress(op, device="cpu", budget_s=1, progress=False)
    assert (found.findings, found.passed) == ([], False)
    assert "not enough memory" in found.headline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_emulator", "most", "status"),
    [(True, 0, "solved"), (False, 0, "unchecked"), (False, 10**5, "right")],
)
def test_a_learner_is_not_blamed(has_emulator, most, status, monkeypatch):
    def on_a_full_gpu(op, cases, **_):
        make = raising(TENSOR, lambda n, **_: n > most, op.inputs)
        stand_in = dataclasses.replace(
            op,
            inputs=lambda n, dtype, device: make(n, dtype=dtype, device=device),
            variants={"yours": op.reference},
        )
        return pk.sweep(stand_in, cases, device="cpu", progress=False)

    monkeypatch.setattr(marking, "sweep", on_a_full_gpu)
    monkeypatch.setattr(marking, "has_gpu", lambda: True)
    monkeypatch.setattr(marking, "_why_no_nvrtc", lambda _: "")
    if not has_emulator:
        monkeypatch.setattr(marking, "_emulated", raising(marking.NoCompilerError("There is no compiler.")))
    feedback = learn.exercise("bounds").check(learn.exercise("bounds").solution)
    assert (feedback.status, feedback.times) == (status, None)
    assert "not enough GPU memory, so your kernel was not tested" in " ".join(repr(feedback).split())
    assert "failed" not in repr(feedback)


@pytest.mark.slow
def test_the_detector_is_trained_on_a_smaller_batch_with_a_note(monkeypatch):
    runs = dict.fromkeys(["perfkit", "torchvision"], Run(losses=[1.0], wall_ms=1, device_ms=1))
    train = raising(TENSOR, lambda shape: shape[0] > 1, lambda _: runs)
    monkeypatch.setattr("perfkit.results.recording.default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    training = deform_conv.training(train)
    assert training.shape == [1, 3, 800, 1344]
    assert "not enough memory for [2, 3, 800, 1344]" in " ".join(training.plot().get_supxlabel().split())
