"""What a sentence has between backticks is code in HTML, and stays as it is in plain text."""

import pandas as pd
import pytest

from perfkit.explore.messages import failure
from perfkit.plumbing.display import Table, View, prose_html, view_html, view_text


@pytest.mark.parametrize(
    ("text", "markup"),
    [
        ("At line 3, `a[i] = b[i];`, it waits.", "At line 3, <code>a[i] = b[i];</code>, it waits."),
        ("`i < n` and `<b>`", "<code>i &lt; n</code> and <code>&lt;b&gt;</code>"),
        ("<b>`alone", "&lt;b&gt;`alone"),
        ("my`name lacks `x`", "my`name lacks <code>x</code>"),
        ("one `line\nand another` line", "one `line\nand another` line"),
    ],
)
def test_a_span_is_code_and_all_of_the_text_is_escaped(text, markup):
    assert prose_html(text) == markup


def test_every_sentence_of_a_result_shows_its_code():
    table = Table(pd.DataFrame({"count": [1]}), "`title`", ["`remark`"])
    view = View("`headline`", ["`note`"], [table], ["`source`"])
    for part in ("headline", "note", "title", "remark", "source"):
        assert f"<code>{part}</code>" in view_html(view)
        assert f"`{part}`" in view_text(view)


def test_quoted_source_keeps_its_backticks():
    assert "<pre>// `n` &lt; 4</pre>" in view_html(View("A listing", body=["// `n` < 4"]))


def test_the_explorer_shows_the_code_in_an_error():
    assert "<code>pk.emulate()</code>" in failure(ValueError("Run it inside `pk.emulate()`."))
