"""The Op that the template notebook defines, taken out of its cells as the notebook says to."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

import perfkit as pk
from perfkit.results import recording_if_any
from tools.notebooks import NOTEBOOKS, environment

pytestmark = pytest.mark.slow

CELLS = nbformat.read(NOTEBOOKS / "template.ipynb", as_version=4).cells


def as_python(cell):
    if (cuda := cell.removeprefix("%%cuda")) == cell:
        return cell
    kernels = (f"{name} = pk.Kernel(CUDA, {name!r})" for name in ("softmax_forward", "softmax_backward"))
    return "\n".join([f'CUDA = """{cuda}"""', *kernels])


SOURCE = "\n\n".join(as_python(cell.source) for cell in CELLS if "op" in cell.metadata.get("tags", ()))


def defined(folder, source=SOURCE, name="softmax.py"):
    (folder / name).write_text(source, encoding="utf-8")
    return runpy.run_path(str(folder / name))


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return defined(tmp_path_factory.mktemp("template"))


def test_only_the_block_size_that_is_no_power_of_two_is_wrong(names, device):
    args = names["with_grad"](2, 1001, None, device)
    checks = {
        size: pk.check(functools.partial(names["softmax"], block=size), names["reference"], args)
        for size in (32, 384, 1024)
    }
    assert [size for size, check in checks.items() if not check] == [384]


def test_its_exercise_is_caught(tmp_path, device):
    names = defined(tmp_path, SOURCE.replace("dy.contiguous()", "dy"))
    assert not pk.check(names["softmax"], names["reference"], names["with_grad"](2, 40, None, device))


def test_triton_is_right(tmp_path):
    pytest.importorskip("triton")
    check = "x = with_grad(3, 101, None, device)\nprint(pk.check(TritonSoftmax.apply, reference, x).passed)"
    (tmp_path / "peer.py").write_text(f"{SOURCE}\n{check}\n", encoding="utf-8")
    variables = environment({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""})
    done = subprocess.run(
        [sys.executable, tmp_path / "peer.py"], env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == "True", done.stderr


def test_an_edit_to_the_cuda_makes_a_recording_stale(names, tmp_path):
    same, edited = defined(tmp_path), defined(tmp_path, SOURCE.replace("A dot = 0", "A dot = 1"), "edited.py")
    assert names["op"].source_hash() == same["op"].source_hash() != edited["op"].source_hash()


def test_a_recording_is_found_beside_the_notebook(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nothing = pk.load(recording_if_any(tmp_path / "elsewhere" / "mine.json"))
    assert (nothing.rows, bool(nothing)) == ([], False)
    nothing.save("mine.json")
    assert recording_if_any(tmp_path / "elsewhere" / "mine.json") == tmp_path / "mine.json"
    assert names["recording"]("mine").samefile("mine.json")


# A row's L2 normalization in the softmax's place. The cases, the names and the recordings stay the template's.
SWAPS = {
    "top = fmax(top, A(x[i]));": "top = 0;",
    "sum += exp(A(x[i]) - top);": "sum += A(x[i]) * A(x[i]);",
    "A scale = 1 / block_reduce(sum, [](A a, A b) { return a + b; });": (
        "A scale = 1 / sqrt(block_reduce(sum, [](A a, A b) { return a + b; }));"
    ),
    "T(exp(A(x[i]) - top) * scale)": "T(A(x[i]) * scale)",
    "T(A(y[i]) * (A(dy[i]) - dot))": "T(A(dy[i]) - A(y[i]) * dot)",
    "ctx.save_for_backward(y)\n": "ctx.save_for_backward(y)\n        ctx.length = x.norm(dim=-1, keepdim=True)\n",
    "return dx, None": "return dx / ctx.length, None",
    "torch.softmax(x, dim=-1)": "x / x.norm(dim=-1, keepdim=True)",
    '"triton": TritonSoftmax.apply,': "",
    '"torch.compile": torch.compile(reference),': "",
}


@pytest.mark.parametrize(
    ("bug", "failure"),
    [({}, None), ({"T(A(x[i]) * scale)": "T(0)"}, "output"), ({"A(y[i]) * dot": "A(y[i]) * 0"}, "grad x")],
    ids=["right", "zeros", "wrong gradient"],
)
def test_a_copy_with_another_op_gets_its_own_verdict_and_report(bug, failure, tmp_path, monkeypatch):
    """With no `device` and no `emulate`: on the GPU where there is one, and otherwise as on a laptop."""
    monkeypatch.chdir(tmp_path)
    uses = [cell.source for cell in CELLS if cell.source.startswith(("results = ", "folder = ", "sheet = "))]
    source = "\n\n".join([SOURCE, *uses])
    for old, new in (SWAPS | bug).items():
        assert old in source
        source = source.replace(old, new)
    Path("softmax-cases.csv").write_text("rows,cols\n2,70\n")
    names = defined(tmp_path, source)

    results, report = names["results"], (names["folder"] / "report.md").read_text(encoding="utf-8")
    mine = results.rows[0]
    assert (mine.variant, mine.status, bool(results)) == ("cuda", "wrong" if failure else "ok", not failure)
    assert mine.errors.keys() == {"output", "grad x"}
    assert (bool(mine.timings), results.origin) == (torch.cuda.is_available(), "measured now")
    assert "Recorded" not in report
    assert (f"is wrong: {failure}" in report) if failure else ("is wrong" not in report)
    if not torch.cuda.is_available():
        assert ("**Passed" in report, "µs" in report) == (not failure, False)
    assert names["from_file"].rows[0].case == {"rows": 2, "cols": 70}
