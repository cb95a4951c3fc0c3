"""In each investigation the reader edits a real version's kernel, and sees it checked among the others."""

import dataclasses
import operator
import re
from pathlib import Path

import nbformat
import pytest
import torch

import perfkit as pk
from perfkit import shipped
from perfkit.kernel.magic import run_cell
from perfkit.learn.stories.steps import ranked, reasons
from tests import synthetic
from tools.notebooks import NOTEBOOKS

VERSIONS = {"lerp": "v4", "expand_as": "v1", "deform_conv": "v1"}

# The edits that the notebooks suggest, each as pairs of the old text and the new.
FOUR_EACH = (
    "long long i = pk::thread_index();\n  if (i >= count) return;",
    "long long first = 4 * pk::thread_index();\n  for (long long i = first; i < min(first + 4, count); i++) {",
    "complement));",
    "complement));\n  }",
)
VECTORS = (
    *FOUR_EACH,
    "  for (long long i = first;",
    """  if (first >= count) return;
  if (!w && first % x_at.size[0] + 4 <= x_at.size[0] && first % y_at.size[0] + 4 <= y_at.size[0]) {
    x += x_at.offset(first), y += y_at.offset(first);
    pk::Vec<T, 4> four;
    if (y_at.stride[0] == 1 && (uintptr_t)y % sizeof(four) == 0) four = *(const pk::Vec<T, 4>*)y;
    else for (int e = 0; e < 4; e++) four.at[e] = y[e * y_at.stride[0]];
    for (int e = 0; e < 4; e++)
      four.at[e] = interpolate(A(x[e * x_at.stride[0]]), A(four.at[e]), A(scalar), A(1 - scalar));
    *(pk::Vec<T, 4>*)(out + first) = four;
    return;
  }
  for (long long i = first;""",
)
SHUFFLES = (
    "sums[threadIdx.x] = sum;\n  for (unsigned step = blockDim.x / 2;",
    "for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);\n"
    "  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;\n  for (unsigned step = blockDim.x / 64;",
)
NO_BARRIER = ("__syncthreads();", "")
FOUR_CHANNELS = (
    "group >= s.groups",
    "group >= s.groups || channel % 4",
    "Real<T> grad = Real<T>(grad_columns[pk::thread_index()])",
    "for (int k = 0; k < 4 && channel + k < s.channels; k++, grad_x += s.height * s.width) {\n"
    "  Real<T> grad = Real<T>(grad_columns[pk::thread_index() + 1LL * k * s.taps * s.images * s.out_pixels])",
    "* grad);",
    "* grad);\n  }",
)
NO_TINY_ATOMICS = ("c) >= 0)", "c) >= 0 && sample.weight(c) > 0.02f)")


def cell(name, start):
    cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
    (source,) = (cell.source for cell in cells if cell.source.startswith(start))
    return source


