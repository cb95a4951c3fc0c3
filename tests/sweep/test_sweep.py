"""pk.Op, pk.sweep and Results, on the CPU with plain torch functions."""

import dataclasses
import math

import pytest
import torch

import perfkit as pk
from perfkit.device import Limits, Traffic
from perfkit.device.limits import MIXES
from perfkit.ops import deform_conv, lerp
from perfkit.sweep.limit import traffic


def make_inputs(rows, cols, dtype, device):
    return (torch.randn(rows, cols, dtype=dtype, device=device, requires_grad=True),)


def softmax(x):
    return torch.softmax(x, -1)


def by_hand(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def make_op(variants, cases=({"rows": 4, "cols": 32},), **more):
    return pk.Op("softmax", inputs=make_inputs, reference=softmax, variants=variants, cases=cases, **more)


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


@pytest.mark.slow
def test_every_case_dtype_variant_and_phase_gets_a_line():
    cases = [{"rows": 4, "cols": 32}, {"rows": 2, "cols": 8, "dtype": "fp64", "label": "tiny"}]
    results = run(make_op({"by hand": by_hand}, cases, dtypes=[torch.float32, "float64"]))
    table = results.df.set_index(["case", "dtype", "variant", "phase"]).sort_index()
    assert len(table) == 3 * 2 * 3
    mine, peer = (table.loc["rows=2 cols=8", "float64", name] for name in ("by hand", "reference"))
    assert mine.device_us["total"] == mine.device_us["forward"] + mine.device_us["backward"]
    assert mine.vs_best_peer["total"] == peer.device_us["total"] / mine.device_us["total"]
    assert set(mine.speedup) == {1}
    assert set(table.method) == {"wall"}
    assert results.passed
    assert "Measured now on CPU" in repr(results)
    assert len(results.select("tiny").rows) == 2


def test_a_wrong_variant_is_timed_and_credited_with_nothing():
    results = run(make_op({"right": by_hand, "wrong": lambda x: 1.01 * softmax(x)}))
    wrong = results.df.query("variant == 'wrong'")
    assert set(wrong.status) == {"wrong"}
    assert (wrong.device_us > 0).all()
    assert wrong[["speedup", "vs_best_peer", "share_of_limit"]].isna().all(axis=None)
    assert not results.passed
    assert "constant factor" in repr(results)
    assert results.plot().get_suptitle().startswith("wrong is WRONG")
    assert results.about("right").plot().get_suptitle().startswith("right takes")


def test_a_wrong_peer_is_still_the_one_to_beat():
    results = run(make_op({"mine": by_hand}, peers={"sloppy": lambda x: softmax(x.half()).float()}))
    assert [row.status for row in results.rows] == ["ok", "wrong"]
    assert results.passed
    assert results.summary().best_peer.item() == "sloppy"


def test_a_crash_costs_only_its_own_rows():
    cases = [{"rows": -1, "cols": 2}, {"rows": 2, "cols": 4}]
    results = run(make_op({"broken": lambda x: 1 / 0, "mine": by_hand}, cases, peers={}))
    assert [row.status for row in results.rows] == ["crashed", "crashed", "crashed", "ok"]
    assert "negative dimension" in results.rows[0].message
    assert "ZeroDivisionError" in results.rows[2].message


@pytest.mark.parametrize("inplace", [(0,), ()])
def test_every_repeat_of_an_inplace_op_sees_the_same_input(inplace):
    seen = {"first": [], "second": []}

    def watched(name):
        return lambda x: (seen[name].append(x.sum().item()), x.lerp_(torch.ones_like(x), 0.5))[1]

    op = pk.Op(
        "lerp_",
        inputs=lambda dtype, device: (torch.randn(8, dtype=dtype, device=device),),
        reference=lambda x: x.lerp(torch.ones_like(x), 0.5),
        variants={name: watched(name) for name in seen},
        cases=[{}],
        inplace=inplace,
    )
    for row in run(op).rows[:2]:
        timed = seen[row.variant][-len(row.timings["forward"].samples) :]
        assert set(timed) == {seen["first"][0]}
        assert row.status == ("ok" if inplace else "wrong")
        assert list(row.timings) == ["forward"]


def test_the_callers_random_state_and_grad_mode_do_not_matter():
    before = torch.get_rng_state()
    with torch.no_grad():
        results = run(make_op({"mine": by_hand}))
    assert torch.equal(torch.get_rng_state(), before)
    assert "backward" in results.rows[0].timings


def test_an_overridden_budget_is_stated_everywhere():
    results = run(make_op({"mine": by_hand}, budget=4))
    for text in (repr(results), results._repr_html_(), results.plot().get_supxlabel()):
        assert "budget is overridden" in text


@pytest.mark.slow
def test_names_stay_text():
    name = "<b>$x_$</b> $\\oops$"
    results = run(make_op({name: by_hand}, [{"rows": 2, "cols": n, "label": name} for n in (2, 3)]))
    assert name not in results._repr_html_()
    assert "&lt;b&gt;" in results._repr_html_()
    for figure in (results.plot(), results.select("rows=2 cols=2").plot()):
        assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: make_op({}), "at least one function"),
        (lambda: make_op({"a": 3}), "a must be a function"),
        (
            lambda: make_op({"a": by_hand}, [{"row": 1, "cols": 1}]),
            r"case 0 \(row=1 cols=1\).*It takes rows, cols",
        ),
        (lambda: make_op({"a": by_hand}, {"rows": 1, "cols": 1}), "list of dicts"),
        (lambda: make_op({"a": by_hand}, dtypes=["float17"]), "'float17' is not a dtype"),
        (lambda: run(make_op({"a": by_hand}), variants=["b"]), "some of softmax's: a, reference"),
        (lambda: pk.sweep(make_op({"a": by_hand}), device="cuda:99"), "There is no cuda:99"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.slow
def test_kernels_are_skipped_on_a_cpu_and_never_timed_in_the_emulator():
    options = {"cases": lerp.OP.small_cases, "variants": ["v6 fused backward"]}
    assert run(lerp.OP, **options).rows[0].status == "skipped"
    with pk.emulate():
        (row,) = run(lerp.OP, **options).rows
    assert (row.status, row.timings) == ("ok", {})


@pytest.mark.skipif(torch.cuda.is_available(), reason="recorded results are shown only where there is no GPU")
@pytest.mark.recorded
def test_with_no_gpu_the_recorded_results_are_shown_and_nothing_is_made_up(tmp_path):
    unseen = {**lerp.OP.cases[0], "x": [17, 1], "y": [17, 3]}
    results = pk.sweep(lerp.OP, [lerp.OP.cases[0], unseen], dtypes=["float32"], variants=["v0 original"])
    assert [(row.status, bool(row.timings)) for row in results.rows] == [
        ("ok", True),
        ("not recorded", False),
    ]
    assert results.provenance.startswith("Recorded on NVIDIA")
    assert pk.sweep(lerp.OP, lerp.OP.cases[:2], cache="warm").df.device_us.isna().all()

    (tmp_path / "edited.cu").write_text("// another kernel")
    edited = pk.sweep(dataclasses.replace(lerp.OP, sources=[tmp_path]), variants=["v6 fused backward"])
    assert (edited.emulated, edited.rows[0].timings) == (True, {})


def test_the_limit_counts_each_byte_once_and_the_matrix_products():
    x, y, w = lerp.OP.inputs([4, 1], [4, 100], [100], torch.float32, "cpu")
    assert traffic(lerp.OP, (x, y, 0.5)) == {"forward": Traffic(1616, 1600), "backward": Traffic(1600, 1616)}
    assert traffic(lerp.OP, (x, y, w))["backward"] == Traffic(1600 + 2016, 2016)
    product = dataclasses.replace(make_op({"a": by_hand}), reference=torch.mm)
    assert traffic(product, (y, torch.ones(100, 2)))["forward"].flops == 2 * 4 * 100 * 2


def test_work_is_counted_for_a_dtype_that_the_reference_lacks():
    args = deform_conv.OP.inputs([1, 2, 3, 3], 4, dtype=torch.bfloat16, device="cpu")
    assert pk.check(deform_conv.deform_conv2d, deform_conv.OP.reference, args)
    assert traffic(deform_conv.OP, args)["forward"] == Traffic(2 * (18 + 27 * 9 + 72), 2 * 36, 2 * 72 * 9)


def test_the_limit_is_read_off_the_curves():
    curves = {mix: [2.0 - place / 4, 10.0 - place] for place, mix in enumerate(MIXES)}
    limits = Limits(gpu="a test's", total_bytes=[1000, 3000], stream_us=curves, tflops={"float16": 2.0})
    assert limits.floor_us(Traffic(2000, 0), "float16") == 6
    assert limits.floor_us(Traffic(1500, 1500), "float16") == 8
    assert limits.floor_us(Traffic(0, 6000), "float16") == 12
    assert limits.floor_us(Traffic(4, 0), "float16") == 2
    assert limits.floor_us(Traffic(0, 0), "float16") == 0
    assert math.isclose(limits.floor_us(Traffic(10, 10, flops=10**8), "float16"), 50)
    wide = limits.model_copy(update={"tflops": {"float32": 1.0, "float64": 2.0, "tf32": 8.0}})
    assert math.isclose(wide.floor_us(Traffic(10, 10, flops=10**8), "float32"), 50)


@pytest.mark.gpu
def test_on_a_gpu_every_row_has_its_kernels_and_its_share_of_the_limit():
    results = pk.sweep(make_op({"by hand": by_hand}, [{"rows": 512, "cols": 4096}]))
    assert set(results.df.method) == {"cupti"}
    assert (results.df.share_of_limit > 0).all()
    assert set(results.kernels.phase) == {"forward", "backward"}
    assert results.environment.gpu == torch.cuda.get_device_name()


def test_a_row_is_not_labelled_with_a_dtype_that_it_did_not_run_in():
    op = dataclasses.replace(
        make_op({"a": by_hand}), inputs=lambda rows, cols, dtype, device: torch.ones(rows, cols)
    )
    assert "asked for float16, but made only float32" in run(op, dtypes=["half"]).rows[0].message


def test_a_pass_that_only_hands_on_a_view_has_no_work():
    op = dataclasses.replace(make_op({"a": by_hand}), reference=torch.add)
    x = torch.ones(100, requires_grad=True)
    assert traffic(op, (x, 1)) == {"forward": Traffic(400, 400), "backward": Traffic(0, 0)}
    assert traffic(op, (x.unfold(0, 10, 1), 1))["forward"].read_bytes == 400


@pytest.mark.gpu
def test_a_pass_that_launches_nothing_takes_no_gpu_time():
    op = dataclasses.replace(make_op({"a": lambda x: x + 1}), reference=lambda x: x + 1)
    results = pk.sweep(op)
    times = results.df.query("variant == 'a'").set_index("phase").device_us
    assert (times["backward"], times["total"]) == (0, times["forward"])
    assert results.plot()._repr_png_()
