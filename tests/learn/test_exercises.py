"""Each solution passes, and each starting point and common mistake gets feedback that names its fault."""

import re

import pytest
import torch

import perfkit as pk
from perfkit import learn
from perfkit.learn.exercises.catalogue import EXERCISES

EVERY_EXERCISE = pytest.mark.parametrize("name", EXERCISES)
STARTS = {
    "bounds": ("wrong", r"out of range, at line 3.*Thread 232 of block 3 reads `x\[1000\]`"),
    "coalescing": ("slow", r"8\.0× as many 32-byte sectors.*6 \|"),
    "block_sum": ("slow", "2,500 times, and an even share is 10"),
    "broadcast": ("wrong", r"reads `x\[4\]`, but `x` has 4 elements"),
    "wide_loads": ("slow", "16 bytes at a time: 0% of `x`"),
    "shuffles": ("slow", "8 times, and a thread joins no shuffles"),
    "split_sum": ("slow", "busiest block accesses `x` 9,001 times"),
    "accumulator": ("wrong", "should be 1.49.*overflows"),
    "gradient": ("wrong", r"`grad_x\[\d+, 0\]` is .*`grad_offset\[\d+, [012]\]` is"),
    "banks": ("slow", r"at line 10, shared memory takes 3\d\.\d× the passes.*10 \|"),
    "histogram": ("slow", r"A block sends 1,251 atomics to global memory.*4 \|"),
}
BARRIER = "__syncthreads();  // all of the last round is written before any of it is read"
TREE = "if (t < step) sums[t] += sums[t + step];"
LAST = "if (t == 0) out[blockIdx.x] = sums[0];"
# The exercise, an edit of its solution, and what is then said.
MISTAKES = {
    "off by one": ("bounds", "i < n", "i <= n", r"reads `x\[1024\]`, but `x` has 1,024"),
    "no loop": ("bounds", "i += threads", "i = n", r"No thread writes 11,809 .* first is `out\[8192\]`"),
    "one thread does it all": (
        "bounds",
        "int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += threads",
        "int i = 0; blockIdx.x + threadIdx.x == 0 && i < n; i++",
        "20,001 times, and an even share is 3",
    ),
    "no step": ("bounds", "i += threads", "i += 0", "An endless loop, at line 3"),
    "no semicolon": ("bounds", "y[i];", "y[i]", r"does not compile, at line [45].*missing `;`"),
    "a typo": ("bounds", "gridDim", "griddim", r"does not compile, at line 2.*griddim"),
    "no closing brace": ("bounds", "  }\n", "", r"`\{` is never closed"),
    "renamed": ("bounds", "scale_and_add", "mine", "declaration has changed.*scale_and_add"),
    "a parameter less": ("bounds", "float a, ", "", "declaration has changed"),
    "a null pointer": ("bounds", "y[i]", "((float*)64)[i]", "far out of range, at line 4"),
    "half swapped": ("coalescing", "i / cols", "i / rows", r"out of range|No thread writes"),
    "no barrier": (
        "block_sum",
        BARRIER,
        "",
        r"barrier is missing.*writes `sums\[1\]` at line 8.*reads it at line 11",
    ),
    "one barrier for all rounds": (
        "block_sum",
        f"for (int step = 128; step > 0; step /= 2) {{\n    {BARRIER}",
        "__syncthreads(); for (int step = 128; step > 0; step /= 2) {\n",
        "barrier is missing.*in every round",
    ),
    "a barrier inside the if": (
        "block_sum",
        f"{TREE}\n  }}",
        "if (t < step) { sums[t] += sums[t + step]; __syncthreads(); }\n  }",
        "different barriers",
    ),
    "down to zero": ("block_sum", "step > 0", "step >= 0", "An endless loop, at line 9"),
    "from the whole block": ("block_sum", "step = 128", "step = 256", "out of range, at line 11.*Index 256"),
    "a round short": ("block_sum", "step > 0", "step > 1", r"Wrong: 8 of the 8 .*`out\[0\]` is"),
    "shared memory taken for zero": ("block_sum", "sums[t] = sum", "sums[t] += sum", "read before it is set"),
    "every thread writes its own": (
        "block_sum",
        LAST,
        "out[blockIdx.x] = sum;",
        r"race to write.*`out\[0\]`",
    ),
    "adding to the result": (
        "block_sum",
        LAST,
        "atomicAdd(&out[blockIdx.x], sum);",
        "does not start at zero",
    ),
    "one thread adds the parts": (
        "block_sum",
        TREE,
        "if (t == 0) for (int i = step; i < 2 * step; i++) sums[0] += sums[i];",
        "accesses shared memory 767 times",
    ),
    "a stretch for each thread": (
        "block_sum",
        "int i = t; i < cols; i += 256",
        "int n = (cols + 255) / 256, i = t * n; i < min(cols, t * n + n); i++",
        "as many 32-byte sectors",
    ),
    "never set": (
        "block_sum",
        "float sum = 0;",
        "float sum;",
        "Wrong.*Line 4: `sum` is used before it is set",
    ),
    "not shared": ("block_sum", "__shared__ ", "", "Line 7: `sums` is not `__shared__`"),
    "an int for a sum": ("block_sum", "float sum =", "int sum =", "drops the fraction"),
    "no parentheses": ("block_sum", "__syncthreads();", "__syncthreads;", "does nothing without"),
    "too much shared memory": (
        "block_sum",
        "sums[256]",
        "sums[100000]; sums[99999] = 0; t += sums[t] > 1e9",
        "too large",
    ),
    "only a barrier inside the if": (
        "block_sum",
        f"{BARRIER}\n    {TREE}",
        "if (t < 2 * step) { __syncthreads(); if (t < step) sums[t] += sums[t + step]; }",
        "Only 128 of the block's 256 threads reach the barrier at line 10",
    ),
    "a block's step": ("bounds", "i += threads", "i += threads / 2", "written 1.8 times each"),
    "a huge array": ("bounds", "  for (", "  float big[1000000]; big[n] = 0; for (", "`big` is too large"),
    "Python's division": ("coalescing", "i / cols", "i // cols", "Line 4: `//` starts a comment"),
    "Python's if": ("coalescing", "(i >= rows * cols) return;", "i >= rows * cols:\n return;", "is Python's"),
    "Python's loop": ("accumulator", "(int row = 0; row < rows; row++)", "row in range(rows):", "Python's"),
    "two indices": ("coalescing", "out[row * cols + col]", "out[row, col]", "before the comma"),
    "a no-break space": (
        "coalescing",
        "int row =",
        "int\N{NO-BREAK SPACE}row =",
        "Line 4: .* no-break space",
    ),
    "every thread does the tail": (
        "wide_loads",
        "if (tail < n) out",
        "for (tail = n / 4 * 4; tail < n; tail++) out",
        "repeat each other's work",
    ),
    "no remainder": ("broadcast", "i / size2 % size1", "i / size2", r"reads `x\[3\]`, but `x` has 3"),
    "coordinates in the wrong order": (
        "broadcast",
        "i / size2 / size1",
        "i % size0",
        r"Wrong: .*`out\[0, 0, 1\]` is",
    ),
    "no tail": ("wide_loads", "tail < n", "false", r"No thread writes 3 of them. The first is `out\[1000\]`"),
    "a vector too many": ("wide_loads", "i < n / 4", "i < (n + 3) / 4", r"reads `[xy]\[1003\]`"),
    "a vector at any index": (
        "wide_loads",
        "((const float4*)x)[i]",
        "*(const float4*)&x[i]",
        "misaligned, at line 6",
    ),
    "scalar stores": (
        "wide_loads",
        "((float4*)out)[i] = make_float4(",
        "float* o = out + 4 * i; auto put = [&](float p, float q, float r, float s) "
        "{ o[0] = p, o[1] = q, o[2] = r, o[3] = s; }; put(",
        "0% of `out`",
    ),
    "every lane stores": ("shuffles", "if (t % 32 == 0) ", "", r"race to write one element.*`sums\[0\]`"),
    "no barrier between warps": ("shuffles", "__syncthreads();", "", "barrier is missing"),
    "half a warp": ("shuffles", "step = 16", "step = 8", "Wrong: 8 of the 8"),
    "too few lanes": ("shuffles", "t >= 32", "t >= 8", "inactive lane.*All 32 lanes"),
    "a shuffle inside an if": (
        "shuffles",
        "sum = warp_total(sum);",
        "if (t % 32 == 0) sum = warp_total(sum);",
        "deadlock.*All 32 lanes",
    ),
    "a plain addition": (
        "split_sum",
        "atomicAdd(&out[blockIdx.y], sum)",
        "out[blockIdx.y] += sum",
        r"Two blocks race.*block \(0, 0\).*block \(1, 0\).*atomicAdd",
    ),
    "an atomic for each thread": (
        "split_sum",
        "sum = block_total(sum);\n  if (threadIdx.x == 0)",
        "",
        "256 atomic updates",
    ),
    "every block adds the whole row": (
        "split_sum",
        "int i = blockIdx.x * blockDim.x + threadIdx.x; i < cols; i += threads",
        "int i = threadIdx.x; i < cols; i += blockDim.x",
        "Line 13: Every block starts this loop at the same `i`",
    ),
    "a warp adds the total": ("split_sum", "if (threadIdx.x == 0) atomic", "atomic", "a constant factor, 32"),
    "rounded before the division": (
        "accumulator",
        "sum / rows",
        "__half2float(__float2half(sum)) / rows",
        "overflows",
    ),
    "a row too many": ("accumulator", "row < rows", "row <= rows", r"out of range, at line 5.*`x\[600\]`"),
    "no atomics": (
        "gradient",
        "atomicAdd(&grad_x[row_start + left], (1 - f) * grad[i])",
        "grad_x[row_start + left] += (1 - f) * grad[i]",
        "Thread .* writes `grad_x",
    ),
    "negative positions dropped": (
        "gradient",
        "(int)floorf(position)",
        "position < 0 ? -9 : (int)position",
        r"`grad_x\[\d+, 0\]` is",
    ),
    "an even padding": ("banks", "[256][33]", "[256][34]", r"Bank conflicts: at line 10.* 2\.0× the passes"),
    "a row of padding": ("banks", "[256][33]", "[257][32]", "Bank conflicts: at line 10"),
    "rows too short": ("banks", "[256][33]", "[256][31]", "out of range, at line 5"),
    "no tile": ("banks", "sum += tile[t][k]", "sum += x[(first + t) * 32 + k]", "as many 32-byte sectors"),
    "the padding is summed": ("banks", "k < 32", "k < 33", "read before it is set"),
    "no barrier after the copy": ("banks", "__syncthreads();", "", "barrier is missing"),
    "one thread sums every row": (
        "banks",
        "if (first + t >= rows) return;\n  float sum = 0;\n  for (int k = 0; k < 32; k++) sum += tile[t][k];\n"
        "  out[first + t] = sum;",
        "if (t == 0) for (; t < min(256, rows - first); t++) "
        "{ float sum = 0; for (int k = 0; k < 32; k++) sum += tile[t][k]; out[first + t] = sum; }",
        "busiest thread accesses shared memory",
    ),
    "bins that are not cleared": (
        "histogram",
        "bins[t] = 0;",
        "",
        "Line 2: `bins` is added to, but is never cleared",
    ),
    "no barrier after clearing": ("histogram", "__syncthreads();  // all are cl", "//", "barrier is missing"),
    "no barrier after counting": ("histogram", "__syncthreads();  // all are co", "//", "barrier is missing"),
    "a plain increment": ("histogram", "atomicAdd(&bins[x[i]], 1)", "bins[x[i]]++", "race|barrier"),
    "a plain store of the bins": (
        "histogram",
        "atomicAdd(&counts[t], bins[t])",
        "counts[t] = bins[t]",
        "race",
    ),
    "every thread adds every bin": (
        "histogram",
        "atomicAdd(&counts[t], bins[t]);",
        "for (int b = 0; b < 256; b++) atomicAdd(&counts[b], bins[b]);",
        "Wrong: .* elements of `counts`",
    ),
    "bins that are added one by one": (
        "histogram",
        "atomicAdd(&counts[t], bins[t]);",
        "for (int k = 0; k < bins[t]; k++) atomicAdd(&counts[t], 1);",
        "sends 1,251 atomics",
    ),
    "one block counts it all": (
        "histogram",
        "int i = blockIdx.x * blockDim.x + t; i < n; i += threads",
        "int i = t; blockIdx.x == 0 && i < n; i += 256",
        "busiest thread accesses `x` \\d{3} times",
    ),
}
# Answers that are as good as the solution, and must not be held against their author.
OTHER_WAYS = {
    "another odd padding": ("banks", "[256][33]", "[256][35]"),
    "empty bins are skipped": ("histogram", "atomicAdd(&counts", "if (bins[t]) atomicAdd(&counts"),
    "values that are tested first": (
        "histogram",
        "atomicAdd(&bins",
        "if (x[i] >= 0 && x[i] < 256) atomicAdd(&bins",
    ),
    "bins in extern shared memory": ("histogram", "__shared__ int bins[256]", "extern __shared__ int bins[]"),
    "static shared memory": ("block_sum", "__shared__", "static __shared__"),
    "extern shared memory": ("block_sum", "__shared__ float sums[256]", "extern __shared__ float sums[]"),
    "rounding down by name": ("gradient", "(int)floorf(", "__float2int_rd("),
    "pairs of halves": (
        "accumulator",
        "sum += __half2float(x[row * cols + col]);",
        "{ float2 v = __half22float2(((const half2*)x)[(row * cols + col) / 2]); sum += col % 2 ? v.y : v.x; }",
    ),
    "every thread stores the total": ("block_sum", LAST, "__syncthreads(); out[blockIdx.x] = sums[0];"),
    "a warp barrier for the last rounds": (
        "block_sum",
        BARRIER,
        "if (step < 32) __syncwarp(); else __syncthreads();",
    ),
    "an unset slot that is not used": (
        "shuffles",
        "sum = warp_total(t < 8 ? sums[t] : 0);",
        "__shared__ float spare[32], more[2]; float v = spare[t]; sum = warp_total(t < 8 ? sums[t] : 0);",
    ),
    "vectors straight into a function": (
        "wide_loads",
        "float4 a = ((const float4*)x)[i], b",
        "struct S { static __device__ float4 same(float4 v) { return v; } };\n"
        "float4 a = S::same(((const float4*)x)[i]), b",
    ),
    "perfkit's own vectorized load": (
        "wide_loads",
        "((const float4*)y)[i]",
        "pk::load_as<float4>(y + 4 * i)",
    ),
}


