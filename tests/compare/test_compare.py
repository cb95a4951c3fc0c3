"""The gate: verdicts, what fails, and what is called out."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from benchmarks import gate
from perfkit.sweep.request import plan
from tests.synthetic import results, row, timing

LERP = Path(__file__).parents[2] / "data" / "lerp"


def judged(before, after, **options):
    return pk.compare(results(before), results(after), **options)


def verdict(comparison):
    return comparison.df.case_verdict.iloc[0]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (100, 104.9, "same"),
        (100, 105.2, "slower"),
        (100, 94, "faster"),
        (5, 5.5, "slower"),
        (1.73, 1.89, "inconclusive"),  # tiny kernels move this far with no change
        (1.73, 2.3, "slower"),
        ([1e6], [1.1e6], "slower"),  # a very slow kernel gets one sample
        ([1e6], [1.001e6], "same"),
        ([80, 90, 100, 110, 120], [90, 100, 110, 120, 130], "inconclusive"),
        ([80, 90, 100, 110, 120], [80, 90, 100, 110, 120], "inconclusive"),
        ([80, 90, 100, 110, 120], [280, 290, 300, 310, 320], "slower"),
        (100, [110, 110, 110.1, 110.2, 900], "slower"),  # one stray sample hides nothing
        (100, [100, 100, 100.1, 100.2, 900], "same"),
    ],
)
def test_a_time_is_judged_with_its_noise(before, after, expected):
    comparison = judged(row(before), row(after))
    assert verdict(comparison) == expected
    assert comparison.passed == bool(comparison) == (expected != "slower")


def test_only_a_pass_that_launches_nothing_takes_no_time():
    idle = row(timings={"forward": replace(timing([0.0]), kernels=())})
    found = [verdict(judged(*sides)) for sides in ((idle, idle), (idle, row(2)), (row(2), idle))]
    assert found == ["same", "slower", "faster"]
    assert judged(row(2), row([2, 0, 2]))  # a function may launch nothing in one repeat
    for zeros in (row(0), row([0.0])):
        for comparison in (judged(row(2), zeros), judged(zeros, row(2)), pk.compare(results(zeros))):
            assert not comparison
            assert "damaged at rows.0.timings.forward" in comparison.headline


@pytest.mark.parametrize("cause", ["throttled by its power cap", "busy with other work"])
@pytest.mark.parametrize(
    ("disturbed_us", "quiet_us", "as_after", "as_before"),
    [
        (20, 10, "inconclusive", "inconclusive"),
        (10, 20, "faster", "slower"),  # it would have been shorter still
        (1000, 10, "slower", "faster"),  # too far for a clock to explain
    ],
)
def test_a_disturbed_gpu_makes_inconclusive_what_it_explains(
    cause, disturbed_us, quiet_us, as_after, as_before
):
    disturbed = row(timings={"forward": replace(timing(disturbed_us), warnings=(f"The GPU is {cause}.",))})
    comparison = judged(row(quiet_us), disturbed)
    assert [verdict(comparison), verdict(judged(disturbed, row(quiet_us)))] == [as_after, as_before]
    assert f"after: The GPU is {cause}" in comparison.warnings[0]
    assert "throttled or busy" in comparison.headline


@given(st.floats(0.5, 1e6), st.floats(0.3, 3))
def test_swapping_the_sides_swaps_faster_and_slower(us, factor):
    one, other = row(us), row(us * factor)
    opposite = {"faster": "slower", "slower": "faster"}
    found = verdict(judged(one, other))
    assert verdict(judged(other, one)) == opposite.get(found, found)


def test_simulated_processes_give_no_false_alarm_and_no_miss():
    draw = random.Random(0)

    def measured(us):
        middle = us + draw.uniform(-0.5, 0.5) * max(0.015 * us, 0.07)
        return [draw.gauss(middle, 0.005 * us) for _ in range(5)]

    def sweep(sizes, factor=1.0):
        return results(*(row(measured(us * factor), n=n) for n, us in enumerate(sizes)))

    sizes = [5, 8, 20, 300] * 100
    assert pk.compare(sweep([1.2, 2] * 100 + sizes), sweep([1.2, 2] * 100 + sizes)).passed
    assert set(pk.compare(sweep(sizes), sweep(sizes, 1.1)).df.verdict) == {"slower"}


def test_no_gain_hides_a_regression():
    before = results(row(100, 100, n=1), row(10, 1000, n=2), row(10, 10, n=3))
    comparison = pk.compare(before, results(row(1, 1, n=1), row(11, 10, n=2), row(20, 10, n=3)))
    assert comparison.headline == "Failed: of 3 cases, 2 slower, 1 faster."
    assert list(comparison.df.case.unique()) == ["n=3", "n=2", "n=1"]
    assert list(comparison.df.query("case == 'n=2'").verdict) == ["slower", "faster", "faster"]
    for shown in (repr(comparison), comparison._repr_html_()):
        assert "n=2, float32: mine is slower: forward went from 10.00 to 11.00 µs (+10.0%)." in shown


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (row(1, 1, status="wrong", message="It is off."), "wrong"),
        (row(status="crashed"), "crashed"),
        (row(status="skipped"), "missing"),
        (row(status="not recorded"), "missing"),
        (row(), "missing"),  # checked in the emulator, and not timed
        (row(1), "missing"),  # the backward is gone
        (row(10, 10, n=2), "missing"),
        (row(10, 10, dtype="float16"), "missing"),
        (row(10, 10, variant="renamed"), "missing"),
    ],
)
def test_a_missing_or_wrong_case_fails_and_is_credited_with_nothing(after, expected):
    comparison = judged(row(10, 10), after)
    assert not comparison.passed
    assert verdict(comparison) == expected
    assert comparison.df.speedup.isna().all()


def test_a_new_or_repaired_case_passes_and_one_that_is_still_wrong_does_not():
    assert pk.compare(results(row(10)), results(row(10), row(99, n=2))).passed
    assert judged(row(status="crashed"), row(10)).passed
    wrong = row(10, status="wrong")
    assert judged(wrong, row(10)).passed
    assert "before, too" in judged(wrong, wrong).failures[0]


def test_what_was_wrong_before_is_no_yardstick():
    wrong = row(1, status="wrong", errors={"output": 0.0}, variant="old")
    mended = row(10, errors={"output": 1e-3}, error_over_budget=0.9, variant="new")
    commits = judged(wrong.model_copy(update={"variant": "new"}), mended)
    assert commits.headline.startswith("Passed: of 1 case, 1 fixed. It was wrong before in 1 case.")
    ladder = pk.compare(results(wrong, mended))
    assert ladder.headline.startswith(
        "Passed: of 1 case, 1 fixed. new is right in 1 case where old was wrong."
    )
    assert commits.passed
    assert ladder.passed
    assert "slower" not in set(commits.df.verdict)


@pytest.mark.slow
@pytest.mark.parametrize("finished", range(6))
def test_a_cancelled_sweep_is_unfinished_and_nothing_is_missing(finished):
    op = pk.Op(
        "neg",
        inputs=lambda n, dtype, device: (torch.ones(n, dtype=dtype),),
        reference=torch.neg,
        variants={"first": torch.neg, "mine": torch.negative},
        cases=[{"n": n} for n in (1, 2, 3)],
    )
    with pk.emulate():
        whole, run = pk.sweep(op, progress=False), plan(op)
        steps = run.steps()
        for _ in range(finished):
            next(steps)
        steps.close()
    part = run.results()
    for found in (part, pk.compare(part), pk.compare(whole, part), pk.compare(part, whole)):
        assert not found
        assert repr(found).startswith("Unfinished: ")
        assert "missing" not in repr(found)


@pytest.mark.parametrize("status", ["skipped", "not recorded"])
def test_a_subject_that_did_not_run_does_not_pass(status):
    old, absent = row(10, variant="old"), row(status=status)
    for comparison in (
        pk.compare(results(old, absent)),
        pk.compare(results(old, absent), results(old, absent)),
    ):
        assert not comparison
        assert comparison.headline.startswith(f"Not run: mine is {status} in every case")
    partly = pk.compare(results(old, absent, row(10, n=2, variant="old"), row(5, n=2)))
    assert not partly
    assert partly.headline == "Not run in full: of 2 cases, 1 not run, 1 faster."


def test_the_variant_that_lacks_a_row_is_the_one_that_is_named():
    sweep = results(row(10, variant="old"), row(5), row(10, n=2, variant="old"))
    assert pk.compare(sweep).failures == ["n=2, float32: mine was not run: these results have no row for it."]


def test_results_with_no_value_to_compare_do_not_pass():
    comparison = pk.compare(results(row(5, cause="nothing tested")))
    assert not comparison
    assert comparison.headline.startswith("Nothing was tested: ")


def test_a_subject_that_is_only_checked_passes_beside_a_timed_baseline():
    comparison = pk.compare(results(row(10, variant="old"), row()))
    assert comparison.headline == "Passed: of 1 case, 1 right. It was not timed."


@pytest.mark.slow
def test_a_large_sweep_prints_short_with_its_failures_first():
    sweep = results(*(row(5, 5, n=n, status="wrong" if n == 1500 else "ok") for n in range(2000)))
    for shown in (repr(sweep), sweep._repr_html_()):
        assert len(shown) < 30_000
        assert (
            shown.index(sweep.headline)
            < shown.index("24 of 2,000")
            < shown.index("n=1500")
            < shown.index("n=0 ")
        )


def test_cases_match_whatever_the_order_of_keys_and_the_label():
    assert verdict(judged(row(9, case={"a": 1, "b": 2}), row(9, case={"b": 2, "a": 1}, label="x"))) == "same"


def test_a_peer_is_shown_and_fails_nothing_unless_it_is_the_subject():
    old, new = (row(us, variant="torch", role="peer") for us in (10, 20))
    comparison = pk.compare(results(row(10), old), results(row(10), new))
    assert comparison.passed
    assert comparison.headline.endswith("Peers, which do not count, fail in 1.")
    assert "slower (peer)" in repr(comparison)
    assert not judged(old, new).passed
    assert not pk.compare(comparison.before, comparison.after, variants=("torch", "torch")).passed


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ((0.1, 1e-7), (0.1, 1e-7), True),
        ((0.1, 1e-7), (0.6, 6e-7), False),
        ((0.3, 1e-7), (0.3, 5e-6), False),  # another tensor has the largest share of the budget
        ((0.01, 2e-8), (0.06, 1.2e-7), True),  # a short sum in another order
        ((0.0, 0.0), (0.3, 3e-8), True),  # from exact to one rounding
        ((0.1, None), (0.6, None), False),  # files with no error for each tensor
        ((0.1, None), (0.12, 1e-7), True),
    ],
)
def test_a_loss_of_accuracy_fails(before, after, passes):
    sides = [
        row(10, error_over_budget=share, errors={} if e is None else {"out": e})
        for share, e in (before, after)
    ]
    assert judged(*sides).passed == passes


def test_a_really_less_accurate_variant_fails_even_in_the_emulator():
    op = pk.Op(
        "scale",
        inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype),),
        reference=lambda x: x * 1.1,
        variants={"good": lambda x: x * 1.1, "again": lambda x: 1.1 * x, "rough": lambda x: x * 1.100001},
        cases=[{"n": 1000}],
        budget=100,
    )
    with pk.emulate():
        sweep = pk.sweep(op, progress=False)
    assert sweep.passed
    assert "rough is less accurate: the error of output" in pk.compare(sweep).failures[0]
    assert pk.compare(sweep, variants=("good", "again")).headline == (
        "Passed: of 1 case, 1 right. Nothing was timed."
    )


@pytest.mark.parametrize(("half_us", "passes"), [(6, True), (9.95, False), (12, False), (None, False)])
def test_the_float16_option(half_us, passes):
    rows = [row(10), row(30, n=2, dtype="float64"), *([row(half_us, dtype="float16")] if half_us else [])]
    assert pk.compare(results(*rows), results(*rows)).passed
    assert pk.compare(results(*rows), results(*rows), float16=True).passed == passes


@pytest.mark.parametrize(
    ("after", "what"),
    [
        (results(row(10), gpu="Another GPU"), "GPUs"),
        (results(row(10), cache="warm"), "cache modes"),
        (results(row(10, method="events")), "timers"),
        (results(row(10), budget_override="4× for every tensor"), "error budgets"),
    ],
)
def test_unlike_conditions_are_in_the_verdict_line(after, what):
    comparison = pk.compare(results(row(10)), after)
    assert comparison.headline.endswith(f"different {what}.")
    assert comparison.warnings[0].startswith(f"Different {what}")


def test_other_differences_are_listed():
    comparison = pk.compare(results(row(10)), results(row(10.1), torch="2.12"))
    assert comparison.differences.values.tolist() == [["torch", "2.11", "2.12"]]
    assert comparison.warnings == []
    assert "torch from 2.11 to 2.12" in repr(comparison)


def test_wall_times_need_a_large_change():
    old, little, much = (row(us, method="wall") for us in (100, 115, 200))
    assert [verdict(judged(old, new)) for new in (little, much)] == ["inconclusive", "slower"]
    assert "wall times on the CPU" in judged(old, little).warnings[0]


def test_no_evidence_does_not_pass_for_no_regression(tmp_path):
    assert not pk.compare(results(), results())
    assert not judged(row(status="skipped"), row(status="skipped"))
    assert "the very same measurements" in pk.compare(LERP, LERP / "results.json").warnings[0]
    stale = pk.load(LERP).model_copy(update={"stale": True}).save(tmp_path / "stale.json")
    assert "Measure it on a GPU" in pk.compare(LERP, stale).headline


def test_two_variants_of_the_recorded_ladder():
    sweep = pk.load(LERP).select("the model's case")
    first, *_, last = sweep.df.query("role == 'variant'").variant.unique()
    assert set(pk.compare(sweep).df.verdict) == {"faster"}
    assert set(pk.compare(sweep, variants=(last, first)).df.verdict) == {"slower"}


def test_a_whole_sweep_fails_for_any_wrong_variant():
    sweep = results(row(30, variant="a"), row(20, variant="b", status="wrong"), row(10, variant="c"))
    assert "b is wrong" in pk.compare(sweep).failures[0]
    assert pk.compare(sweep, variants=("a", "c")).passed


def test_bad_input_is_named():
    sweep = results(row(10))
    with pytest.raises(TypeError, match="not a DataFrame"):
        pk.compare(sweep.df, sweep)
    with pytest.raises(ValueError, match="two names"):
        pk.compare(sweep, variants="ab")
    with pytest.raises(ValueError, match="two rows for mine"):
        pk.compare(sweep, results(row(20), row(10)))


def test_the_benchmark_counts_false_alarms_and_misses():
    def process(us, slowed_us):
        return [results(row(us, variant=gate.AS_IS), row(slowed_us, variant=gate.SLOWED))]

    scores = gate.scores([process(10, 11), process(10, 11), process(11, 12.1)])
    assert "2 false alarms and 0 inconclusive in 6 comparisons" in scores
    assert "2 missed in 6 comparisons" in scores


def test_the_verdict_says_when_the_failures_are_not_the_last_variants():
    sweep = results(row(10, variant="old"), row(7, variant="mid", status="wrong"), row(5, variant="new"))
    assert pk.compare(sweep).headline.endswith("1 faster. The failures are in mid, not in new.")
    assert sweep.headline == "Failed: mid is wrong on 1 of 1 case. new is right on 1 of 1 case."
    chosen = pk.compare(sweep.about("new"))
    assert chosen.passed
    assert "Not judged here, but wrong or crashed: mid." in chosen.headline
    sweep = results(row(10, variant="old"), row(5, variant="new", status="wrong"))
    assert pk.compare(sweep).headline == "Failed: of 1 case, 1 wrong."


def test_the_last_variant_of_sparse_results_is_the_one_that_none_follows():
    times = {"v0": 40, "v1": 20, "v2": 10}
    measured = {1: ["v0", "v2"], 2: ["v0", "v1"], 3: ["v1", "v2"]}
    peer = row(20, variant="torch", role="peer")
    rows = [row(times[name], n=n, variant=name) for n, names in measured.items() for name in names]
    sparse = results(*rows, peer)
    assert list(sparse.summary().device_us) == [10, 10]
    assert pk.compare(sparse).variants == ("v0", "v2")
    assert sparse.plot().get_suptitle().startswith("v2 has 2.00× the speed of torch")


def test_a_long_failure_is_shown_as_whole_sentences():
    message = " ".join(f"grad {n} is {n} times its budget." for n in range(50))
    comparison = pk.compare(results(row(5, status="wrong", message=message)))
    for shown in (repr(comparison), comparison._repr_html_()):
        assert "times its budget. More is in the export." in shown
        assert "…" not in shown
