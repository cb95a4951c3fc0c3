"""What tables, figures and reports show of the limit and of throughput, for made-up rows."""

import math

import pytest

import perfkit as pk
from perfkit.device import Limits, Traffic
from perfkit.device.limits import MIXES
from perfkit.report.chart import Chart
from perfkit.report.roofline import plot_roofline
from tests import synthetic

LIMITS = Limits(
    gpu="A GPU",
    total_bytes=[10**6],
    stream_us={mix: [1.0] for mix in MIXES},
    tflops={"float32": 50.0, "float8": 1000.0},
)
WORK = {"forward": Traffic(6_000_000, 2_000_000, 40_000_000), "backward": Traffic(8_000_000, 4_000_000)}


def row(*us, **fields):
    return synthetic.row(*us, **{"limit_us": {"forward": 8, "backward": 12}, "traffic": WORK} | fields)


def sweep(*rows):
    return synthetic.results(*rows, limits=LIMITS)


def report(results, folder):
    return (results.export(folder) / "report.md").read_text()


def test_rates_are_of_the_least_work_and_reach_the_tables_and_the_report(tmp_path):
    results = sweep(row(40, 60, variant="old"), row(10, 30), row(10, 30, variant="bad", status="wrong"))
    lines = results.df.set_index(["variant", "phase"])
    assert lines.gb_per_s["mine"].tolist() == pytest.approx([800, 400, 500])
    assert lines.tflop_per_s["mine"].tolist() == pytest.approx([4, math.nan, 1], nan_ok=True)
    assert lines.loc["bad", ["gb_per_s", "tflop_per_s"]].isna().all(axis=None)
    for shown in (repr(results), report(results.about("mine"), tmp_path)):
        assert all(word in shown for word in ("GB/s", "TFLOP/s", "MiB"))
    assert "| backward | 400 |" in report(results.about("mine"), tmp_path)


def test_a_printed_table_stays_narrow():
    rows = row(4000, 6000, variant="v6 fused backward"), row(10, 30, variant="torch.compile", role="peer")
    table = repr(sweep(*rows)).split("\n\n")[1]
    assert max(map(len, table.splitlines())) <= 130


@pytest.mark.slow
def test_a_limit_that_a_peer_beats_gives_no_share_anywhere(tmp_path):
    rows = row(16, 24, calls=2), row(4, 24, variant="cudnn", role="peer", calls=2), row(16, 24, n=2, calls=1)
    results = pk.load(sweep(*rows).save(tmp_path / "saved.json"))
    mine = results.df.query("variant == 'mine'")
    assert mine.no_limit.tolist() == ["beaten", "", "beaten", "", "", ""]
    for column in ("share_of_limit", "limit_us", "gb_per_s"):
        assert mine[column].isna().tolist() == [True, False, True, False, False, False]
    assert results.weighted.share_of_limit.isna().all()
    beaten = results.select("n=1")
    for shown in (repr(beaten), report(beaten, tmp_path / "report")):
        assert "cudnn beat the forward estimate" in shown
        assert "beaten" in shown
        assert "50%" not in shown
    assert "of the limit" not in beaten.plot().get_suptitle()
    assert "limit" not in plot_roofline(Chart(beaten)).get_suptitle().split("needs")[0]


@pytest.mark.parametrize("other", [row(7.7, 12, variant="b"), row(1, 1, variant="b", status="wrong")])
def test_noise_or_a_wrong_variant_does_not_beat_a_limit(other):
    results = sweep(row(16, 24), other)
    assert results.summary("mine").share_of_limit.tolist() == [0.5]
    assert "No limit" not in results.provenance


@pytest.mark.parametrize(
    ("fields", "word", "reason"),
    [
        ({"limit_us": {"forward": 0}, "traffic": {}}, "no work", "no work was found"),
        ({"limit_us": {}}, "unknown", "rate of matrix products"),
        ({"limit_us": {}, "traffic": {}}, "unknown", "could not be counted"),
    ],
)
def test_a_limit_that_is_zero_or_unknown_says_so(fields, word, reason):
    results = sweep(row(16, **fields))
    assert results.df.share_of_limit.isna().all()
    assert reason in results.provenance
    assert word in repr(results).split("\n\n")[1]


def test_a_guess_is_noted():
    assert "It is a guess." in repr(sweep(row(16, 24, limit_notes=["It is a guess."])))


@pytest.mark.slow
def test_the_roof_over_float8_products_is_their_own_rate():
    work = {"forward": Traffic(10**6, 0, 10**6, {"float8_e4m3fn": 10**6})}
    (axes,) = plot_roofline(Chart(sweep(row(2, limit_us={"forward": 1}, traffic=work)))).axes
    assert max(max(line.get_ydata()) for line in axes.lines) == pytest.approx(1000)


def test_a_profile_gives_no_share_to_an_op_that_beats_its_limit():
    entries = [
        {"op": op, "device": "cuda", "calls": 1, "us": us, "limit_us": 10}
        for op, us in [("mm", 20), ("relu", 5)]
    ]
    profile = pk.Profile(model="m", environment=sweep().environment, method="", wall_us=25, entries=entries)
    assert profile.df.of_limit.tolist() == pytest.approx([0.5, math.nan], nan_ok=True)
    assert "No limit is shown for relu" in repr(profile)
