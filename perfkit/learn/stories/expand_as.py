"""The tables and figures that expand_as's notebook shows."""

import json
import math

import pandas as pd
import torch

from perfkit.cases import Case
from perfkit.kernel import Target
from perfkit.learn.stories.broadcast import BLOCK_PER_OUTPUT, GENERAL_CODE, LOOPS
from perfkit.learn.stories.missing import caption, marked, not_shown, require_gpu_results
from perfkit.learn.versions.assemble import assemble
from perfkit.learn.versions.lessons import Lesson
from perfkit.learn.versions.view import Versions
from perfkit.ops._broadcast import steps
from perfkit.ops._broadcast.dims import dense_strides, summed_axes
from perfkit.ops._broadcast.plan import Input, plan_launch
from perfkit.ops._broadcast.rule import choose
from perfkit.ops.expand_as.investigation import OP
from perfkit.ops.expand_as.versions import FOLDER as FOLDER
from perfkit.ops.expand_as.versions import VERSIONS
from perfkit.plumbing.files import shipped_folder
from perfkit.plumbing.words import ratio
from perfkit.report import plot_gain_map, plot_multiprocessors, readable
from perfkit.report.style import Plot
from perfkit.results import Results


def beside_published(results: Results) -> pd.DataFrame:
    """Return our first and last version's times, beside PaddlePaddle's before and after its change, on its GPU."""
    require_gpu_results(results)
    published = _published()
    published["case"] = "x=" + published.x + " other=" + published.other
    both = published.merge(results.summary(), on=["case", "dtype"])
    columns = {
        "case": both.x + " → " + both.other,
        "dtype": both["dtype"],
        "published_before_us": 1000 * both.before_ms,
        "published_after_us": 1000 * both.after_ms,
        "published_gain": both.before_ms / both.after_ms,
        "our_before_us": both.device_us * both.speedup,
        "our_after_us": both.device_us,
        "our_gain": both.speedup,
    }
    return readable(marked(pd.DataFrame(columns), ["our_before_us", "our_after_us", "our_gain"]))


def gain_map(results: Results) -> Plot:
    """Plot the last version's gain over the first, for results on `grid_cases`, with the published cases marked."""
    require_gpu_results(results)
    cases = [row.case for row in results.rows if row.variant == results.baseline]
    table = pd.DataFrame(map(_outputs_and_terms, cases), columns=["outputs", "terms in each sum"])
    table["gain"] = results.summary().speedup
    if table.gain.isna().all():
        return not_shown("The map of gains", results)
    best = table.loc[table.gain.idxmax()]
    title = (
        f"The gain runs from {ratio(table.gain.min())} to {ratio(best.gain)}.\n"
        f"It is largest with {best.outputs:,.0f} outputs of {best['terms in each sum']:,.0f} terms each"
    )
    marks = {}
    for row in _published().itertuples():
        outputs, terms = _outputs_and_terms({"x": json.loads(row.x), "other": json.loads(row.other)})
        marks[f"{row.x} → {row.other}"] = terms, outputs
    gains = table.pivot(index="outputs", columns="terms in each sum", values="gain")
    about = f"Last version over first, forward plus backward, {results.rows[0].dtype}."
    return plot_gain_map(gains, marks, title, caption(about, results))


def sm_usage(results: Results) -> Plot:
    """Plot how many SMs each version's backward launch can use, for results that hold one case."""
    row, gpu = results.rows[0], results.environment
    if not gpu.capability or not gpu.multiprocessors:
        raise ValueError("These results are from a CPU, which has no SMs to show.")
    outputs, terms = _outputs_and_terms(row.case)
    shape, order = tuple(row.case["other"]), tuple(range(len(row.case["other"])))
    grad = Input(shape, dense_strides(shape, order), getattr(torch, row.dtype), misalignment=0)
    target = Target(int(gpu.capability.replace(".", "")), gpu.multiprocessors)
    split = plan_launch(shape, order, [grad], ["SUM"], summed_axes(shape, row.case["x"]), target, choose)
    one_block_each = (outputs, steps.block_size(terms))
    launches = [
        (steps.blocks(outputs), min(outputs, steps.THREADS)),
        one_block_each,
        one_block_each,
        (math.prod(split.grid), split.block),
    ]
    about = (
        f"The backward pass of {row.case['x']} → {list(shape)} on the {gpu.gpu}: blocks × threads at work in each. "
        "Worked out from each launch's grid, with blocks spread evenly over the SMs."
    )
    return plot_multiprocessors(dict(zip(VERSIONS, launches, strict=True)), gpu.multiprocessors, about)


def versions(case: Results) -> Versions:
    """Return each version's gain, kernels, diff and source, for results that hold one case."""
    return assemble(OP, _LESSONS, case)


rungs, multiprocessors = versions, sm_usage  # the released names


def _published() -> pd.DataFrame:
    return pd.read_csv(shipped_folder("data") / "expand_as" / "published.csv")


def _outputs_and_terms(case: Case) -> tuple[int, int]:
    outputs = math.prod(case["x"])
    return outputs, math.prod(case["other"]) // outputs


_LESSONS = [
    Lesson(
        "One thread for each element of the result, which backward means one thread for each whole sum.",
        [],
        ["expand_as/v0_original.cu"],
    ),
    Lesson(
        "Forward, divide less often. Backward, a whole block of threads works on each sum.",
        [
            "Forward: the kernel is the same, and it divides once for each dimension but one. Neighbouring "
            "dimensions that repeat alike are now merged first, so `[16, 807, 807]` becomes `[16, 807 × 807]`.",
            BLOCK_PER_OUTPUT,
        ],
        ["expand_as/v1_block_per_output.cu"],
    ),
    Lesson(
        "Vectorize loads and stores to 16 bytes, and add partial sums with warp shuffles.",
        [
            "Forward: a thread stores a `Vec` of 16 bytes, which is four float32s, and divides only to find the first.",
            "Backward: a thread loads a `Vec` where it loaded one term, and the old loop is left with the few terms "
            "at the two ends. The 32 threads of a warp can read each other's registers, which is a shuffle. So "
            "`warp_sum` needs no shared memory, and the block waits at `__syncthreads` once, not at each halving.",
        ],
        ["expand_as/v2_warp_shuffles.cu"],
    ),
    Lesson(
        "Several blocks share each sum, so that a few sums can keep the whole GPU busy.",
        [
            "A block's total is now only a part of the sum. A cluster is a few blocks that can reach each other's "
            "shared memory, so they send their parts to one of them to add. Where one cluster is too few, or the "
            "GPU has none, a second launch adds the parts. lerp's v2 shows that idea alone, in a plain kernel.",
            GENERAL_CODE,
        ],
        ["expand_as/v3_split_reduction.cu", *LOOPS, "_broadcast/add_parts.cu", "_broadcast/odd_rows.cu"],
    ),
]
