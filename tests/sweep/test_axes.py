"""Ranges, and the cases that they make."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfkit.sweep.axes import Axis, doubling, followers, grid, linear, numbers, pattern, with_odd

SIZES = st.integers(1, 10**9)


@given(SIZES, SIZES)
def test_doubling_goes_as_far_as_it_can_and_has_odd_sizes_between(a, b):
    start, stop = sorted((a, b))
    sizes = doubling(start, stop)
    assert sizes[0] == start
    assert sizes[-1] <= stop < 2 * sizes[-1]
    dense = with_odd(sizes)
    assert (dense[0], dense[-1]) == (sizes[0], sizes[-1])
    for low, high in itertools.pairwise(sizes):
        assert [size % 2 for size in dense if low < size < high] == [1] * (low > 1)


def test_a_range_reaches_its_end_and_has_the_numbers_that_a_person_would_type():
    assert linear(0.0, 0.3, 0.1) == (0, 0.1, 0.2, 0.3)
    assert linear(-0.3, 0.1, 0.1) == (-0.3, -0.2, -0.1, 0, 0.1)
    assert linear(1, 10, 4) == (1, 5, 9)
    assert all(doubling(start, start << 20)[-1] == start << 20 for start in range(1, 500))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: linear(1, 10**12, 1), "1,000,000,000,000 values"),
        (lambda: linear(0.0, 1.0, 1e-320), "inf values"),
        (lambda: linear(1, 9, 0), "above 0"),
        (lambda: linear(9, 1, 1), "smaller number first"),
        (lambda: linear(0.0, math.nan, 1), "numbers up to"),
        (lambda: doubling(1, 10**400), "numbers up to"),
        (lambda: doubling(0, 8), "cannot start from 0"),
        (lambda: Axis(("a",), ()), "at least one"),
        (lambda: grid({"a": 1, "b": 1}, *(Axis((key,), linear(1, 99, 1)) for key in "ab")), "9,801 cases"),
        (lambda: grid({"a": [1]}, Axis(("a[1]",), (1,))), r"It has: a\[0\]"),
        (lambda: grid({"a": 1}, *[Axis(("a",), (1,))] * 2), "on both axes"),
    ],
)
def test_an_absurd_range_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@given(
    st.lists(st.tuples(st.integers(1, 3), st.booleans(), st.booleans()), min_size=1, max_size=4), st.data()
)
def test_shapes_that_broadcast_still_do_whichever_dimension_moves(dims, data):
    x, y = ([size if kept[which] else 1 for size, *kept in dims] for which in (0, 1))
    case = {"x": x[data.draw(st.integers(0, len(x))) :], "y": y, "weight": 0.5}
    slot = data.draw(st.sampled_from([slot for slot in numbers(case) if slot != "weight"]))
    (found,) = grid(case, Axis((slot, *followers(case, slot)), (7,)))
    assert 7 in torch.broadcast_shapes(found["x"], found["y"])
    assert all(
        numbers(found)[each] == 1 for each, size in numbers(case).items() if size == 1 and each != slot
    )


def test_the_inner_sizes_of_a_product_move_together_and_plain_numbers_move_alone():
    case = {"a": [64, 32], "b": [32, 16], "groups": 32}
    assert [followers(case, slot) for slot in ("a[0]", "a[1]", "groups")] == [[], ["b[0]"], []]


def test_a_grid_keeps_the_rest_of_its_case():
    case = {"x": (2, 3), "px": 0.5, "flag": True, "dtype": "float16", "label": "mine"}
    axes = Axis(("x[1]",), (4, 5)), Axis(("px",), (1.0,))
    assert grid(case, *axes) == [{"x": (2, n), "px": 1.0, "flag": True, "dtype": "float16"} for n in (4, 5)]
    assert pattern(case, axes) == "x=[2,n] px=m flag=true"
