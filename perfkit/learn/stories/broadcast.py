"""The parts of their diffs that lerp and expand_as share, since they sum a gradient with the same kernels."""

from perfkit.learn.versions.lessons import Passage, Step, files

_V0, _V1 = "expand_as/v0_original.cu", "expand_as/v1_block_per_output.cu"
_STEPS, _REDUCE = "_broadcast/steps.py", "_broadcast/reduce.cuh"

LOOPS = files("_broadcast", "broadcast.cuh", "operand.cuh", "size.cuh")

BLOCK_PER_OUTPUT = [
    Step(
        "Backward: the block's number now picks the output, and its threads take turns at the terms. Each has "
        "only a part of the sum, so they add their parts in shared memory, half of them at a time.",
        Passage(_V0, "void sum_thread_per_output"),
        Passage(_V1, "void sum_block_per_output"),
    ),
    Step(
        "The launch asks for as many blocks as there are outputs.",
        Passage(_STEPS, "grid, block = blocks("),
        Passage(_STEPS, "grid, block = out.numel()"),
    ),
]


def split_sum(terms: Passage, total: Passage) -> list[Step]:
    """Return the diff from a kernel with a block per sum, given its loop over the `terms` and its store of `total`."""
    return [
        Step(
            "Backward is a new kernel, so these are the two places that matter. A thread's first term and its step "
            "now count the threads of every block that shares the sum: `LANES` in each, and `CLUSTER` blocks. "
            "`accumulate` is the loop, which loads up to 16 bytes at a time.",
            terms,
            Passage(_REDUCE, "Index first = Index(part", "accumulate(layout"),
        ),
        Step(
            "A block's total is now only a part of the sum. A cluster is a few blocks that can reach each other's "
            "shared memory, so they send their parts to one to add. Without clusters, a second launch does.",
            total,
            Passage(_REDUCE, "// Then the cluster's blocks.", "if constexpr"),
        ),
    ]
