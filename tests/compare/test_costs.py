"""Wall time and peak memory in a comparison, on made-up rows and on the recorded ones."""

import dataclasses
import itertools
from pathlib import Path

import pytest

import perfkit as pk
from benchmarks import gate
from perfkit.compare.costs import growth
from perfkit.report.description import description
from tests.cli.test_cli import perfkit
from tests.synthetic import results, row, timing

DATA, MIB = Path(__file__).parents[2] / "data", 2**20


def sweep(device=100, wall=150, host=50, peak=MIB, phase="forward", **fields):
    measured = dataclasses.replace(timing(device), wall_us=wall, host_us=host, peak_bytes=peak)
    return results(row(timings={phase: measured}, **fields))


@pytest.mark.parametrize(
    ("before", "after", "cost"),
    [
        ({}, {"wall": 2150, "host": 2050}, "wall"),
        ({"phase": "backward"}, {"phase": "backward", "wall": 2150, "host": 2050}, "wall"),
        (
            {"device": 9e4, "wall": 9e4},
            {"device": 9e4, "wall": 9e4, "host": 2050},
            "wall",
        ),  # behind a long kernel
        ({}, {"peak": 100 * MIB}, "memory"),
        ({"peak": 512}, {"peak": 51200}, "memory"),
        ({"peak": 0}, {"peak": MIB}, "memory"),
    ],
)
def test_growth_warns_and_fails_only_on_request(before, after, cost):
    sides, name = (sweep(**before), sweep(**after)), {"wall": "Wall time", "memory": "Peak memory"}[cost]
    found = pk.compare(*sides)
    assert found.passed
    assert f"{name} grew in 1 case." in found.headline
    assert any(warning.startswith(f"{name} grew for mine on n=1") for warning in found.warnings)
    assert pk.compare(*sides, fail_on={"wall", "memory"} - {cost})
    assert name.lower() in pk.compare(*sides, fail_on=cost).failures[0]
    assert pk.compare(*reversed(sides), fail_on=cost)


def test_a_slower_kernel_a_peer_and_a_fix_are_not_blamed_for_them():
    assert not pk.compare(sweep(), sweep(device=5100, wall=5150)).warnings
    assert pk.compare(sweep(status="wrong"), sweep(wall=5000, peak=9 * MIB), fail_on=["wall", "memory"])
    sides = [results(row(10, variant="own"), *sweep(peak=peak, role="peer").rows) for peak in (MIB, 9 * MIB)]
    assert pk.compare(*sides, fail_on="memory")
    assert "not measured" in pk.compare(sweep(peak=None), sweep(peak=None), fail_on="memory").headline


def test_the_report_says_when_wall_time_does_not_follow_the_speed_up():
    report = description(pk.compare(sweep(wall=1000), sweep(device=10, wall=910, peak=3 * MIB)))
    assert "In wall time, the speed-up is only 1.10× in 1 case. Peak memory grew in 1 case." in report
    assert "| faster | 1,000&nbsp;→&nbsp;910 | **1.00&nbsp;→&nbsp;3.00** |" in report
    assert "wall" not in pk.compare(sweep(), sweep(device=50, wall=100)).headline


def test_a_longer_wall_time_is_not_called_a_speed_up():
    def both(device, *walls):
        return results(*(sweep(device, wall, n=n).rows[0] for n, wall in enumerate(walls)))

    headline = pk.compare(both(100, 820, 1000), both(10, 1000, 910)).headline
    assert "In wall time, it is 1.22× slower in 1 case, and the speed-up is only 1.10× in 1 case." in headline


@pytest.mark.parametrize(
    ("after_us", "said"),
    [
        ([103], "It is 1.03× slower."),
        ([103, 50], "It is from 1.03× slower to 2.00× as fast (geometric mean 1.39× as fast)."),
        ([100.2], "The speed-up is 1.00×."),
    ],
)
def test_a_pass_that_is_a_little_slower_is_not_called_a_speed_up(after_us, said):
    before = results(*(row(100, n=n) for n in range(len(after_us))))
    comparison = pk.compare(before, results(*(row(us, n=n) for n, us in enumerate(after_us))))
    assert comparison.passed
    assert said in comparison.headline


@pytest.mark.slow
def test_the_command_fails_on_request_and_its_report_repeats_that(tmp_path):
    files = sweep().save(tmp_path / "old.json"), sweep(peak=100 * MIB).save(tmp_path / "new.json")
    assert perfkit("compare", *files).exit_code == 0
    assert (
        perfkit("compare", *files, "--fail-on", "wall", "--fail-on", "memory", "--out", tmp_path).exit_code
        == 1
    )
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "**Failed:** of 1 case, 1 larger in peak memory." in report
    assert "--fail-on wall --fail-on memory" in report


def test_unchanged_code_in_other_processes_gives_no_warning():
    runs = [[row for results in run for row in results.rows] for run in gate.read(DATA)]
    pairs = [
        pair for first, second in itertools.permutations(runs, 2) for pair in zip(first, second, strict=True)
    ]
    assert pairs
    assert not any(growth(*pair) for pair in pairs)


def test_three_small_slowdowns_pass_one_by_one_and_fail_against_a_pinned_baseline():
    commits = [results(row(100 * 1.04**step)) for step in range(4)]
    assert all(pk.compare(*pair) for pair in itertools.pairwise(commits))
    assert [pk.compare(commits[0], later).passed for later in commits[1:]] == [True, False, False]
