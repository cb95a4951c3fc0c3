"""Exports: what the report says, what it must not say, and what happens to the folder."""

import csv
import dataclasses
import re
import socket
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

import perfkit as pk
from perfkit.ops import deform_conv, expand_as, lerp
from perfkit.report import export_figure
from perfkit.report.description import description
from perfkit.results.private import publishable
from tests.synthetic import results, row
from tools import sample_report as sample

FIXTURE = Path(__file__).parents[1] / "fixtures" / "results-v1.json"
FILES = {"report.md", "results.json", "results.csv", "comparison.csv"}
FILES |= {f"{name}.{kind}" for name in ("times", "speedups") for kind in ("png", "svg")}
HOSTILE = "=1|<b>$\\frac$ @me `x` ``` #1 *a* [l](u) :tada: \\| \x07"


def read(folder):
    return (folder / "report.md").read_text(encoding="utf-8")


def listed(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def blocks(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)


@pytest.mark.slow
def test_an_export_of_real_results_is_whole(tmp_path):
    sweep = pk.load(FIXTURE)
    folder = sweep.export(tmp_path / "new" / "pr")
    assert listed(folder) == FILES
    assert pk.load(folder) == sweep
    assert (folder / "times.png").read_bytes().startswith(b"\x89PNG")
    report = read(folder)
    assert report.splitlines()[2].startswith("**Passed:**")
    for part in ("| backward |", "| total |", "█", "share of the limit", "Accuracy", "<summary>Kernel lists"):
        assert part in report
    assert "Recorded on NVIDIA H100" in report
    assert "![" not in report


@pytest.mark.slow
def test_the_sample_report_is_what_the_recorded_data_gives():
    assert sample.report() == sample.PAGE.read_text(encoding="utf-8"), "Run: python -m tools.sample_report"


def test_the_numbers_in_a_report():
    peer = row(4, 4, variant="torch", role="peer")
    new = row(5, 11, limit_us={"forward": 4, "backward": 4}, errors={"output": 2e-8, "grad x": 3e-8})
    report = description(pk.compare(results(row(10, 10)), results(new, row(4, 4, dtype="float16"), peer)))
    assert "| forward | 10.0 | 5.00 | 2.00× | `█████░░░░░` | faster |" in report
    assert "| backward | 10.0 | 11.0 | 0.909× | `█████████+` | **slower** |" in report
    assert "| 16.0 | `torch` | 8.00 | 0.500× | 8.00 | `█████░░░░░`&nbsp;50% |" in report
    assert "3.0e-08 (grad x)" in report
    assert "| 16.0 | 8.00 | 2.00× | `█████░░░░░` | faster |" in report  # float16 against float32


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "slower", "padding"), [(2000, 1, 0), (1000, 1000, 0), (40, 40, 10_000)])
def test_any_sweep_fits_with_its_worst_regression_first(cases, slower, padding):
    def sweep(times):
        names = {"variant": "v" + "|`" * padding, "kernel": "k" * padding}
        return results(
            *(row(us, 10, n=n, label=f"case {n} " + "x" * padding, **names) for n, us in enumerate(times))
        )

    times = [1] * (cases - slower) + [12 + n for n in range(slower)]
    report = description(pk.compare(sweep([10] * cases), sweep(times)))
    assert len(report) <= 65_536
    assert re.search(r"case (\d+)", report)[1] == str(cases - 1)
    assert f"{slower:,} slower" in report.splitlines()[2]
    shown = report.partition("### Time")[2].partition("###")[0]
    left_out = re.search(rf"Left out to fit: the last ([\d,]+) of {cases:,}", shown)
    assert shown.count("| total |") + (int(left_out[1].replace(",", "")) if left_out else 0) == cases
    assert report.count("<details>") == report.count("</details>") == 2
    assert "perfkit compare before after" in report


