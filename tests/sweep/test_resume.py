"""Finished rows outlive their sweep, and only rows that still hold are resumed from."""

import dataclasses
import json

import pytest
import torch

import perfkit as pk

SOURCE = "__global__ void k(float* x) { x[0] = %d; }"


def make_op(stop_at=(), factor=2, source=SOURCE % 1):
    """The Op, and the sizes that it has made inputs for."""
    made, stop_at, kernel = [], list(stop_at), pk.Kernel(source, "k")

    def inputs(n, dtype, device):
        if n in stop_at:
            raise KeyboardInterrupt
        made.append(n)
        return (torch.randn(n, dtype=dtype, device=device),)

    def helper(x):
        return kernel and x * factor

    cases = [{"n": n} for n in (1, 2, 3, 4)]
    return pk.Op("double", inputs, lambda x: x * 2, {"mine": lambda x: helper(x)}, cases), made


def run(op, **options):
    return pk.sweep(op, device="cpu", progress=False, **options)


@pytest.fixture
def interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="4 of 8 rows are kept"):
        run(make_op(stop_at=[3])[0], checkpoint=tmp_path / "kept.json")
    return tmp_path / "kept.json"


def test_an_interrupted_sweep_is_a_results_file_and_goes_on_from_it(interrupted):
    kept = pk.load(interrupted)
    assert (len(kept.rows), kept.passed) == (4, False)
    assert "UNFINISHED" in kept.provenance
    op, made = make_op()
    results = run(op, checkpoint=interrupted)
    assert made == [3, 4]
    assert results.rows[:4] == kept.rows
    assert results.passed
    assert pk.load(interrupted).rows == results.rows
    assert pk.load(interrupted).passed


def test_a_half_written_last_row_is_measured_again(interrupted):
    interrupted.write_bytes(interrupted.read_bytes()[:-40])
    op, made = make_op()
    assert run(op, checkpoint=interrupted).passed
    assert made == [2, 3, 4]


def on_another_gpu(path):
    content = json.loads(path.read_text())
    content["environment"]["gpu"] = "Another GPU"
    path.write_text(json.dumps(content))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "options", "edit", "message"),
    [
        (make_op(factor=2.0)[0], {}, None, "sources.*have changed"),
        (make_op(source=SOURCE % 2)[0], {}, None, "sources.*have changed"),
        (dataclasses.replace(make_op()[0], reference=lambda x: x + x), {}, None, "sources.*have changed"),
        (make_op()[0], {"cache": "warm"}, None, "cold cache, not a warm"),
        (make_op()[0], {"cases": [{"n": 1}]}, None, "would be lost"),
        (make_op()[0], {}, on_another_gpu, "measured on Another GPU"),
        (make_op()[0], {}, lambda path: path.write_text("my notes"), "not JSON"),
    ],
)
def test_other_rows_are_refused_and_left_alone(interrupted, op, options, edit, message):
    if edit:
        edit(interrupted)
    before = interrupted.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(op, checkpoint=interrupted, **options)
    assert interrupted.read_bytes() == before