def readers_op(name, *edit):
    """Run the notebook's kernel cell with an edit, and the next. Return the Op, and the version that it came from."""
    op, folder = shipped.load(name), getattr(pk.ops, name).versions.FOLDER
    names = vars(getattr(pk.ops, name)) | {variant.split()[0]: variant for variant in op.variants}
    line, source = cell(name, "%%cuda").removeprefix("%%cuda").split("\n", 1)
    for old, new in zip(edit[::2], edit[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    run_cell(line.replace("{story.FOLDER}", str(folder)), source, names)
    exec(cell(name, "def mine").partition("\n\n\n")[0], names)
    return dataclasses.replace(op, variants={**op.variants, "mine": names["mine"]}), names[VERSIONS[name]]


@pytest.mark.parametrize("name", VERSIONS)
def test_the_cell_holds_the_versions_own_kernels(name):
    head, *kernels = re.split(r"\n\n(?=//|template)", cell(name, "%%cuda"))
    (path,) = (Path(pk.__file__).with_name("ops") / name).glob(f"{VERSIONS[name]}_*.cu")
    assert head.endswith(f'#include "{path.name}"')
    replaced = re.findall(r"(\w+)=(my_\w+)", cell(name, "def mine"))
    for kernel, (theirs, mine) in zip(kernels, replaced, strict=True):
        assert " ".join(kernel.replace(mine, theirs).split()) in " ".join(path.read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "phase", "count", "change", "status"),
    [
        pytest.param("lerp", FOUR_EACH, "forward", "sectors", operator.gt, "ok", id="four each"),
        pytest.param("lerp", VECTORS, "forward", "global_requests", operator.lt, "ok", id="vectors"),
        pytest.param("expand_as", SHUFFLES, "backward", "shared_requests", operator.lt, "ok", id="shuffles"),
        pytest.param("deform_conv", FOUR_CHANNELS, "backward", "sectors", operator.lt, "ok", id="channels"),
        pytest.param("deform_conv", NO_TINY_ATOMICS, "backward", "atomics", operator.lt, "wrong", id="tiny"),
    ],
)
def test_a_suggested_edit_is_checked_and_changes_a_count(name, edit, phase, count, change, status):
    op, version = readers_op(name, *edit)
    with pk.emulate():
        yours = pk.sweep(op, dtypes=["float32"], variants=[version, "mine"], explain=True, progress=False)
    assert [row.status for row in yours.rows] == ["ok", status]
    theirs, mine = reasons(yours).table.query(f"`pass` == '{phase}'")[count].str.replace(",", "").astype(int)
    assert change(mine, theirs)
    if name == "lerp":
        assert ("mine: Uncoalesced in my_forward" in str(reasons(yours))) == (edit is FOUR_EACH)


@pytest.mark.slow
@pytest.mark.recorded
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would time the variant")
def test_with_no_gpu_a_wrong_edit_is_marked_beside_the_recorded_times():
    op, version = readers_op("expand_as", *NO_BARRIER)
    case = pk.sweep(shipped.load("expand_as"), [op.cases[8]])
    yours = pk.sweep(op, [op.cases[8]], variants=[version, "mine"], explain=True)
    assert reasons(yours).table.variant.iloc[-1] == "mine (wrong)"
    figure = ranked(case, yours)
    assert figure.get_suptitle().startswith("mine is WRONG")
    assert figure.axes[0].get_yticklabels()[-1].get_text() == "mine (WRONG)"


@pytest.mark.slow
def test_the_small_case_shows_a_shared_array_that_is_too_short_for_the_largest_block():
    op, _ = readers_op("expand_as", "[1024]", "[512]")
    with pk.emulate():
        (row,) = pk.sweep(op, dtypes=["float32"], variants=["mine"], progress=False).rows
    assert row.status != "ok"
    assert "index 512 out of bounds" in row.message


def test_a_variant_that_did_not_compile_is_not_said_to_have_been_checked():
    broken = synthetic.row(5).model_copy(update={"status": "crashed", "cause": "exception", "timings": {}})
    headline = synthetic.results(broken.in_place_of({"n": 2**30})).headline
    assert "crashed" in headline
    assert "check ran" not in headline


@pytest.mark.slow
@pytest.mark.recorded
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would measure them")
@pytest.mark.parametrize(
    ("name", "case", "dtype"),
    [("lerp", 2, "float32"), ("expand_as", 8, "float32"), ("deform_conv", 4, "float16")],
)
def test_every_versions_counters_are_recorded(name, case, dtype):
    op = shipped.load(name)
    steps = pk.sweep(op, [op.cases[case]], dtypes=[dtype], variants=list(op.variants), explain=True)
    levels = [why.level for row in steps.rows for why in row.explanations.values()]
    assert levels == ["counters"] * 2 * len(op.variants)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VERSIONS)
def test_on_a_gpu_the_variant_is_timed_explained_and_ranked(name):
    op, version = readers_op(name)
    cases = [{**op.small_cases[0], "dtype": "float32"}]
    case = pk.sweep(op, cases, variants=[version])
    yours = pk.sweep(op, cases, variants=["mine"], explain=True)
    assert yours
    assert (reasons(yours).table.device_us > 0).tolist() == [True, True]
    assert ranked(case, yours).get_suptitle().startswith("mine takes")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "number"), [("lerp", 2), ("expand_as", 9), ("deform_conv", 5)])
def test_on_a_gpu_the_slider_times_the_variant_at_each_size(name, number):
    op, version = readers_op(name)
    explorer = pk.explore(op, [op.cases[number]], variants=[version, "mine"])
    seen = []
    for _, size in (explorer.slider.options[0], explorer.slider.options[-1]):
        explorer.slider.value = size
        assert explorer.results.origin == "measured now"
        assert {(row.variant, row.status) for row in explorer.results.rows} == {
            (version, "ok"),
            ("mine", "ok"),
        }
        assert all(row.total_us > 0 for row in explorer.results.rows)
        seen.append((explorer.results.rows[0].case, explorer.figure))
    assert all(first != last for first, last in zip(*seen, strict=True))
