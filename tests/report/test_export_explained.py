"""The figure of an explanation, and a report's section on why. The explanations were recorded on an H100."""

import dataclasses

import pytest
from matplotlib.text import Text

import perfkit as pk
from perfkit.device import describe
from perfkit.report import plot_explanations
from tests.explain.test_findings import saved
from tests.synthetic import results, row

pytestmark = pytest.mark.slow

SLOW, MENDED = saved("unpadded_tile"), saved("unpadded_tile_mended")


def words(figure):
    """All that it says, after a check that it can be drawn."""
    figure._repr_png_()
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def explained(*passes, **fields):
    explanations = dict(zip(("forward", "backward"), passes, strict=False))
    timings = {phase: explanation.timing for phase, explanation in explanations.items()}
    return row(**fields | {"timings": timings, "explanations": explanations})


def section(found, folder):
    report = (found.export(folder) / "report.md").read_text()
    return report.partition("### Why\n")[2].partition("\n### ")[0].partition("<details>")[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tiny_launches", ["192 launches", "GPU idles for host", "The profiler adds a few µs"]),
        ("item_in_a_loop", ["host waits for GPU", "copy or memset", "return"]),
        ("one_address", ["Found: atomics", "slowest kernel (total_by_warp)", "tensor cores", "DRAM"]),
    ],
)
def test_a_figure_names_what_it_draws(name, expected):
    said = words(saved(name).plot())
    assert [phrase for phrase in expected if phrase not in said] == []


def test_two_versions_have_one_scale():
    figure = SLOW.beside(MENDED, ("_$a$", "$b$")).plot()
    assert "No longer found: bank conflicts" in words(figure)
    assert figure.axes[0].get_xlim() == figure.axes[1].get_xlim()
    assert len(figure.axes[2].get_legend().get_texts()) == 2


def test_streams_get_lanes_and_their_idle_time_counts_once():
    first = SLOW.trace.launches[0]
    launches = tuple(dataclasses.replace(first, stream=stream) for stream in range(9))
    many = SLOW.model_copy(update={"trace": dataclasses.replace(SLOW.trace, launches=launches)})
    labels = [label.get_text() for label in many.plot().axes[0].get_yticklabels()]
    assert labels == ["host", *(f"GPU, stream {stream}" for stream in range(5)), "4 more streams"]
    idle = [version.plot().axes[0].get_title("left").partition(",")[2] for version in (SLOW, many)]
    assert idle[0] == idle[1]


def test_versions_that_cannot_be_compared_are_drawn_with_no_ratio():
    nothing = pk.Explanation(environment=describe(pk.device.default_device("cpu")))
    elsewhere = MENDED.model_copy(update={"environment": MENDED.environment.model_copy(update={"gpu": "B"})})
    assert "Nothing was explained" in words(nothing.plot())
    assert "Nothing was explained on one side" in words(nothing.beside(SLOW).plot())
    said = words(SLOW.beside(elsewhere).plot())
    assert "after on B" in said
    assert "×" not in said
    with pytest.raises(ValueError, match="one or two"):
        plot_explanations({})


def test_a_gain_that_the_host_hides_is_told_with_its_wall_time():
    hidden = dataclasses.replace(MENDED.timing, wall_us=SLOW.timing.wall_us)
    both = SLOW.beside(MENDED.model_copy(update={"timing": hidden}))
    assert "as fast as before on the GPU, and about as fast as it in wall time" in both.headline


def test_a_call_that_only_copies_can_be_compared():
    copy = dataclasses.replace(MENDED.trace.launches[0], name="Memcpy DtoD", kind="copy")
    trace = dataclasses.replace(MENDED.trace, launches=(copy,))
    both = SLOW.beside(MENDED.model_copy(update={"trace": trace, "kernels": []}))
    assert "as fast as before" in words(both.plot())
    assert "GPU time" in str(both)


def test_a_report_explains_the_pass_that_changed_most(tmp_path):
    rows = [explained(MENDED, MENDED, n=1, variant=name) for name in ("old", "new")]
    rows += [explained(SLOW, SLOW, n=2, variant="old"), explained(SLOW, MENDED, n=2, variant="new")]
    why = section(results(*rows), tmp_path)
    assert "The backward pass of `n=2` in float32" in why
    assert "× as fast as old on the GPU" in why
    assert "\n| bank conflicts |" in why
    assert "\n\n- old: Bank conflicts in" in why
    assert "from hardware counters" in why
    assert (tmp_path / "why.png").exists()
    assert "explain=True" in (tmp_path / "report.md").read_text()
    assert pk.load(tmp_path).explain(case="n=2").findings == SLOW.findings

    assert section(results(row(5, variant="old"), row(4, variant="new")), tmp_path) == ""
    assert not (tmp_path / "why.png").exists()


def test_a_comparison_of_two_files_explains_a_regression(tmp_path):
    why = section(pk.compare(results(explained(MENDED)), results(explained(SLOW))), tmp_path)
    assert "slower than mine before" in why
    assert "- mine after: Bank conflicts" in why
    why = section(pk.compare(results(row(5)), results(explained(SLOW))), tmp_path)
    assert "mine before has no explanation" in why
    assert "|" not in why


@pytest.mark.parametrize("status", ["wrong", "unchecked"])
def test_a_variant_that_is_not_right_is_credited_with_nothing(status, tmp_path):
    rows = explained(SLOW, variant="old"), explained(MENDED, variant="new", status=status)
    why = section(results(*rows), tmp_path)
    assert f"new is {status}, so it is credited with nothing" in why
    for said in (why, (tmp_path / "why.svg").read_text()):
        assert "as fast as" not in said
        assert "No longer found" not in said
    assert "|" not in why


def test_names_stay_text_and_paths_stay_private(tmp_path):
    noted = SLOW.model_copy(update={"notes": ["It failed in /home/ada/work/op.py" + " very" * 50_000]})
    rows = [
        explained(noted, variant="@octocat|<b>", label="#12"),
        explained(MENDED, variant="x" * 70, label="#12"),
    ]
    why = section(results(*rows), tmp_path)
    assert len(why) < 4000
    outside_code = "".join(why.split("`")[::2])
    assert [mark for mark in ("@", "<b>", "#12") if mark in outside_code] == []
    assert "/home/ada" not in why + (tmp_path / "results.json").read_text()