def edited(name, old, new):
    exercise = learn.exercise(name)
    assert old in exercise.solution
    return exercise.check(exercise.solution.replace(old, new))


@pytest.mark.slow
@EVERY_EXERCISE
def test_the_solution_passes(name):
    feedback = edited(name, "", "")
    assert feedback.status == "solved", feedback


@EVERY_EXERCISE
@pytest.mark.recorded
def test_the_solution_is_shown_beside_the_limit(name):
    feedback = edited(name, "", "")
    assert re.search(r"model solution +[\d,.]+ +\d+%.*limit", repr(feedback), re.DOTALL)
    assert ("yours" in set(feedback.times.df.variant)) == torch.cuda.is_available()
    assert feedback.times.passed


@pytest.mark.slow
@EVERY_EXERCISE
def test_the_starting_point_is_told_what_it_lacks(name):
    exercise, (status, message) = learn.exercise(name), STARTS[name]
    feedback = exercise.check(exercise.start)
    assert (feedback.status, bool(feedback), exercise.start_is_right) == (status, False, status == "slow")
    assert re.search(message, repr(feedback), re.DOTALL), feedback


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_common_mistake_is_named(mistake):
    *edit, message = MISTAKES[mistake]
    feedback = edited(*edit)
    assert not feedback
    assert re.search(message, repr(feedback), re.DOTALL), feedback
    if feedback.headline.startswith("Wrong"):
        assert feedback.picture._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("way", OTHER_WAYS)
