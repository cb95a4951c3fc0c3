"""The rules of pk.explain, on counters that `python -m benchmarks.explain --save` took on an H100."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.device.capacity import Capacity
from perfkit.explain.metrics import DRAM_READ, METRICS, UNITS
from perfkit.timing.counters import schedule

FOLDER = Path(__file__).parents[1] / "fixtures" / "explained"
PLANTED = {
    "strided_stores": "uncoalesced",
    "unpadded_tile": "bank conflicts",
    "branch_by_lane": "divergence",
    "spills": "local memory",
    "one_address": "atomics",
    "shared_float_atomics": "atomics",
    "thread_for_each_query": "too few blocks",
    "many_registers": "low occupancy",
    "item_in_a_loop": "host",
}


def saved(name):
    return pk.Explanation.model_validate_json((FOLDER / f"{name}.json").read_bytes())


def with_only(explanation, names):
    kernels = [
        replace(kernel, metrics={name: value for name, value in kernel.metrics.items() if name in names})
        for kernel in explanation.kernels
    ]
    return explanation.model_copy(update={"kernels": kernels})


@pytest.mark.parametrize(("name", "kind"), PLANTED.items())
def test_the_planted_bottleneck_is_the_only_finding(name, kind):
    explanation = saved(name)
    (finding,) = explanation.findings
    assert (finding.kind, finding.gain > 1.2) == (kind, True)
    for part in (finding.evidence, finding.cure, *finding.metrics, "Recorded on NVIDIA H100"):
        assert part in str(explanation)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("unpadded_tile_mended", "DRAM"),
        ("cast_to_bfloat16_float32_2_26", "DRAM"),  # it touches sectors twice, which costs nothing there
        ("add_float32_1_000", "latency"),  # one block, but too short to gain from more
        ("product_float32_4096_3", "arithmetic"),
        ("product_bfloat16_4096_3", "tensor cores"),  # a low occupancy, by design
    ],
)
def test_a_kernel_with_nothing_to_mend_has_a_bound_and_no_finding(name, bound):
    explanation = saved(name)
    assert (explanation.findings, list(explanation.df.bound)) == ([], [bound])
    assert with_only(explanation, ()).findings == []


def test_findings_of_several_kernels_come_by_the_time_that_they_cost():
    tile, stores = saved("unpadded_tile"), saved("strided_stores")
    (conflicted,), (strided,) = tile.kernels, stores.kernels
    once = tile.model_copy(update={"kernels": [conflicted, strided]})
    assert [finding.kind for finding in once.findings] == ["uncoalesced", "bank conflicts"]
    repeated = replace(conflicted, calls=20, device_us=20 * conflicted.device_us)
    often = tile.model_copy(update={"kernels": [repeated, strided]})
    assert [finding.kind for finding in often.findings] == ["bank conflicts", "uncoalesced"]


def test_without_counters_no_gain_is_claimed_and_the_blind_spots_are_named():
    few = with_only(saved("thread_for_each_query"), ())
    assert [(finding.kind, finding.gain) for finding in few.findings] == [("too few blocks", None)]
    unseen = with_only(saved("unpadded_tile"), ())
    assert (unseen.level, unseen.findings) == ("launches", [])
    assert "bank conflicts, divergence and atomics cannot be seen" in str(unseen)
    assert "4,096" in str(unseen) or "4096" in str(unseen)


@given(st.sampled_from(list(PLANTED)), st.sets(st.sampled_from(METRICS), max_size=12))
def test_counters_that_a_gpu_lacks_are_left_out(name, lacking):
    explanation = with_only(saved(name), set(METRICS) - lacking)
    assert lacking.isdisjoint(explanation.counters.index)
    assert "nan" not in str(explanation).lower().split()
    assert explanation._repr_html_()


def test_two_versions_stand_side_by_side():
    both = saved("unpadded_tile").beside(saved("unpadded_tile_mended"), ("unpadded", "padded"))
    assert both.df.loc["bank conflicts", "unpadded"] > 100 * both.df.loc["bank conflicts", "padded"]
    assert list(both.df.loc["bound by"]) == ["L1", "DRAM"]
    assert "No longer found: bank conflicts" in str(both)


def test_numbers_from_two_gpus_are_not_divided():
    here = saved("unpadded_tile")
    there = here.model_copy(
        update={"environment": here.environment.model_copy(update={"gpu": "another GPU"})}
    )
    assert "different GPUs" in str(here.beside(there))
    assert "×" not in str(here.beside(there))


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks", "limited_by"),
    [
        (256, 32, 0, 8, None),
        (256, 33, 0, 6, "registers"),  # rounded up to 40
        (256, 255, 0, 1, "registers"),
        (256, 32, 100 * 1024, 2, "shared memory"),
        (32, 32, 0, 32, "blocks per SM"),
        (768, 32, 0, 2, "block size"),
    ],
)
def test_what_limits_occupancy_on_an_h100(threads, registers, shared_bytes, blocks, limited_by):
    fits = Capacity(132, 2048, 32, 65536, 228 * 1024, 1024).occupancy(threads, registers, shared_bytes)
    assert fits == (blocks, blocks * threads / 2048, limited_by)


@pytest.mark.skipif(not torch.version.cuda, reason="needs the CUPTI of a CUDA build of torch")
@pytest.mark.parametrize("chip", ["TU104", "GA100", "GA102", "AD102", "GH100", "GB202"])
def test_each_generation_has_the_metrics_that_the_rules_need(chip):
    _, known, _ = schedule(chip, [*METRICS, "no__such_counter.sum"])
    assert {name for names in UNITS.values() for name in names} <= set(known)
    assert len(set(DRAM_READ) & set(known)) == 1
    optional = ("dram__bytes", "gmma", "imc_miss", "ldgsts")
    assert [
        name for name in METRICS if name not in known and not any(word in name for word in optional)
    ] == []
    assert "no__such_counter.sum" not in known
