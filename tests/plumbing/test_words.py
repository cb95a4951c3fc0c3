"""How messages spell a list of names."""

import pytest

from perfkit.plumbing.words import first_few


@pytest.mark.parametrize(
    ("names", "words"),
    [("", ""), ("a", "a"), ("ab", "a and b"), ("abc", "a, b and c"), ("abcde", "a, b, c and 2 more")],
)
def test_a_list_of_names_ends_with_and(names, words):
    assert first_few(list(names)) == words