def test_another_good_answer_passes(way):
    feedback = edited(*OTHER_WAYS[way])
    assert feedback.status == "solved", feedback


@pytest.mark.slow
def test_bank_conflicts_can_be_mended_with_no_padding():
    exercise = learn.exercise("banks")
    assert exercise.check(exercise.start.replace("tile[t][k]", "tile[t][(k + t) % 32]")).status == "solved"


@pytest.mark.slow
def test_printf_is_shown_even_from_an_endless_loop_and_is_cut_short():
    feedback = edited("bounds", "out[i] = a * x[i] + y[i];", 'while (true) printf("<b>%d</b>\\n", i);')
    assert re.search(r"endless loop.*printed:\n<b>0</b>.*more lines", repr(feedback), re.DOTALL)
    assert len(repr(feedback)) < 2000


def test_with_no_compiler_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    feedback = edited("bounds", "", "")
    assert (feedback.status, bool(feedback)) == ("unchecked", False)
    assert "apt install g++" in repr(feedback)


@pytest.mark.parametrize("source", ["", "print('hello')", "notes.cu", "__global__ void scale_and_add("])
def test_text_that_is_no_kernel_is_shown_the_declaration(source):
    assert "__global__ void scale_and_add(const float* x" in repr(learn.exercise("bounds").check(source))


