"""The timer and the limits on made-up GPUs: lost records, idle clocks, a partial NVML, throttling and little memory."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

import perfkit as pk
from perfkit.device import state
from perfkit.timing import calibrate, records, warm_up
from perfkit.timing.records import LostRecordsError, Record, retried, split
from perfkit.timing.result import BUSY, THROTTLED
from tests import synthetic

GPU, GIB = torch.device("cuda", 0), 2**30


@pytest.fixture
def profiles(monkeypatch):
    """Return a function that takes a profile which loses its first records, and returns the spares of each try."""
    monkeypatch.setattr(records, "_spares", 4)

    def take(leading, unlucky_tries=0):
        tries = []

        def attempt(spares):
            tries.append(spares)
            names = ["spare"] * spares + ["marker", "kernel", "marker"]
            kept = [Record(10 * i, 10 * i + 5, name, i) for i, name in enumerate(names)][leading:]
            if len(tries) <= unlucky_tries:
                del kept[-2]
            return split(kept, range(len(names)), repeats=1)

        assert [record.name for record in retried(attempt)[0]] == ["kernel"]
        return tries

    return take


def test_each_retry_has_more_spares_and_the_process_remembers_them(profiles):
    assert [profiles(leading) for leading in (4, 6, 6, 1000, 0)] == [
        [4],
        [4, 32],
        [32],
        [32, 256, 2048],
        [2048],
    ]


def test_a_loss_that_spares_cannot_mend_does_not_add_any_for_good(profiles):
    assert profiles(2, unlucky_tries=2) == [4, 32, 256]
    with pytest.raises(LostRecordsError, match="no GPU records"):
        profiles(10**6)
    assert profiles(0) == [4]


@pytest.fixture
def card(monkeypatch):
    """A GPU whose SM clock rises by 20 MHz in each millisecond of work, up to `reaches`."""
    card = SimpleNamespace(mhz=210, reaches=2000, highest=2000, busy_ms=0, idle_s=0)

    def work(device):
        card.busy_ms, card.mhz = card.busy_ms + 1, min(card.reaches, card.mhz + 20)

    def warm(idle_s=0):
        card.idle_s, before = card.idle_s + idle_s, card.busy_ms
        warm_up.warm_up(GPU)
        return card.busy_ms - before

    card.warm = warm
    monkeypatch.setattr(state, "_handle", lambda index: "handle")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda _, kind: {1: card.mhz, 2: 5000}[kind])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda _, kind: {1: card.highest, 2: 5000}[kind])
    monkeypatch.setattr(
        warm_up, "time", SimpleNamespace(perf_counter=lambda: card.idle_s + card.busy_ms / 1000)
    )
    for name, value in (("_keep_busy", work), ("_working", {}), ("_last_timed", {})):
        monkeypatch.setattr(warm_up, name, value)
    state.highest_clocks.cache_clear()
    yield card
    state.highest_clocks.cache_clear()


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_an_idle_gpu_is_warmed_up_and_one_at_speed_is_not(card):
    assert (card.warm(), card.mhz, card.warm()) == (80, 1810, 0)


def test_a_card_that_never_reaches_its_highest_clock_waits_for_that_only_once(card):
    card.highest = 3100
    assert (card.warm(), card.warm()) == (pytest.approx(500, abs=2), 0)
    card.mhz = 210
    assert card.warm() == 80


def test_without_readable_clocks_a_gpu_is_warmed_up_after_each_pause(card, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", refuse)
    assert state.current_clocks(0) == (None, None)
    assert [card.warm(), card.warm(0.1), card.warm(60)] == pytest.approx([200, 0, 200], abs=2)


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(("there", "gone"), [("Event", "Throttle"), ("Throttle", "Event")])
def test_either_of_nvmls_names_for_throttling_will_do(monkeypatch, there, gone):
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{there}Reasons", lambda _: 0x41, raising=False)
    monkeypatch.delattr(pynvml, f"nvmlDeviceGetCurrentClocks{gone}Reasons", raising=False)
    assert state.throttle_reasons(0) == ["heat"]
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{there}Reasons", refuse)
    assert state.throttle_reasons(0) == []


def test_clocks_are_saved_shown_and_compared(tmp_path):
    def at(*mhz):
        rows = [synthetic.row(5, n=n) for n in range(len(mhz))]
        for row, sm_mhz in zip(rows, mhz, strict=True):
            row.timings["forward"] = replace(row.timings["forward"], sm_mhz=sm_mhz, memory_mhz=2619)
        return pk.load(synthetic.results(*rows).save(tmp_path / "results.json"))

    assert "cold L2; SMs at 1,755 to 1,980 MHz." in at(1980, 1755).provenance
    assert "SMs at 1,980 MHz" in repr(at(1980).rows[0].timings["forward"])
    assert "MHz" not in synthetic.results(synthetic.row(5)).provenance
    assert "SM clock was 1,980 MHz before and 900" in " ".join(pk.compare(at(1980), at(900)).warnings)
    assert "SM clock" not in " ".join(pk.compare(at(1980), at(1900)).warnings)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """An 8 GiB T4 whose tensors are on the meta device, and whose times follow from their sizes."""
    gpu = SimpleNamespace(free=7 * GIB, method="cupti", streaming=(), multiplying=(), timed=[], largest=0)

    def on_meta(*args, dtype, device, generator=None):
        shape = args[1] if isinstance(args[-1], list) else args
        gpu.largest = max(gpu.largest, (tensor := torch.empty(shape, dtype=dtype, device="meta")).nbytes)
        return tensor

    def measure(call, **_):
        first, is_stream = call.args[0], call.func is calibrate._stream
        tflops = 0.25 if first.dtype == torch.float64 else 40
        us = 2 + first.nbytes / 3e5 if is_stream else 2 * len(first) ** 3 / tflops / 1e6
        gpu.timed.append(us)
        warnings = gpu.streaming if is_stream else gpu.multiplying
        return replace(synthetic.timing([us], gpu.method), warnings=warnings)

    properties = SimpleNamespace(name="T4", major=7, minor=5, multi_processor_count=40, total_memory=8 * GIB)
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch, "Generator", lambda _: SimpleNamespace(manual_seed=int))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    for name in ("randn", "randint"):
        monkeypatch.setattr(torch, name, on_meta)
    for name, value in {
        "default_device": lambda _: GPU,
        "target": lambda _: SimpleNamespace(arch=75),
        "free_bytes": lambda _: gpu.free,
        "Bench": lambda *_: SimpleNamespace(prepare=int),
        "measure": measure,
        "_known": {},
    }.items():
        monkeypatch.setattr(calibrate, name, value)
    gpu.saved = lambda: len(list(tmp_path.glob("cache/limits/*.json")))
    return gpu


def throttled(cause):
    return (f"{THROTTLED} {cause}, so times are longer than at full speed.",)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_library_that_gets_no_memory_is_not_taken_for_a_missing_product(machine, monkeypatch, dtype):
    def measure(call, usual=calibrate.measure, **options):
        if call.args[0].dtype == dtype:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return usual(call, **options)

    monkeypatch.setattr(calibrate, "measure", measure)
    with pytest.raises(pk.KernelError, match="too little GPU memory"):
        pk.limits()
    assert machine.saved() == 0


def test_a_t4_with_3_gib_gets_whole_limits_and_no_slow_product(machine):
    machine.free, machine.multiplying = 3 * GIB, throttled("its power cap")
    limits = pk.limits()
    assert limits.tflops == pytest.approx({"float64": 0.25, "float32": 40, "float16": 40, "int8": 40})
    assert (limits.caveat, machine.saved(), limits.total_bytes[-1]) == ("", 1, 3 * 2**28)
    assert max(machine.timed) < 40_000
    assert "float64 0.250" in repr(limits)


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("streaming", throttled("its power cap"), "throttled"),
        ("multiplying", throttled("its power cap and heat"), "throttled"),
        ("streaming", (f"{BUSY}, so times may be too long.",), "busy"),
        ("method", "events", "without CUPTI"),
        ("free", GIB, "too little free memory"),
    ],
)
def test_limits_in_doubt_are_not_saved_and_are_measured_once(machine, field, value, said):
    setattr(machine, field, value)
    with pytest.warns(pk.TimingWarning, match=said):
        limits = pk.limits()
    machine.timed.clear()
    calibrate._known.clear()  # as in a new worker
    assert (pk.limits(), machine.timed, machine.saved()) == (limits, [], 0)
    assert said in synthetic.results(synthetic.row(5), limits=limits).provenance


def test_a_short_curve_is_completed_once_there_is_room(machine):
    machine.free = GIB // 16
    with pytest.raises(pk.KernelError, match="too little GPU memory"):
        pk.limits()
    machine.free = GIB // 2
    with pytest.warns(pk.TimingWarning):
        short = pk.limits()
    assert 2 * short.total_bytes[-1] < machine.free > machine.largest
    machine.free = 7 * GIB
    assert pk.limits().total_bytes[-1] > short.total_bytes[-1]
    calibrate._known.clear()
    assert (pk.limits().caveat, machine.saved()) == ("", 1)


@pytest.mark.slow
def test_limits_in_doubt_reach_the_next_worker_and_end_with_the_process(tmp_path):
    script = """
import loky
from perfkit.device import Limits
from perfkit.timing import kept_limits

limits = Limits(gpu="T4", total_bytes=[], stream_us={}, tflops={}, caveat="Throttled.")
with loky.ProcessPoolExecutor(1) as worker:
    worker.submit(kept_limits.keep, "key", limits).result()
with loky.ProcessPoolExecutor(1) as worker:
    assert worker.submit(kept_limits.read, "key").result() == limits == kept_limits.read("key")
"""
    variables = {"TMPDIR": str(tmp_path), "PERFKIT_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert not list(tmp_path.rglob("*.json"))
