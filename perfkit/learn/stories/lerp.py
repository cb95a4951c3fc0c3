"""The tables and the view of versions that lerp's notebook shows."""

import pandas as pd

from perfkit.learn.stories.broadcast import BLOCK_PER_OUTPUT, GENERAL_CODE, LOOPS
from perfkit.learn.stories.missing import marked, require_gpu_results
from perfkit.learn.versions.assemble import assemble
from perfkit.learn.versions.lessons import Lesson
from perfkit.learn.versions.view import Versions, version_times
from perfkit.ops.lerp.investigation import OP
from perfkit.ops.lerp.versions import FOLDER as FOLDER
from perfkit.plumbing.files import shipped_folder
from perfkit.report import readable
from perfkit.results import Results


def beside_published(results: Results) -> pd.DataFrame:
    """Return the last version's gain over the first, beside the gain that PaddlePaddle published for its own change."""
    require_gpu_results(results)
    published = pd.read_csv(shipped_folder("data") / "lerp" / "published.csv")
    table = results.df[lambda rows: rows.role == "variant"]
    gains = table[table.variant == table.variant.iloc[-1]].pivot(
        index=["label", "dtype"], columns="phase", values="speedup"
    )
    both = published.join(gains, on=["label", "dtype"])
    names = {"total_gain": "published_total_gain", "total": "our_total_gain"}
    names |= {"backward_gain": "published_backward_gain", "backward": "our_backward_gain"}
    both = marked(both.reindex(columns=["label", "dtype", *names]), ["total", "backward"])
    return readable(both.rename(columns=names))


def version_gains(results: Results) -> pd.DataFrame:
    """Return each version's times and its gain over the one before, for results that hold one case."""
    times = version_times(results).rename(columns={"gain": "this_rung's_gain"})
    times["kernels_and_copies"] = results.kernels.groupby("variant").calls.sum().round().astype(int)
    return readable(times.reset_index())


def versions(case: Results) -> Versions:
    """Return each version's gain, kernels, diff and source, for results that hold one case."""
    return assemble(OP, _LESSONS, case)


rungs, rung_gains = versions, version_gains  # the released names

_LESSONS = [
    Lesson(
        "Write `x` out at full size, and blend. Backward, one thread adds up each element of `x`'s gradient.",
        [],
        ["lerp/v0_original.cu"],
    ),
    Lesson(
        "A whole block of threads works on each sum, where one thread did.",
        [BLOCK_PER_OUTPUT],
        ["lerp/v1_block_per_output.cu"],
    ),
    Lesson(
        "Several blocks share each sum, so that a few sums can keep the whole GPU busy.",
        [
            "A thread's first term and its step now count the threads of every block that shares the sum. Blocks "
            "cannot wait for each other, so each writes its part, and a second launch of the same kernel adds the "
            "parts. Their type `Out` is at least float32, so a float16 sum is rounded only at the end."
        ],
        ["lerp/v2_split_reduction.cu"],
    ),
    Lesson(
        "Stop copying the incoming gradient, which is only read.",
        [
            "No kernel changes. The Python that launches the backward pass no longer calls `grad.clone()`, so the "
            "copy is gone from the table above."
        ],
        ["lerp/v3_no_stray_copy.cu"],
    ),
    Lesson(
        "Read `x` in place through its strides, and never write it out at full size.",
        [
            "Element `i` of the result no longer reads element `i` of each input. `offset(i)` works out where to "
            "look, so the many elements that share a value of `x` all read the one copy, and `expand_by_division` "
            "is gone."
        ],
        ["lerp/v4_strided_loads.cu"],
    ),
    Lesson(
        "Vectorize: move 16 bytes with each load and store, and divide for each vector, not each element.",
        [
            "A thread took one element, and now takes a `Vec` of 16 bytes, which is four float32s. `load` finds "
            "the first of them by division, which a GPU does slowly, and the rest by a stride. Where they lie side "
            "by side, as in `y`, one instruction loads them all."
        ],
        ["lerp/v5_wide_loads.cu"],
    ),
    Lesson(
        "Sum `x`'s gradient in the kernel that computes it, and never write it out at full size.",
        [
            "`lerp_backward` is given gradients of the inputs' own shapes, and adds up those that are smaller than "
            "`grad` as it goes. That is why it has shared memory, and why `sum_split` is gone.",
            GENERAL_CODE,
        ],
        ["lerp/v6_fused_backward.cu", *LOOPS, "_broadcast/add_parts.cu"],
    ),
]
