"""Shapes and values as people type them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfkit.cases import dtype_name, parse_shape, parse_value

SPELLINGS = [
    str,
    lambda shape: str(tuple(shape)),
    lambda shape: str(torch.Size(shape)),
    *(
        lambda shape, between=between: between.join(map(str, shape)) or "[]"
        for between in (",", "x", " × ", " ")
    ),
]


@given(st.lists(st.integers(0, 10**10), max_size=6), st.sampled_from(SPELLINGS))
def test_a_shape_reads_back_however_it_is_written(shape, spell):
    assert parse_shape(f" {spell(shape)} ") == shape


@pytest.mark.parametrize("text", ["", "16,,3", "-1,3", "1.5", "sixteen", "16x", "[[1],[2]]", "1e3", "4,096"])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(ValueError, match="is not a shape"):
        parse_shape(text)


@pytest.mark.parametrize(
    ("text", "examples", "value"),
    [
        ("8", [4], 8),
        ("8", [[4]], [8]),
        ("1", [0.5, [2]], 1.0),
        ("[1]", [0.5, [2]], [1]),
        ("True", [False], True),
    ],
)
def test_a_value_is_read_as_its_examples_are(text, examples, value):
    found = parse_value(text, examples)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "examples", "message"), [("0,5", [0.5, [2]], r"0\.5 or \[0,5\]"), ("2.5", [4], "such as 4")]
)
def test_a_doubtful_value_is_not_guessed(text, examples, message):
    with pytest.raises(ValueError, match=message):
        parse_value(text, examples)


def test_dtypes_go_by_their_usual_names():
    assert {dtype_name(name) for name in ("half", " FP16", "torch.float16", torch.half)} == {"float16"}
