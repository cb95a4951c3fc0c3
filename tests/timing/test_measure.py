"""pk.measure where there is no GPU, and its reading of a profile's records."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.device import Limits
from perfkit.device.limits import MIXES
from perfkit.timing.records import LostRecordsError, Record, busy_us, kernel_list, split
from tests import synthetic


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, except when the test's function spends it."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_on_a_cpu_it_gives_wall_time_and_says_so():
    timing = pk.measure(lambda: torch.ones(100).sum(), device="cpu")
    assert (timing.method, timing.kernels, timing.peak_bytes) == ("wall", (), None)
    assert timing.device_us == timing.wall_us > 0
    assert "wall time on the CPU" in repr(timing)
    assert "wall time on the CPU" in timing._repr_html_()


def test_a_gpu_timing_shows_its_kernels_and_warnings_as_text():
    timing = replace(synthetic.timing([4.0], kernel="void scale<float>(int)"), warnings=("<b>Slow</b>.",))
    for text in (repr(timing), timing._repr_html_()):
        assert "4.00 µs ± 0.0% GPU busy (CUPTI), 1 sample, cold L2" in text
        assert all(word in text for word in ("(host-bound)", "scale", "Warning: "))
    assert "&lt;b&gt;Slow" in timing._repr_html_()


def test_a_saved_timing_tells_a_throttled_or_busy_gpu_from_other_warnings():
    # Spelled out, since results files of released versions hold these sentences.
    disturbances = [
        "The GPU is throttled by heat, so times are longer than at full speed.",
        "The GPU is busy with other work, so times may be too long.",
    ]
    other = "Work ran on cuda:1, not cuda:0. Pass it as device= to time it well."
    assert replace(synthetic.timing(4), warnings=(other, *disturbances)).disturbances == disturbances


def test_limits_show_bandwidth_and_matmul_rates():
    stream_us = {mix: [2.0] for mix in MIXES}
    limits = Limits(gpu="A GPU", total_bytes=[3_000_000], stream_us=stream_us, tflops={"float16": 700})
    for text in (repr(limits), str(limits), limits._repr_html_()):
        assert all(word in text for word in ("Limits of A GPU", "float16 700", "GB/s", "1,500"))


def test_neither_the_first_call_nor_the_setup_is_counted(clock):
    costs = itertools.chain([5.0], itertools.repeat(1e-4))
    timing = pk.measure(lambda: clock(next(costs)), setup=lambda: clock(1e-3), device="cpu")
    assert timing.samples == pytest.approx([100] * len(timing.samples))


def test_a_slow_call_is_repeated_only_a_few_times(clock):
    assert len(pk.measure(lambda: clock(0.3), device="cpu").samples) == 3
    assert len(pk.measure(lambda: clock(30), device="cpu").samples) == 1


def test_a_noisy_call_is_repeated_more_until_the_budget_is_spent(clock):
    costs = itertools.cycle([1e-3, 2e-3, 3e-3])
    noisy = pk.measure(lambda: clock(next(costs)), budget_s=0.5, device="cpu")
    assert 150 < len(noisy.samples) < 300
    assert noisy.noise > 0.5
    assert len(pk.measure(lambda: clock(2e-3), budget_s=0.5, device="cpu").samples) < 10


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (torch.ones(1), {}, r"lambda: f\(x\)"),
        (int, {"cache": "hot"}, '"cold" or "warm"'),
        (int, {"budget_s": 0}, "positive"),
    ],
)
def test_bad_arguments(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.measure(fn, **options)


def profile(repeats=3, graph=False):
    """What CUPTI would hold: in each repeat the cache is evicted, and two kernels run between two markers."""
    names = ["evict", "marker", "void ns::a<float>(int)", "b", "marker"] * repeats
    launches = [place - (graph and name == "b") for place, name in enumerate(names)]
    return [
        Record(10_000 * i, 10_000 * i + 2000, name, launches[i]) for i, name in enumerate(names)
    ], launches


def test_only_what_lies_between_markers_is_counted():
    samples = split(*profile(), repeats=3)
    assert [busy_us(sample) for sample in samples] == [4, 4, 4]
    assert [(kernel.short_name, kernel.calls, kernel.device_us) for kernel in kernel_list(samples)] == [
        ("a", 1, 2),
        ("b", 1, 2),
    ]


@given(st.sets(st.integers(1, 14), min_size=1))
def test_any_lost_record_is_noticed(lost):
    records, launches = profile()
    with pytest.raises(LostRecordsError):
        split([record for place, record in enumerate(records) if place not in lost], launches, repeats=3)


def test_a_record_lost_from_a_graph_or_left_untimed_is_noticed():
    records, launches = profile(graph=True)
    assert len(split(records, launches, repeats=3)) == 3
    for damaged in (
        records[:8] + records[9:],
        [*records[:8], records[8]._replace(end_ns=0), *records[9:]],
        [],
    ):
        with pytest.raises(LostRecordsError):
            split(damaged, launches, repeats=3)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20)), max_size=6))
def test_work_that_overlaps_counts_once(spans):
    busy = {moment for start, length in spans for moment in range(start, start + length)}
    assert busy_us([Record(start, start + length, "k", 0) for start, length in spans]) == len(busy) / 1000
