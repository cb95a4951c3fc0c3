"""A Python programmer's slip is named on its own line, beside the compiler's words, and no right line is blamed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import perfkit as pk
from perfkit import learn
from perfkit.kernel.compilers import nvcc
from perfkit.learn.exercises import marking
from perfkit.learn.exercises.catalogue import EXERCISES
from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.mistakes import common_mistakes, lost_fractions
from perfkit.learn.exercises.sharing import sharing_mistakes
from perfkit.learn.exercises.syntax import syntax_mistakes
from perfkit.learn.exercises.text import Code

KERNEL = """__global__ void sums(const float* x, float* out, int n, int cols) {{
  int i = threadIdx.x, step = 128;
  float sum = 0;
  {}
  out[i] = sum;
}}
"""
# What stands in line 4, and words from the one thing that is said of it.
SLIPS = {
    "for (; step > 0; step //= 2) {\n  }": "`//` starts a comment",
    "for (; i < n // 4; i++) {\n  }": "`//` starts a comment",
    "int row = i // cols;  // the row": "`//` starts a comment",
    "int row = i // cols": "`//` starts a comment",
    "if (i < n) sum = x[i//32];": "`//` starts a comment",
    "int row = (i + 1) // (n * cols);": "`//` starts a comment",
    "step = 2 ** i;": "no `**`",
    "sum = x[i]**2;": "no `**`",
    "step = 2 ^ i;": "exclusive or",
    "if (not i < n) return;": "Write `!(i < n)`",
    "if (0 <= i < n and step) return;": "does not chain",
    "if (i = 0) return;": "Compare with `==`",
    "sum == 0;": "only compares",
    "sum =+ x[i];": "write `+=`",
    "row = i / cols;": "needs a type",
    "for (k = 0; k < n; k++) sum += x[k];": "needs a type",
    "row: int = 0;": "type comes first",
    "float32 part = 0;": "no `float32`",
    "for k in range(n):": "loop is Python's",
    "for (int k : range(n)) {}": "loop is Python's",
    "for (int k = 0, k < n, k++) {}": "separated by `;`",
    "for (; i < n; i + step) {}": "Write `i += step`",
    "for (int k = k; k < n; k++) {}": "its own garbage",
    "for (int k; k < n; k++) {}": "before it is set",
    "for (; i < n; i++);\n    sum += x[i];": "its whole body",
    "while (step)\n    sum += x[step];\n    step /= 2;": "line 6 is outside it",
    "if (i < n)  // in range\n    sum = x[i];\n    sum *= 2;": "line 6 is outside it",
    "if i < n: return": "in parentheses",
    "if (i < n):\n    sum = 1;": "colon",
    "elif (i < n) {}": "`else if",
    "sum = x[i] if i < n else 0;": "`test ? a : b`",
    "if (i is 0) return;": "no `is`",
    "if (i not in range(n)) return;": "no `in`",
    "while (True) {}": "lower case",
    "auto f = lambda v: v + 1;": "`lambda` is Python's",
    "for (int k : [4, 2, 1]) {}": "no lists",
    "if (i == 0 or 32) return;": "always true",
    "for (; i < n; i++) { float sum = x[i]; }": "a second `sum`",
    "sum = 0f;": "`0.0f`",
    "return None;": "no `None`",
    "if (i) pass;": "no `pass`",
    "sum = 1;  # it's one": "not with `#`",
    "# if the row is short, skip it": "not with `#`",
    '"""Add it up."""': "docstrings",
    "n = len(x);": "its length",
    "n = x.shape[0];": "its length",
    "print(i);": "printf",
    'printf(f"{i}");': "f-strings",
    "sum = math.floor(sum);": "no `math`",
    "cuda.syncthreads();": "Numba",
    "sum = x[i].float();": "no methods",
    "sum = x[i::256];": "no slices",
    "float parts = [0] * 256;": "no lists",
    "i, step = step, i;": "no tuples",
    "sum = x[i, 0];": "before the comma",
    "sum = x[(i, 0, n)];": "before the comma",
    "sum = x[(i + 1) / 2, min(i, n)];": "before the comma",
    "__shared__ int bins[256]; bins = 0;": "does not fill",
    "float parts[4]; if (i) parts = {0};": "does not fill",
    "out = 0.0f;": "does not fill",
    "sum *= 1 / n;": "`1.0f / n`",
    "int part = 0; for (; i < n; i += step) part += x[i];": "drops the fraction",
    "float s[N]; s[i] = sum; __syncthreads(); sum = s[0];": "not `__shared__`",
    "__shfl_down_sync(0xffffffff, sum, 1);": "is not used",
    "sum += x[i]": "missing `;`",
    "__syncthreads()": "missing `;`",
    "sum = (x[i] + 1;": "more `(` than `)`",
    "if (i < n) {\n    sum = 1;": "never closed",
    "step = i mod cols;": "`mod` is not an operator",
    "step = (i / 2) div (n + 1);": "`div` is not an operator",
    "sum = sum x[i];": "missing before `x`",
    "sum = 2x[i];": "missing before `x`",
    "sum = (1 - sum) x[i] + 1;": "missing before `x`",
    "sum = x[i] floorf(sum);": "missing before `floorf`",
    "i = blockIdx.x blockDim.x + i;": "missing before `blockDim.x`",
    "step = min(i n);": "missing before `n`",
    "sum = 0 int k = 1;": "`;` is missing before `int`",
    "for (; step >= 0; step /= 2) {}": "always true",
    "for (; i < n; i += step) { sum = x[i]; }": "replaces `sum`",
    "for (int k = 128; k > 0; k /= 2) sum += __shfl_down_sync(~0u, sum, k);": "only the 32 lanes",
    "out[0] = atomicAdd(&out[0], sum);": "returns the old value",
}
RIGHT = [
    "int total = n * cols;",
    "for (; i < n; i += step) atomicAdd(out + i, x[i]);",
    "int offset = out - x;",
    "sum = x[(i + 1) * min(i, n)] + x[(min(i, n))] + x[min(i, n) + max((i), n)];",
    "{ float part[2]; } float part; part = 0; step = 0; *out = 0;",
    "sum = 1e-5f + 1.5f + 0x1f;",
    "int count = 0; count += x[i] > 0;",
    "int left = floorf(sum), right = (int)sum;",
    "int len = n, range = 2, pass = len * range;",
    "if (i < n and not (step == 1 or step == 2)) sum = 1;",
    "if (i < n)  // n\n    sum = 1;\n  else  // i >= n\n    sum = 2;",
    "for (; i < n; i++)  // step = 1;\n    sum += x[i];",
    "sum = x[i]  // x[i] is ours\n      + x[0];",
    "sum = fmaxf(x[i],  // i\n              x[0]  // 0\n  );",
    "// for k in range(n): sum += x[k] ** 2  # as in Python",
    'printf("# %d // 2 is None\\n", i);',
    "if (i >= n)\n    return;\n    sum = 1;",
    "for (; i < n; i++)\n    if (i)\n      sum += 1;\n    else\n      sum += 2;",
    "for (int k = 0;\n       k < n;\n       k++)\n  {\n    sum += 1;\n    sum += 2;\n  }",
    "#pragma unroll\n  for (int k : {4, 2, 1}) sum += k;",
    "#if N > 1\n  sum = 1;\n#else\n  sum = 2;\n#endif",
    "float mine[256]; for (int k = 0; k < 256; k++) mine[k] = k; sum = mine[0];",
    "float part; if (i) part = 1; else part = 2;",
    "float4 v = {}; float w = v.w, **p = nullptr;",
    "sum = x[i < n ? i : 0] + x[pk::thread_index()] + 1.0f / n;",
    "sum = x[i ^ 2] + x[min(i, n)];",
    "float e = 1e-5f, f = 2.f; sum = (float) i + (unsigned long long) n * 1ull + 0xf;",
    "if (i + 1) step = i xor n; else if (n and(i or step)) return;",
    "for (; i < n; i++) { sum = x[i]; out[i] = sum; }",
    "for (; i < n; i++) sum = fmaxf(sum, x[i]);",
    "for (int k = 16; k > 0; k /= 2) sum += __shfl_down_sync(~0u, sum, k);",
    "step = i * n + \\\n    cols;",
]


def named(source):
    code = Code(source)
    return [*syntax_mistakes(code), *common_mistakes(code), *lost_fractions(code)]


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named_once_and_on_its_own_line(slip):
    [mistake] = named(KERNEL.format(slip))
    assert (mistake.line, SLIPS[slip] in mistake.advice) == (4, True), mistake


@pytest.mark.parametrize("lines", RIGHT)
def test_a_right_line_is_not_blamed(lines):
    assert named(KERNEL.format(lines)) == []


@pytest.mark.parametrize("name", EXERCISES)
def test_nothing_is_named_in_a_solution_or_a_starting_point(name):
    assert [*named(EXERCISES[name].solution), *named(EXERCISES[name].start)] == []


FIRST = "blockIdx.x * blockDim.x + threadIdx.x"
# What stands in line 4 of a kernel whose 4 blocks of 256 threads share `n` elements, and all that is said of it.
SHARING = {
    f"for (int k = {FIRST}; k < n; ++k) sum += x[k];": ["step is 1, but 1,024 threads"],
    f"for (int k = {FIRST}; k < n; k = k + 4 * 512) sum += x[cols + k];": ["leave elements out"],
    f"int k = {FIRST}; while (k < n) {{ sum += x[k]; k += step; }}": ["step is 128"],
    "for (int k = i; k < n; k += gridDim.x * blockDim.x) sum += x[k];": ["Every block starts"],
    "for (int k = 0; k < n; k++) sum += x[k];": ["Every thread starts", "step is 1,"],
    f"for (int k = {FIRST}; k < n; k += 1024) sum += x[i];": ["never uses `k`"],
    f"for (int k = {FIRST}; k < n; k += gridDim.y * blockDim.x) sum += x[k];": ["step is 256"],
    f"for (int k = {FIRST}; k < n; k += gridDim.x * gridDim.y * blockDim.x) sum += x[k];": [],
    "int row = blockIdx.y * blockDim.y + threadIdx.y;": ["`blockIdx.y` is always 0"],
    f"for (int k = {FIRST}; k < n; k += (long long)(blockDim.x * gridDim.x)) sum += x[k];": [],
    f"for (int k = {FIRST}; k < n; k += 2048) sum += x[k] + x[k + 1024];": [],
    f"step *= 8; for (int k = {FIRST}; k < n; k += step) sum += x[k];": [],
    "if (i == 0) for (int k = i; k < n; k++) sum += x[k];": [],
    "if (i) return; for (int k = i; k < n; k++) sum += x[k];": [],
    "for (int k = i; k < 256; k += 256) sum += x[k];": [],
    "for (int k = 0; k < n; k++) sum += x[k * cols + i];": [],
    "int flat = threadIdx.y * blockDim.x + threadIdx.x;": [],
}


@pytest.mark.parametrize("lines", SHARING)
def test_a_loop_is_blamed_only_if_it_cannot_fit_the_launch(lines):
    launch = Launch({"n": 5000, "cols": 50}, grid=[4], block=256)
    mistakes = [*sharing_mistakes(Code(KERNEL.format(lines)), launch, is_grid_wide=True)]
    assert [mistake.line for mistake in mistakes] == [4] * len(SHARING[lines]), mistakes
    assert all(words in found.advice for words, found in zip(SHARING[lines], mistakes, strict=True)), mistakes


ROUND = "step /= 2) {\n    __syncthreads();  // all of the last round is written before any of it is read"
TREE, LAST = "sums[t] += sums[t + step];", "if (t == 0) out[blockIdx.x] = sums[0];"
SUM = "float sum = 0;\n  for (int i = t; i < cols; i += 256) sum += row[i];"
ADD, VECTOR = "if (threadIdx.x == 0) atomicAdd(&out[blockIdx.y], sum);", "((const float4*)x)[i]"
# The exercise, an edit of its solution, the lines that are quoted, what is said, and what must not be.
ANSWERS = {
    "// in a header": ("block_sum", "step /= 2", "step //= 2", {9}, "`//`.*compiler says", "closes nothing"),
    "// in an index": (
        "banks",
        "tile[i / 32]",
        "tile[i // 32]",
        {5},
        "line 5.*`//`.*compiler says",
        "Line 6",
    ),
    "no semicolon": ("coalescing", "i / cols;", "i / cols", {4}, "missing `;`.*compiler says", "undefined"),
    "no brace": ("block_sum", f"{TREE}\n  }}", TREE, {9}, "never closed.*compiler says", "Line 1:"),
    "no type": ("gradient", "float f =", "f =", {10}, "needs a type.*compiler says", "Line 13"),
    "two typos": ("bounds", "gridDim.x * blockDim", "griddim.x * blockDim", {2}, "mean `gridDim`", "type"),
    "out of scope": ("block_sum", "= sums[0]", "= sums[step]", {13}, "only inside the braces", "Did you"),
    "a whole tensor": ("bounds", "a * x[i]", "a * x", {4}, "Take one element", "Python"),
    "a right int": (
        "coalescing",
        "if (i >= rows * cols)",
        "int total = rows * cols;\n  if (i > total)",
        {7},
        "out of range",
        "fraction",
    ),
    "indentation for braces": (
        "block_sum",
        f"{ROUND}\n    if (t < step) {TREE}\n  }}",
        f"step /= 2)\n    if (t < step) {TREE}\n    __syncthreads();",
        {8, 9, 10},
        "Line 9: Indentation",
        "barrier is missing",
    ),
    "all add to the result": (
        "block_sum",
        LAST,
        "out[blockIdx.x] += sum;",
        {13},
        "one thread",
        "barrier|atomic",
    ),
    "all add to a bin": (
        "histogram",
        "atomicAdd(&bins[x[i]], 1)",
        "bins[x[i]] += 1",
        {8},
        "atomicAdd",
        "barrier",
    ),
    "a round that reads what it writes": (
        "block_sum",
        TREE,
        "sums[t] = sums[2 * t] + sums[2 * t + 1];",
        {11},
        "same two barriers",
        "barrier is missing",
    ),
    "not shared": (
        "block_sum",
        "__shared__ float sums[256]",
        "const int N = 256; float sums[N]",
        {7},
        "not `__shared__`",
        "overflow|has inf",
    ),
    "i = i": ("bounds", "int i = blockIdx.x", "int i = i + blockIdx.x", {3, 4}, "own garbage", "negative"),
    "an index of -1": ("block_sum", "= sums[0]", "= sums[-1]", {13}, "not count from the end", "n - 1"),
    "a fixed step": ("bounds", "i += threads", "i += 8192", {3}, "from `gridDim.x`", "Solved"),
    "a fixed step in bins": ("histogram", "i += threads", "i += 8192", {7}, "from `gridDim.x`", "Solved"),
    "a fixed step in a row": ("split_sum", "i += threads", "i += 1024", {13}, "1,024, but 2,048", "Solved"),
    "a step of one": ("bounds", "i += threads", "i++", {3}, "step is 1, but 1,024.*512 times", "Wrong"),
    "a step of one vector": ("wide_loads", "i += threads", "i++", {5}, "step is 1,", "was right with"),
    "mod": ("coalescing", "i % cols", "i mod cols", {5}, "`mod`.*`%`.*compiler says", "missing"),
    "a product with no star": ("bounds", "a * x[i]", "a x[i]", {4}, r"its `\*`.*compiler says", "`;`"),
    "no semicolon after three lines": (
        "broadcast",
        "x[i0 * stride0 + i1 * stride1 + i2 * stride2];",
        "x[i0 * stride0 + \\\n    i1 * stride1 +\n    i2 * stride2]",
        {8},
        "missing `;`.*compiler says",
        "Line 9",
    ),
    "range's arguments": ("bounds", "i < n; i += threads", "n; threads", {3}, "changes `n`", "line 4"),
    "halving for ever": ("block_sum", "step > 0", "step >= 0", {9}, "Write `step > 0`", "line 10"),
    "a float for a float4": ("wide_loads", "((const float4*)x)[i]", "x[i]", {6}, "four floats", "tuple"),
    "half a mask": ("shuffles", "0xffffffff", "0xffff", {2}, "wrong mask", "deadlock"),
    "a part of each row": ("split_sum", "i < cols", "i < cols / 2", set(), "read only 8,192", "step"),
    "all add to a shared scalar": (
        "block_sum",
        SUM,
        "__shared__ float sum; sum = 0;\n  for (int i = t; i < cols; i += 256) sum += row[i];",
        {4, 8},
        "add to `sum` at line 5, no barrier can cure.*atomicAdd",
        "barrier is missing",
    ),
    "one thread adds too soon": (
        "block_sum",
        f"for (int step = 128; step > 0; {ROUND}\n    if (t < step) {TREE}\n  }}",
        "if (t == 0) for (int k = 1; k < 256; k++) sums[0] += sums[k];",
        {8, 9},
        "barrier is missing",
        "atomicAdd",
    ),
    "all add through a variable": (
        "histogram",
        "atomicAdd(&bins[x[i]], 1);",
        "{ int seen = bins[x[i]];\n  bins[x[i]] = seen + 1; }",
        {8, 9},
        "undo the other. Use `atomicAdd`",
        "barrier",
    ),
    "a round through a variable": (
        "block_sum",
        f"if (t < step) {TREE}",
        "float next = sums[t] + sums[(t + step) % 256];\n    sums[t] = next;",
        {11, 12},
        "barrier is missing",
        "undo the other",
    ),
    "neighbours with no loop": (
        "block_sum",
        LAST,
        "__syncthreads(); sums[t] += sums[t ^ 1];",
        {13},
        "same two barriers",
        "barrier is missing",
    ),
    "all clear the sum": (
        "split_sum",
        ADD,
        f"out[blockIdx.y] = 0;\n  {ADD}",
        {15, 16},
        "do not clear it at line 15",
        "barrier|syncthreads",
    ),
    "each block clears the sum": (
        "split_sum",
        ADD,
        f"if (threadIdx.x == 0) out[blockIdx.y] = 0;\n  __syncthreads(); {ADD}",
        {15, 16},
        "do not clear it at line 15",
        "`atomicAdd`",
    ),
    "one thread clears the sum": (
        "split_sum",
        ADD,
        f"if (threadIdx.x + blockIdx.x == 0) out[blockIdx.y] = 0;\n  {ADD}",
        {15, 16},
        "do not clear it at line 15",
        "barrier|syncthreads",
    ),
    "one block clears the sum, and waits": (
        "split_sum",
        ADD,
        f"if (threadIdx.x + blockIdx.x == 0) out[blockIdx.y] = 0;\n  __syncthreads(); {ADD}",
        {15, 16},
        "do not clear it at line 15",
        "barrier is missing",
    ),
    "one thread clears the bins": (
        "histogram",
        "bins[t] = 0;\n  __syncthreads();",
        "if (t == 0) for (int k = 0; k < 256; k++) bins[k] = 0;",
        {4, 7},
        "barrier is missing",
        "do not clear",
    ),
    "one thread clears a total": (
        "block_sum",
        LAST,
        "__shared__ float total; if (t == 0) total = 0; atomicAdd(&total, sum);\n"
        "  __syncthreads(); out[blockIdx.x] = total;",
        {13},
        "barrier is missing.*updates it atomically.*`__syncthreads",
        "do not clear",
    ),
    "a barrier in a call that one thread makes": (
        "split_sum",
        f"sum = block_total(sum);\n  {ADD}",
        ADD.replace("sum", "block_total(sum)"),
        {5, 14},
        "each call of `block_total`.*line 14",
        "is missing",
    ),
    "a view": (
        "wide_loads",
        VECTOR,
        "x.view(float4)[i]",
        {6},
        r"no methods.*`\(const float4\*\)x`",
        "one element",
    ),
    "a stride": (
        "broadcast",
        "i0 * stride0",
        "i0 * x.stride(0)",
        {6},
        "no methods or attributes",
        "one element|float4",
    ),
    "a number's method": (
        "gradient",
        "floorf(position)",
        "position.floor()",
        {9},
        "A number has no methods",
        "tensor",
    ),
    "a pointer to other numbers": (
        "block_sum",
        "const float* row",
        "const int* row",
        {2},
        "does not compile",
        "one element",
    ),
    "a cleared array": (
        "histogram",
        "bins[t] = 0",
        "bins = 0",
        {4},
        "does not fill.*compiler says",
        "`const`",
    ),
    "a tuple as an index": (
        "broadcast",
        "i0 * stride0 + i1 * stride1 + i2 * stride2",
        "(i0, i1, i2)",
        {6},
        "before the comma",
        "another tensor",
    ),
    "a step over all rows": (
        "split_sum",
        "= gridDim.x *",
        "= gridDim.x * gridDim.y *",
        {13},
        "step is 8,192, but 1,024",
        "was right with",
    ),
    "rows of 33": ("banks", "i / 32][i % 32", "i / 33][i % 33", {10}, r"`tile\[248\]\[8\]`", "8192"),
}


def edited(name, old, new):
    exercise = learn.exercise(name)
    assert old in exercise.solution
    return exercise.check(exercise.solution.replace(old, new))


def assert_points_at_the_cause(answer):
    *edit, lines, said, unsaid = ANSWERS[answer]
    feedback = edited(*edit)
    text = " ".join([feedback.headline, *feedback.details])
    assert (feedback.status, set(feedback.lines)) == ("wrong", lines), feedback
    assert re.search(said, text), feedback
    assert not re.search(unsaid, text), feedback
    return text


@pytest.mark.slow
@pytest.mark.parametrize("answer", ANSWERS)
def test_the_feedback_points_at_the_cause_and_at_nothing_else(answer):
    assert_points_at_the_cause(answer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        "mod",
        "a product with no star",
        "a whole tensor",
        "a view",
        "a stride",
        "a number's method",
        "a pointer to other numbers",
        "a cleared array",
    ],
)
def test_the_advice_is_the_same_with_only_a_cpp_compiler(answer, monkeypatch):
    def refuse(*_):
        raise pk.kernel.KernelError("CuPy is not installed.")

    monkeypatch.setattr("perfkit.kernel.compilers.compile_cubin", refuse)
    # g++ and clang put code in single quotes, and NVIDIA's compilers in double ones.
    assert '"' not in assert_points_at_the_cause(answer)


@pytest.mark.slow
def test_a_step_that_only_repeats_work_is_right_and_is_named():
    feedback = edited("bounds", "i += threads", "i += blockDim.x")
    assert (feedback.status, 3 in feedback.lines) == ("slow", True), feedback
    assert "step is 256, but 8,192 threads" in feedback.details[0]


@pytest.mark.slow
def test_code_is_shown_as_code_and_the_learners_text_stays_text():
    page = edited("gradient", "left >= 0 && left < cols,", "0 <= left<cols, /* <b>`x`</b> */")._repr_html_()
    assert "<code>0 &lt;= left&lt;cols</code>" in page
    assert "/* &lt;b&gt;`x`&lt;/b&gt; */" in page
    assert page.count("`") == 2


@pytest.mark.slow
def test_every_slip_in_an_answer_is_named_at_once():
    body = "  # my first\n  i = threadIdx.x;\n  for k in range(i, n):\n    out[k] = a * x[k] + y[k]\n"
    feedback = learn.exercise("bounds").check(f"{learn.exercise('bounds').declaration} {{\n{body}}}")
    assert sorted(feedback.lines) == [2, 3, 4, 5], feedback


@pytest.mark.slow
def test_and_or_and_not_are_good_c():
    assert edited("gradient", "left >= 0 && left < cols", "not (left < 0 or left >= cols) and true").passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [("floorf(", "std::floor(", "`floorf`"), ("i - col;", "i - col + 0 * pow(2, col);", "`1 << n`")],
)
def test_what_only_nvcc_takes_is_solved_or_is_told_what_to_use(old, new, advice, monkeypatch):
    monkeypatch.setattr(nvcc, "path", lambda: None)
    feedback = edited("gradient", old, new)
    assert feedback.passed or advice in " ".join(feedback.details), feedback


@pytest.mark.slow
def test_a_broken_cupy_is_not_the_learners_fault(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('libnvrtc.so.12: no such file')")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from perfkit import learn
bounds = learn.exercise("bounds")
print(bounds.check(bounds.solution).status)
print(bounds.check(bounds.solution.replace("gridDim", "griddim")).headline)
print(bounds.check(bounds.solution.replace("a * x", "a x")).details[0].partition(".")[0])
"""
    root = Path(pk.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "solved",
        "It does not compile, at line 2.",
        "Line 4: An operator is missing before `x`",
    ], result.stderr


@pytest.mark.slow
def test_with_a_gpu_and_a_mismatched_cupy_the_verdict_stands_and_the_cure_is_given(monkeypatch):
    def refuse(*_):
        raise pk.kernel.KernelError("CuPy is built for CUDA 12, and torch for 13.")

    monkeypatch.setattr("perfkit.kernel.compilers.compile_cubin", refuse)
    monkeypatch.setattr(marking, "has_gpu", lambda: True)
    feedback = edited("bounds", "", "")
    assert (feedback.status, feedback.times) == ("solved", None)
    assert "no fault of your kernel. CuPy is built for CUDA 12" in feedback.details[-1]
