"""Case files: JSON lists, CSV as people and spreadsheets write it, and Paddle's."""

import csv
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.cases import Cases
from perfkit.ops import deform_conv, expand_as, lerp

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")

    def read(content, name=None):
        path = folder / (name or ("mine.csv" if isinstance(content, str | bytes) else "mine.json"))
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return pk.read_cases(path)

    return read


def tensor(shape, dtype="float32"):
    return {"dtype": dtype, "type": "Variable", "shape": shape}


def value(kind, text):
    return {"type": kind, "value": text}


def paddle(**parameters):
    return [{"op": "any", "atol": 1, "repeat": 5000, "config_id": 7, "param_info": parameters}]


@pytest.mark.parametrize(
    "text",
    [
        "rows,cols,dtype\n64,4096,float16\n8,3,\n",
        "\ufeffRows;COLS;DType\r\n64;4096;fp16\r\n;;\r\n\r\n8;3\r\n",
        "Softmax shapes\n\nrows\tcols\tdtype\n64\t4096\thalf\n8\t3\t",
        "Shapes;;;\nby Ann, Bo, Cy, Di;;;\n;rows;cols;dtype\n;64;4096,00;torch.float16\n;8;3;\n",
        'sep=,\n# typed by hand\nrows, cols, dtype,\n"64", 4.096E+03, FP16\n# the odd one\n8.0, 3\n',
        "rows;cols;dtype\r64;4\u00a0096;half\rrows;cols;dtype\r8;3;\r",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, text):
    cases = read(text)
    assert cases == [{"rows": 64, "cols": 4096, "dtype": "float16"}, {"rows": 8, "cols": 3}]
    assert type(cases[0]["cols"]) is int


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,w\n[16, 3],0.5\n"16,3",TRUE\n16x3,None\n', [0.5, True, None]),
        ("x;w\n(16, 3);0,5\n16,3;1,5\ntorch.Size([16, 3]);'fro'\n", [0.5, 1.5, "fro"]),
        ("x,w\n16 × 3,[]\n[16x3],-inf\n", [[], -math.inf]),
    ],
)
def test_cells_hold_shapes_and_values(read, text, expected):
    assert read(text) == [{"x": [16, 3], "w": weight} for weight in expected]


VALUES = st.one_of(
    st.integers(-(10**9), 10**9),
    st.floats(-1, 1),
    st.booleans(),
    st.none(),
    st.lists(st.integers(0, 10**6), max_size=5),
    st.sampled_from(["NCHW", "a, b; c", 'say "so"']),
)