def named(name):
    fields = {"label": name, "case": {name: name}, "kernel": name, "message": name, "errors": {name: 1e-8}}
    rows = [row(10, 10, variant="old", **fields), row(20, 10, variant=name, **fields)]
    rows += [row(1, variant=name, status="wrong", dtype="float16", **fields)]
    return results(*rows, op=name, gpu=name, budget_override=name)


@pytest.mark.slow
@given(st.text("|<>$@`=\\*_[]()!#~&:;-+.1a \n", min_size=1, max_size=12).map(lambda name: name + "z"))
@example(HOSTILE)
@example("1. www.example.com GH-1")
@example("</details><!--")
def test_any_name_stays_text_in_markdown(name):
    plain, odd = (blocks(description(pk.compare(named(text)))) for text in ("z", name))
    assert [token.type for token in odd] == [token.type for token in plain]
    inline = [child for token in odd for child in token.children or ()]
    assert {child.type for child in inline} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
        "html_inline",
    }
    assert {child.content for child in inline if child.type == "html_inline"} <= {"<br>"}
    assert not [
        child for child in inline if child.type == "text" and re.search(r"[$@#`]|www\.|:\w+:", child.content)
    ]
    cells = ["".join(child.content for child in token.children) for token in odd if token.children]
    assert f"{' '.join(name.replace(chr(7), '').split())}, float32" in cells


@pytest.mark.slow
def test_a_hostile_name_stays_text_in_figures_csv_and_notebooks(tmp_path):
    sweep = named(HOSTILE)
    sweep.export(tmp_path)
    for name in ("results.csv", "comparison.csv"):
        with (tmp_path / name).open(newline="", encoding="utf-8") as file:
            cells = [cell for line in csv.reader(file) for cell in line]
        assert f"'{HOSTILE}" in cells
        assert not [cell for cell in cells if cell.startswith("=")]
    for name in ("times.svg", "speedups.svg"):  # as a formula, the name is an error
        assert ElementTree.parse(tmp_path / name).getroot().tag.endswith("svg")
    assert pk.load(tmp_path) == sweep
    assert "<b>$" not in pk.compare(sweep)._repr_html_()


@pytest.mark.slow
def test_nothing_of_this_machine_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpubox7.example")
    monkeypatch.setenv("USER", "mallory")
    kept = "read/write 1/2 a / b </b> https://example.org/docs/x"
    message = "mallory@gpubox7: '/srv/secret/k.cu(3)' -I/srv/secret file:///srv/secret/x at:/home/j.secret "
    message += f"</srv/secret> \\n/home/secret/x {kept}"
    rows = [row(10, case={"file": f"/srv/secret{n}/x.pt"}, kernel="/srv/secret/k") for n in (1, 2)]
    sweep = results(*rows, row(status="crashed", message=message))
    pk.compare(sweep, sweep).export(tmp_path)
    for path in tmp_path.iterdir():
        assert not re.search(rb"secret|mallory|gpubox7|" + re.escape(bytes(tmp_path)), path.read_bytes()), (
            path
        )
    exported = pk.load(tmp_path)
    assert "/k.cu(3)" in exported.rows[2].message
    assert exported.rows[2].message.endswith(kept)
    assert list(pk.compare(exported, sweep).df.query("phase == 'total'").verdict) == [
        "crashed",
        "same",
        "same",
    ]
    assert "put yours back" in read(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["/Users/Jo Secret/k.cu", "/srv/my top secret/secret/k.cu", "/srv/a secret/b secret/k.cu"]
)
def test_a_path_with_spaces_is_taken_out_whole(tmp_path, path):
    sweep = results(row(status="crashed", message=f"No {path} for read/write"))
    (exported,) = pk.load(sweep.export(tmp_path)).rows
    assert re.fullmatch(r"No \[path-\w+\]/k.cu for read/write", exported.message)


