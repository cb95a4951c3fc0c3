"""Ordinary spreadsheets reach a sweep as they were meant, or the message names the column and what to do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.cases import Cases
from perfkit.ops import lerp


def matrix(rows, cols=4, *, dtype, device):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


OP = pk.Op("neg", matrix, lambda x: -x, {"mine": torch.neg}, [{"rows": 2, "cols": 2}])
CLEAN = [{"rows": 8, "cols": 64}, {"rows": 16, "cols": 32}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "mine.csv"

    def read(text):
        path.write_text(text, encoding="utf-8")
        return pk.read_cases(path)

    return read


def swept(cases, op=OP):
    return [case for case, _ in op.points(cases)]


@pytest.mark.parametrize(
    "text",
    [
        "#,Rows,Cols\n1,8,64\n# skipped\n3,16,32\n",
        "No.;Rows;Cols\n1.;8;64\n2.;16;32\n",
        ",rows,cols\n0,8,64\n5,16,32\n",
        "Unnamed: 0,rows,cols\n0,8,64\n1,16,32\n",
        "Shapes (v2)\nRows (tokens),Cols [hidden]\n8,64\n16,32\n",
        "# my shapes\n# rows,cols\n8,64\n16,32\n",
        "# shapes, by Ann\nrows,# cols\n# small, medium\n8,64\n# 1,1\n16,32\n",
        'Rows,Cols,Notes\n8,64,3 heads (see #12)\n16,32,"[old], 1,5"\n',
        "Comment,Rows,Cols,Notes 2\n# of heads,8,64,7\n,16,32,n/a\n",
    ],
)
def test_row_numbers_units_and_commentary_read_like_a_clean_file(read, text):
    assert swept(read(text)) == CLEAN


@pytest.mark.parametrize(
    "name", ["model calls", "Model Calls", "model_calls", "MODEL-CALLS", "ModelCalls", "# calls", "Count"]
)
def test_the_model_calls_column_has_any_usual_spelling(read, name):
    assert swept(read(f"rows,{name}\n8,12\n")) == [{"rows": 8, "model calls": 12}]


OPTIONAL = {
    "cols": st.integers(1, 10**6),
    "label": st.sampled_from(["0", "# heads", "layers.0, layers.1", "/encoder/Add", "3 x [a]"]),
    "dtype": st.sampled_from(["float16", "float32"]),
    "model calls": st.integers(1, 5000),
    "x.strides": st.lists(st.integers(0, 5000), min_size=2, max_size=2),
    "x.dtype": st.just("bfloat16"),
    "x.requires_grad": st.booleans(),
}


@given(
    st.lists(st.fixed_dictionaries({"rows": st.integers(1, 99)}, optional=OPTIONAL), min_size=1, max_size=4),
    st.booleans(),
)
def test_a_table_of_cases_reads_back(read, cases, index):
    assert read(Cases(cases).df.to_csv(index=index)) == cases


@pytest.mark.parametrize("index", [True, False])
def test_captured_cases_read_back(read, index):
    op = pk.Op("silu", matrix, torch.nn.functional.silu, {"mine": torch.nn.functional.silu}, OP.cases)
    model = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Linear(8, 32), torch.nn.SiLU())
    captured = pk.capture(model, (torch.randn(8, 4).T,), op)
    assert swept(read(captured.df.to_csv(index=index)), op) == captured


def test_a_label_may_start_like_a_comment(read):
    text = "label,rows\n# by Ann, in May\n# heads,8\n#\nplain,16\n# Total,24\n"
    assert read(text) == [{"label": "# heads", "rows": 8}, {"label": "plain", "rows": 16}]


@pytest.mark.parametrize(
    ("cells", "rows"),
    [
        (["512", "16,384", "1,048,576"], [512, 16_384, 1_048_576]),
        (["1,234,567"], [1_234_567]),
    ],
)
def test_thousands_are_no_shape(read, cells, rows):
    text = "rows\n" + "".join(f'"{cell}"\n' for cell in cells)
    assert [case["rows"] for case in swept(read(text))] == rows


def test_a_shape_that_looks_like_thousands_stays_one_where_the_op_has_shapes(read):
    (case, *_) = swept(read('x,y,weight\n"16,224,224",1,0.5\n'), lerp.OP)
    assert case["x"] == [16, 224, 224]


def test_rows_of_one_shape_keep_every_label(read):
    cases = read("label,rows,calls\n,8,1\nq_proj,8,2\nk_proj,8,3\nq_proj,8,4\nmlp,9,1\n")
    rows = pk.sweep(OP, cases, variants=["mine"], device="cpu", progress=False).rows
    assert [(row.label, row.calls) for row in rows] == [("q_proj, k_proj", 10), ("mlp", 1)]


def test_an_op_gets_the_commentary_that_it_takes(read):
    op = pk.Op("tone", lambda note, dtype, device: torch.ones(note), torch.neg, {"mine": torch.neg}, [])
    assert swept(read("Note,Comment\n3,low\n"), op) == [{"note": 3}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows,colz\n8,64\n", r"line 2 .* 'colz' \(did you mean 'cols'\?\)\. Rename or delete"),
        ("rowz,Owner\n8,Ann\n", r"'rowz' \(did you mean 'rows'\?\) or 'owner'.* 'notes'"),
        ("rows,GB/s\n8,900\n", "no parameter 'gb/s'"),
        ("#,rows\n12,8\n12,9\n", "no parameter '#'"),
        (",rows\n64,8\n128,9\n", "'64' is under no name in the header. Name or delete"),
        ("rows,calls,model calls\n8,1,2\n", "'calls' and 'model calls' both stand for"),
        ('rows\n512\n"1,234,567"\n', r"line 3, field 'rows': .* Write 1234567 or \[1,234,567\]"),
        ("rows,owner\n8,2nd team\n", "field 'owner': .* 'single quotes'"),
    ],
)
def test_a_column_that_may_matter_is_never_dropped(read, text, message):
    with pytest.raises(ValueError, match=message):
        swept(read(text))


@pytest.mark.parametrize("error", ["#REF!", "#N/A", "#DIV/0!", "#NAME?", "#BEZUG!"])
@pytest.mark.parametrize("rows", ["8,64\n{0},{0}", "8,64\n{0},128", "8,64\n16,{0}", "{0},{0}\n8,64"])
def test_a_failed_formula_is_no_comment_and_no_value(read, rows, error):
    with pytest.raises(ValueError, match=r"line [23].*(rows|cols).*spreadsheet formula"):
        read(f"rows,cols\n{rows.format(error)}\n")