@given(
    st.lists(st.tuples(st.integers(0, 9), VALUES, VALUES), min_size=1, max_size=5), st.sampled_from(",;\t")
)
def test_what_is_written_reads_back(read, tmp_path_factory, rows, delimiter):
    cases = [dict(zip("nab", row, strict=True)) for row in rows]
    folder = tmp_path_factory.mktemp("written")
    with (folder / "cases.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([list("nab"), *([*map(repr, row)] for row in rows)])
    assert pk.read_cases(folder / "cases.csv") == cases
    assert pk.read_cases(Cases(cases).save(folder / "cases.json")) == cases


@given(st.text('ab01,;"[]().-x \n{}:', max_size=40), st.sampled_from(["any.csv", "any.json"]))
def test_any_text_gives_cases_or_an_error_that_names_the_file(read, text, name):
    try:
        outcome = [name for case in read(text, name) if isinstance(case, dict)]
    except ValueError as error:
        outcome = [str(error)]
    assert name in outcome[0]


def test_paddles_values_are_read_by_their_types(read):
    members = {f"x{n}": tensor(f"[{n}L]") for n in (0, 1, 10, 2, 3, 4, 5, 6, 7, 8, 9)}
    parameters = {
        "label": tensor("[]", "int"),
        "many": {"type": "list<Variable>", **members},
        "x": tensor("[-1L, 33, 2048L"),
        "axes": value("tuple", "(1L,)"),
        "dtype": value("string", "float64"),
        "groups": value("string", "None"),
        "keep": value("bool", "False"),
        "order": value("float", "inf"),
        "size": value("long", "7"),
        "text": value("string", "exit(1)"),
    }
    tensors = {"x": [16, 33, 2048], "label_": [], "label_.dtype": "int32", "many": [[n] for n in range(11)]}
    values = {"axes": [1], "dtype_": "float64", "groups": None, "keep": False, "order": math.inf, "size": 7}
    expected = {**tensors, **values, "text": "exit(1)", "dtype": "float32", "label": "case 0"}
    assert read(paddle(**parameters)) == [expected]
    assert [*read(paddle(**dict(reversed(parameters.items()))))[0]] == [*read(paddle(**parameters))[0]]


CONVOLUTION = {
    "x": tensor("[1,4,5,7]"),
    "offset": tensor("[1,36,2,3]"),
    "weight": tensor("[6,2,3,3]"),
    "groups": value("int", "2"),
    "deformable_groups": value("int", "2"),
    "stride": value("list", "[2, 2]"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "parameters", "shapes"),
    [
        (
            lerp.OP,
            {"x": tensor("[-1L, 1L]"), "y": tensor("[16, 3]"), "w": value("float32", "0.5")},
            [(16, 1), (16, 3)],
        ),
        (expand_as.OP, {"y": tensor("[5L, 8L]"), "x": tensor("[5L, 1L]")}, [(5, 1), (5, 8)]),
        (deform_conv.OP, CONVOLUTION, [(1, 4, 5, 7), (1, 36, 2, 3), (6, 2, 3, 3)]),
    ],
    ids=["lerp", "expand_as", "deform_conv"],
)
def test_paddles_files_run_on_our_ops(read, op, parameters, shapes):
    cases = read(paddle(**parameters))
    (point,) = op.points(cases)
    assert [x.shape for x in op.make(*point, CPU) if isinstance(x, torch.Tensor)] == shapes
    (row,) = pk.sweep(op, cases, variants=[*op.peers][:1], device="cpu").rows
    assert (row.status, row.label) == ("ok", "case 0")


def test_a_convolution_that_contradicts_itself_is_refused(read):
    with pytest.raises(ValueError, match=r"case 0 .* offset is \[1, 36, 2, 3\]"):
        deform_conv.OP.points(read(paddle(**CONVOLUTION | {"deformable_groups": value("int", "1")})))


def matrices(M, count, dtype, device):
    return ([torch.randn(M, M, dtype=dtype, device=device) for _ in range(count)],)


def test_keys_meet_the_ops_own_in_any_case_and_count_is_its_own_first(read):
    op = pk.Op("cat", matrices, lambda xs: torch.cat(xs), {"mine": torch.cat}, [])
    (point,) = op.points(read("M,Count,Calls,xs.1.dtype\n3,2,5,half"))
    assert point[0] == {"M": 3, "count": 2, "model calls": 5, "xs.1.dtype": "float16"}
    assert [x.dtype for x in op.make(*point, CPU)[0]] == [torch.float32, torch.float16]
    assert expand_as.OP.points(read("x,other,count\n[1],[4],9"))[0][0]["model calls"] == 9


@pytest.mark.slow
def test_values_take_the_kinds_of_the_ops_own_cases(read):
    cases = read([{"x": 3, "y": "16x3", "weight": "0.5"}, {"x": ["1"], "y": [2.0], "weight": 1.0}])
    assert repr([case for case, _ in lerp.OP.points(cases, ["float32"])]) == repr(
        [{"x": [3], "y": [16, 3], "weight": 0.5}, {"x": [1], "y": [2], "weight": 1.0}]
    )
    with pytest.raises(ValueError, match=r"mine.csv, line 2 .* in field 'y', 'wide' is not a shape"):
        pk.sweep(lerp.OP, read("x,y,weight\n1,wide,0.5"))
    with pytest.raises(ValueError, match=r"mine.json, case 1 .* 'weight'"):
        pk.sweep(lerp.OP, read([{"x": [1], "y": [1], "weight": 1}, {"x": [1], "y": [1]}])[1:])


@pytest.mark.slow
def test_an_export_reads_back_as_its_cases(read, tmp_path):
    def make_inputs(shape, mode, dtype, device):
        return (torch.randn(shape, dtype=dtype, device=device),)

    cases = [
        {"shape": [2, 3], "mode": "a b", "dtype": "float32", "label": "=first", "model calls": 2},
        {"shape": [4], "mode": None, "dtype": "float64", "model calls": 1},
    ]
    op = pk.Op("exp", make_inputs, torch.exp, {"mine": torch.exp}, cases)
    folder = pk.sweep(op, device="cpu").export(tmp_path)
    assert pk.read_cases(folder / "results.json") == pk.read_cases(folder / "results.csv") == cases


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"n": 1}, {"n": 2, "dtype": "fp17"}], "mine.json, case 1, field 'dtype': 'fp17' is not a dtype"),
        ([{"n": 1, "model calls": 0}], "case 0, field 'model calls': 0 is not a number of calls"),
        ([{"x": [2], "x.strides": [-1]}], "case 0, field 'x.strides'"),
        ([[64, 4096]], "case 0: a case must be an object"),
        ({"n": 1}, "must be a list"),
        ([], "no cases"),
        (paddle(x=tensor("[3L, -2L]")), "case 0, field 'x': .* is not a shape"),
        (paddle(x={"type": "Variable", "shape": "[]"}), "field 'x': it has no \"dtype\""),
        (paddle(k=value("int", "2+2")), "field 'k': '2\\+2' is not a number"),
        (paddle(k=value("int", "[2]")), "field 'k': .* not of its type"),
        ('[{"n": 1, "n": 2}]', "'n' twice"),
        ('[{"n": 1}', "cut short"),
        ("\n \n", "is empty"),
        ("64,4096\n", "no header"),
        ("n,n\n1,2\n", "'n' twice"),
        ("title\n\nrows,cols\n1,2\n3,4O96\n", "mine.csv, line 5, field 'cols': '4O96' is not a number"),
        ("rows,cols\n1,2\n3,n/a\n", "line 3, field 'cols': 'n/a' is text in a column of numbers"),
        ("label,rows\na,2\nb,3\nTotal,5\n", "line 4: a row of totals"),
        ("x,w\n16,3,0.5\n", "line 2: '0.5' is under no name"),
        ('x,w\n"16,0.5\n4,1\n', "line 3 is not CSV"),
        ("x,w\n[16,0.5\n", "line 2, field 'x'"),
        ("x;w\n[2];1,5\n", r"Write 1.5 or \[1,5\]"),
        ('rows,cols\n2,"16,384"\n', r"Write 16384 or \[16,384\]"),
        ("rows;cols\n2;4.096\n", "thousands or a fraction"),
        ("rows,größe\n1,2\n".encode("cp1252"), "byte 7 is not UTF-8"),
        pytest.param(" " * (8 * 2**20 + 1), "larger than 8 MiB", id="size"),
        pytest.param([{}] * 10_001, "more than 10,000 cases", id="JSON cases"),
        pytest.param("n\n" + "1\n" * 10_001, "more than 10,000 cases", id="CSV cases"),
        pytest.param("[" * 10**6, "nests more than 16", id="nesting"),
        pytest.param(
            '[{"x": ' + "[" * 17 + "]" * 17 + "}]", "field 'x': it nests more than 16", id="nested field"
        ),
    ],
)
def test_a_bad_file_is_refused_by_name_place_and_cause(read, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(content)
    assert "mine." in str(caught.value)


def test_cases_show_as_a_table_with_their_text_as_text(read):
    cases = read([{"x": [2, 3], "label": "<b>$a$</b>"}, {"x": [], "model calls": 3}])
    assert "&lt;b&gt;" in cases._repr_html_()
    headline, _, headings, _, *rows = map(str.split, repr(cases).splitlines())
    assert (headline, headings) == (["2", "cases"], ["label", "x", "model", "calls"])
    assert rows == [["0", "<b>$a$</b>", "[2,3]"], ["1", "[]", "3"]]
    assert cases.df.x.tolist() == [[2, 3], []]


def test_keys_and_values_are_shown_as_they_must_be_typed():
    cases = Cases([{"out_channels": 16384, "x.requires_grad": True, "speedup": 0.123456, "wait_us": 1e-9}])
    for text in (repr(cases), cases._repr_html_()):
        assert all(word in text for word in (*cases[0], "16384", "0.123456", "1e-09"))


def test_a_long_list_says_that_it_is_cut_and_an_empty_one_is_false():
    shown = repr(Cases({"rows": 1000 + n} for n in range(100)))
    assert shown.startswith("100 cases\nThe first 60 are shown.")
    assert ("1059" in shown, "1060" in shown) == (True, False)
    assert (repr(Cases()), bool(Cases())) == ("0 cases", False)