@pytest.mark.parametrize(
    ("quoted", "left"),
    [
        ("'/Users/Jo Secret'", "'TAG'"),
        ("'/Users/Jo A. Secret'", "'TAG'"),
        ('"/srv/my top secret (old)/secret\'s data"', '"TAG"'),
        ("`/srv/a secret/secret notes.txt`", "`TAG/notes.txt`"),
        ("'/srv/secret/k.cu is missing'", "'TAG/k.cu is missing'"),
    ],
)
def test_a_path_in_quotes_is_taken_out_up_to_the_closing_one(quoted, left):
    sweep = results(row(status="crashed", message=f"No such directory: {quoted} for 'read/write'"))
    (public,) = publishable(sweep).rows
    assert re.sub(r"\[path-\w+\]", "TAG", public.message) == f"No such directory: {left} for 'read/write'"


def test_a_long_failure_is_cut_between_sentences():
    message = " ".join(f"grad {n} is {n} times its budget." for n in range(50))
    report = description(pk.compare(results(row(5, status="wrong", message=message))))
    assert "times its budget. More is in results.json.\n" in report
    assert "…" not in report


@pytest.mark.slow
def test_a_second_export_replaces_the_first_and_keeps_all_that_is_the_users(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    pk.compare(results(row(10)), results(row(11))).export(tmp_path)
    assert "results-before.json" in listed(tmp_path)
    (tmp_path / "report.md").write_text("my edits")
    sweep = results(row(12, variant="old"), row(12))
    sweep.plot().export(tmp_path, "mine")
    with pytest.warns(UserWarning, match="report.old-1.md"):
        sweep.export(tmp_path)
    assert listed(tmp_path) == FILES | {"notes.txt", "report.old-1.md", "mine.png", "mine.svg"}
    assert (tmp_path / "report.old-1.md").read_text() == "my edits"
    assert pk.load(tmp_path) == sweep


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        [],
        [row(status="not recorded")],
        [row()],
        [row(0, 0), row(0, 0, variant="b")],
        [row(5, role="peer")],
        [row(5, status="wrong", error_over_budget=float("inf"), errors={"output": float("nan")})],
    ],
    ids=["empty", "not recorded", "untimed", "idle", "only a peer", "NaN"],
)
def test_sweeps_with_little_in_them_export_and_show(tmp_path, rows):
    comparison = pk.compare(results(*rows))
    assert comparison.headline in read(comparison.export(tmp_path)).replace("**", "")
    assert comparison.headline in repr(comparison)
    assert not re.search(r"\bnan\b", read(tmp_path))


def ladder(*sizes):
    times = {"v0": 40, "v1": 10, "v2": 20, "eager": 30, "compiled": 5}
    roles = {name: "variant" if name.startswith("v") else "peer" for name in times}
    return results(
        *(row(us, n=n, variant=name, role=roles[name]) for n in sizes for name, us in times.items())
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "subject", "against", "peer"),
    [
        ({}, "v2", "v0", "0.250× the speed of compiled"),
        ({"subject": "v1", "baseline": "v2"}, "v1", "v2", "0.500× the speed of compiled"),
        ({"subject": "v0"}, "v0", "eager", "0.125× the speed of compiled"),
        ({"subject": "compiled"}, "compiled", "v0", "6.00× the speed of eager"),
    ],
)
def test_every_view_is_about_the_same_variant_and_names_its_peer(tmp_path, choice, subject, against, peer):
    assert read(ladder(1).export(tmp_path, **choice)).startswith(f"## op: {subject} against {against}\n")
    for sweep in (pk.load(tmp_path), ladder(1, 2).about(**choice)):
        assert pk.compare(sweep).variants == (against, subject)
        assert sweep.summary().equals(sweep.summary(subject))
        assert sweep.plot().get_suptitle().startswith(f"{subject} ")
        assert peer in sweep.plot().get_suptitle()
        assert "vs best peer, compiled" in repr(sweep)


