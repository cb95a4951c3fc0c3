"""The launch rule, on sizes far beyond what the emulator can run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit.kernel import Target
from perfkit.ops._broadcast.rule import Problem, choose

SIZES = st.integers(0, 19).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@pytest.mark.slow
@settings(max_examples=1000)
@given(
    st.sampled_from(["none", "rows", "columns"]),
    st.tuples(SIZES, SIZES, SIZES).filter(lambda sizes: sizes[0] * sizes[1] * sizes[2] < 2**36),
    st.sampled_from([2, 4, 8]),
    st.integers(0, 4),
    st.integers(0, 2),
    st.builds(Target, st.sampled_from([75, 80, 90]), st.integers(1, 200)),
)
def test_every_choice_can_be_launched(sums, sizes, itemsize, loads, stores, target):
    row, outer, other = sizes[0] + 1, sizes[1], sizes[2] + 1
    kept, terms = {"none": (row * outer, 1), "rows": (other, row * outer), "columns": (row * outer, other)}[
        sums
    ]
    problem = Problem(kept, terms, row, sums == "columns", itemsize, loads, stores, target)
    tiling = choose(problem)
    assert tiling.width in problem.widths()
    assert sums == "none" or tiling.fits(problem)
    assert tiling.cluster in ((1, 2, 4, 8) if target.arch >= 90 else (1,))
    assert 1 <= tiling.splits < min(2**16, max(terms, 2))
    assert 1 <= tiling.blocks(problem) < 2**31