@pytest.mark.slow
def test_with_no_gpu_the_report_can_be_on_ones_own_kernel(tmp_path):
    feedback = edited("block_sum", "", "")
    with pk.emulate():
        results = pk.sweep(feedback.op(), variants=["starting point", "yours"], progress=False)
    assert results.passed
    assert "yours" in (results.export(tmp_path) / "report.md").read_text()


def test_an_unknown_exercise_lists_the_others():
    with pytest.raises(ValueError, match="bounds, coalescing"):
        learn.exercise("bonds")


@pytest.mark.slow
def test_a_report_is_on_the_learners_kernel_or_is_not_written(tmp_path, capsys):
    report = edited("block_sum", "", "").export(tmp_path) / "report.md"
    text = report.read_text(encoding="utf-8")
    assert "yours against starting point" in text or not torch.cuda.is_available()
    assert "yours" in text.splitlines()[0]

    unsolved = learn.answers["block_sum"]  # as after a restart
    assert unsolved.export(tmp_path) is None
    assert "%%exercise block_sum" in capsys.readouterr().out
    with pk.emulate(), pytest.raises(ValueError, match="no solved kernel of yours"):
        unsolved.op()
    assert report.read_text(encoding="utf-8") == text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "message"),
    [("out[i + (1ll << 40)] = 0;", "faulted on the GPU"), ("while (*(volatile float*)x < 99) {}", "hung")],
)
def test_a_fault_that_shows_only_on_the_gpu_spares_this_process(fault, message):
    feedback = edited("bounds", "y[i];", f"y[i]; if (n > 1000000) {{ {fault} }}")
    assert (feedback.status, message in repr(feedback)) == ("wrong", True), feedback
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.gpu
def test_with_a_gpu_and_no_emulator_it_is_still_checked_and_timed():
    ptx = 'y[i]; asm volatile("membar.cta;");'
    feedback = edited("bounds", "y[i];", ptx)
    assert (feedback.status, "yours" in set(feedback.times.df.variant)) == ("right", True)
    assert "is wrong on the GPU" in repr(edited("bounds", "y[i];", f"2 * {ptx}"))