def test_a_note_reaches_the_report_and_both_captions():
    sweep = ladder(1).model_copy(update={"notes": ["A faster peer was left out."]})
    assert "> **Note:** A faster peer was left out." in description(pk.compare(sweep))
    for figure in (sweep.plot(), pk.compare(sweep).plot()):
        assert "A faster peer was left out." in figure.get_supxlabel()


def test_cases_that_are_not_recorded_are_left_out_and_counted():
    absent = [row(n=n, variant=name, status="not recorded") for n in range(100, 150) for name in ("v0", "v2")]
    sweep = results(*absent, *ladder(1, 2).rows).about("v2")
    comparison = pk.compare(sweep)
    assert comparison.headline.startswith("Passed: of 2 cases, 2 faster.")
    assert "not recorded: 50 more cases" in comparison.headline
    for shown in (description(comparison).partition("To run it again")[0], repr(comparison), repr(sweep)):
        assert not re.search(r"n=1\d\d|inconclusive", shown)
    for figure in (sweep.plot(), comparison.plot()):
        assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [
            "n=1, float32",
            "n=2, float32",
        ]


def test_a_stale_recording_is_not_reported_as_the_current_code(tmp_path):
    stale = ladder(1).model_copy(update={"stale": True})
    assert listed(stale.export(tmp_path)) == {"report.md", "results.json"}
    assert "**Not run:**" in read(tmp_path)
    assert "µs" not in read(tmp_path)
    for comparison in (pk.compare(tmp_path), pk.compare(stale, stale), pk.compare(ladder(1), stale)):
        assert not comparison
        assert comparison.df.empty
    assert stale.plot().get_suptitle().startswith("An earlier version")
    assert "Before is a stale" in pk.compare(stale, ladder(1)).warnings[-1]


@pytest.mark.slow
@pytest.mark.parametrize("names", [["mine"], ["old", "mine"]])
def test_results_with_no_times_give_a_report_on_correctness(tmp_path, names):
    sweep = results(*(row(n=n, variant=name) for n in (1, 2) for name in names), gpu=None, emulated=True)
    assert {name for name in listed(sweep.export(tmp_path)) if name.endswith("png")} == {"errors.png"}
    assert "**Passed:** of 2 cases, 2 right. Nothing was timed." in read(tmp_path)
    assert re.findall("### (.*)", read(tmp_path)) == ["Accuracy", "To run it again"]
    assert not re.search("inconclusive|µs", read(tmp_path))


def test_a_wrong_case_is_drawn_and_reported_with_its_error():
    comparison = pk.compare(results(row(5)), results(row(5, status="wrong", error_over_budget=580.0)))
    assert "| 580 |" in description(comparison)
    assert any(580 in line.get_xdata() for line in comparison.plot().axes[0].lines)


def test_characters_that_the_font_lacks_bring_no_warning(monkeypatch, caplog):
    # Of matplotlib's own fonts, only STIX has the first label, and none has the second.
    own = [font for font in fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(fontManager, "ttflist", own)
    figure = results(row(5, label="Ⓐ", variant="新"), row(5, n=2, label="注意力", variant="新")).plot()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert figure._repr_png_()
    assert not caplog.records
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["Ⓐ, float32", "n=2, float32"]
    assert r"\u65b0" in figure.get_suptitle()


def rerun(folder, monkeypatch, **names):
    monkeypatch.chdir(folder)
    (source,) = [token.content for token in blocks(read(folder)) if token.type == "fence"]
    exec(source, names)
    return pk.load("rerun")


def identities(sweep):
    return [(row.case, row.label, row.dtype, row.variant, row.status) for row in sweep.rows]


@pytest.mark.slow
@pytest.mark.parametrize("label", [HOSTILE, "long " * 1000], ids=["spelled out", "read from the file"])
def test_the_python_in_a_report_reruns_a_users_op(tmp_path, monkeypatch, label):
    op = pk.Op(
        "lerp",  # which does not make it perfkit's
        inputs=lambda n, dtype, device: (torch.ones(n, dtype=dtype),),
        reference=torch.neg,
        variants={HOSTILE: torch.neg, "unused": torch.abs},
        cases=[{"n": 1}],
    )
    with pk.emulate():
        sweep = pk.sweep(op, [{"n": 3, "label": label}], dtypes=["half"], variants=[HOSTILE], progress=False)
    again = rerun(sweep.export(tmp_path), monkeypatch, op=op)
    assert identities(again) == identities(sweep)
    assert again.emulated
    assert "your own `pk.Op`" in read(tmp_path)


@pytest.mark.slow
def test_the_python_in_a_report_reruns_other_cases_of_a_shipped_op(tmp_path, monkeypatch):
    sweep = pk.sweep(lerp.OP, lerp.PATTERNS[-1:], variants=["torch eager"], progress=False)
    assert identities(rerun(sweep.export(tmp_path), monkeypatch)) == identities(sweep)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["short", "long " * 1000], ids=["spelled out", "read from the file"])
@pytest.mark.parametrize("choice", [{}, {"subject": "a", "baseline": "b"}, {"subject": "reference"}], ids=str)
def test_a_rerun_has_the_same_subject_and_baseline(tmp_path, monkeypatch, choice, label):
    op = pk.Op(
        "neg",
        inputs=lambda n, most, dtype, device: (torch.ones(n, dtype=dtype),),
        reference=torch.neg,
        variants=dict.fromkeys("abc", torch.negative),
        cases=[{"n": 1, "most": float("inf"), "label": label}],
    )
    with pk.emulate():
        sweep = pk.sweep(op, variants=list(op.functions), progress=False)
    again = rerun(sweep.export(tmp_path, **choice), monkeypatch, op=op)
    assert identities(again) == identities(sweep)
    assert pk.compare(again).variants == pk.compare(sweep.about(**choice)).variants


@pytest.mark.slow
@pytest.mark.parametrize("module", [lerp, expand_as, deform_conv], ids=lambda module: module.OP.name)
def test_a_report_on_an_emulated_shipped_op_reruns(tmp_path, monkeypatch, module):
    op = module.OP
    with pk.emulate():
        sweep = pk.sweep(op, op.small_cases[:1], variants=list(op.variants)[:1], progress=False)
    assert identities(rerun(sweep.export(tmp_path), monkeypatch)) == identities(sweep)


@pytest.mark.slow
def test_a_report_on_a_chosen_variant_of_a_shipped_op_reruns(tmp_path, monkeypatch):
    monkeypatch.setattr(lerp, "OP", dataclasses.replace(lerp.OP, cases=lerp.OP.cases[2:3]))
    first, second, *_ = lerp.OP.variants
    sweep = pk.sweep(lerp.OP, progress=False)
    again = rerun(sweep.export(tmp_path, subject=second), monkeypatch)
    assert identities(again) == identities(sweep)
    assert pk.compare(again).variants == (first, second)


@pytest.mark.slow
def test_any_figure_exports(tmp_path):
    own = Figure()
    own.subplots().set_title("../My figure: $5")
    assert export_figure(own, tmp_path) == tmp_path
    pk.check(torch.sin, torch.sin, (torch.ones(3),)).plot().export(tmp_path, "check")
    assert listed(tmp_path) == {"my-figure-5.png", "my-figure-5.svg", "check.png", "check.svg"}
    with pytest.raises(ValueError, match="not a name"):
        export_figure(own, tmp_path, "../up")
    with pytest.raises(TypeError, match="matplotlib Figure"):
        export_figure(own.axes[0], tmp_path)


def test_a_sentences_punctuation_is_not_set_as_code():
    wrong = row(1, status="wrong", message="Call .contiguous(), or declare contiguous_only=True.")
    report = description(pk.compare(results(row(1)), results(wrong)))
    assert "Call `.contiguous()`, or declare `contiguous_only=True`." in report
