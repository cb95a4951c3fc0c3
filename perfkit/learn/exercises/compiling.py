"""Explain why an answer does not compile. The compiler's first error is always given, after what caused it."""

import difflib
import re

from perfkit.learn.exercises.faults import Fault
from perfkit.learn.exercises.mistakes import assigned_arrays, common_mistakes, missing_braces
from perfkit.learn.exercises.syntax import OPERATORS, syntax_mistakes
from perfkit.learn.exercises.text import Code

MOST_MISTAKES, _MOST_ERRORS = 8, 3
# As NVIDIA's compilers, g++ and clang say it.
_UNDEFINED = re.compile(
    r"identifier .(\w+). is undefined|(\w+). was not declared|undeclared identifier .(\w+)"
)
_BUILT_IN = ["threadIdx", "blockIdx", "blockDim", "gridDim", "__syncthreads", "__syncwarp", "__shared__"]
_BUILT_IN += ["atomicAdd", "__shfl_down_sync", "__shfl_xor_sync", "make_float4", "floorf"]
_BUILT_IN += ["__half2float", "__float2half", "float", "double", "int", "bool"]
_NO_MEMBERS = r"(?m)(?:must have class type|request for member|member reference base type)"
# A pattern for the compiler's message, one for the line that it is about, and the advice if both match.
_ADVICE = [
    (
        _NO_MEMBERS + r".*\*",
        r"\.\w+\([^;]*float4",
        "A tensor is only a pointer here, and has no methods. To see it as vectors, cast it: `(const float4*)x`.",
    ),
    (_NO_MEMBERS + r".*float4 ?\*", "", "This is a pointer to vectors. Index it first, as in `v[i].x`."),
    (
        _NO_MEMBERS + r".*\*",
        "",
        "A tensor is only a pointer here, and has no methods or attributes. Its sizes are the kernel's parameters.",
    ),
    (
        _NO_MEMBERS + r".*\W(?:float|double|int)\W*$",
        r"\.\w+\(",
        "A number has no methods in C. Call a function, as in `floorf(value)` or `fabsf(value)`.",
    ),
    (
        "",
        r"\bstd::",
        "NVRTC has no `std::`. Use CUDA's own functions, such as `floorf`, `fabsf`, `min` and `max`.",
    ),
    (
        "overloaded function .(?:floor|ceil)",
        "",
        "`floor` and `ceil` take floats. `/` between two `int`s already gives an `int`.",
    ),
    ("pow", r"\bpow\s*\(", "A power of two is `1 << n`, and a power of floats is `powf(x, y)`."),
    (
        r"(?:more than one|ambiguous)[\s\S]*half",
        "",
        "Do not mix `__half` and `float` in one operation. Convert with `__half2float` first.",
    ),
    (
        "",
        r"\b(?:threadIdx|blockIdx|blockDim|gridDim)\b(?!\s*\.)",
        "CUDA's indices need their `.x`, as in `blockIdx.x`.",
    ),
    ("return", r"\breturn\s+[^;\s]", "A kernel returns nothing. Store the result in its output tensor."),
    (
        "constant|variable length",
        r"\w\s+\w+\s*\[\s*[^\d\s]",
        "An array's size must be known when it is compiled, so write a number. A block has 256 threads here.",
    ),
    (
        "initializ",
        r"__shared__.*=",
        "Shared memory cannot be given a value where it is declared. Let each thread set its own element.",
    ),
    (
        "atomicAdd|convert",
        r"atomicAdd\(\s*\w+(?:\[|,[^,]*,)",
        "`atomicAdd` takes an address and a value, as in `atomicAdd(&out[i], value)`.",
    ),
    (
        "__shfl|too few",
        r"__shfl\w*\((?!\s*(?:0x|~|-1))",
        "A shuffle's first argument is the mask of lanes, `0xffffffff`.",
    ),
    (r"integral|operator%", r"%", "`%` takes only integers in C. To round a float down, use `floorf`."),
    (
        r"integral|not an integer|float\]. for array subscript",
        r"\[",
        "An index must be an `int`, and a variable in this one is not.",
    ),
    ("", r"\w\[\w+,\s*\w+\]", "Each dimension has brackets of its own in C, as in `tile[row][col]`."),
    (
        "pointer-to-object|subscript",
        r"\]\s*\[",
        "A tensor is a flat pointer, and takes one index, as in `x[row * cols + col]`.",
    ),
    ("float4", r"\b\w+\[[0-3]\]", "The parts of a `float4` are `.x`, `.y`, `.z` and `.w`."),
    (
        "float4|type conversion|invalid cast",
        r"float4\s*\(\s*\w+\s*\)\s*\[|[^(]\((?:const )?float4\s*\*\)\s*\w+\[",
        "Cast the pointer first, and then index it: `((const float4*)x)[i]`.",
    ),
    (
        r"operator\W*[-+*/][\s\S]*float4",
        "",
        "A `float4` has no arithmetic. Work on `.x`, `.y`, `.z` and `.w`, and join them with `make_float4`.",
    ),
    (
        r"operator\W*=[\s\S]*float4",
        r"=\s*\(.*,",
        "C has no tuples. Make a vector with `make_float4(a, b, c, d)`.",
    ),
    (
        r"(?:conver|assign|match for .operator=)[\s\S]*float4|float4.*conver",
        "",
        "A `float4` is four floats, and does not convert to or from one. Load it from `((const float4*)x)[i]`, work "
        "on its `.x`, `.y`, `.z` and `.w` one by one, and store it to `((float4*)out)[i]`.",
    ),
    ("initializ", r"\]\s*=\s*\(", "C has no tuples. An array's values go in braces, as in `{a, b, c}`."),
    ("__host__ function", "", "A function that a kernel calls needs `__device__` before it."),
    ("apparent call|as a function", r"\bsum\s*\(", "C has no `sum`. Add the elements up in a loop."),
    (
        "already been declared|redeclaration|redefinition",
        "",
        "This name is taken. For a new variable, choose another name. To change the old one, leave out the type.",
    ),
    ("within a loop|not in loop", "", "This is not in a loop. To end the thread, write `return;`."),
    (
        "apparent call|as a function",
        r"",
        "A variable cannot be called. An index goes in `[ ]`, and a product needs its `*`.",
    ),
    (
        r"arithmetic or|invalid operands|^(?=.*float ?\*).*\b(?:float|double|int)\b(?! ?\*)",
        r"\b(?:x|y|out|row|bias)\b(?<!\.[xy])(?!\s*[\[,)])",
        "A tensor is a pointer, and C has no operations on whole tensors. Take one element, as in `x[i]`.",
    ),
    (
        "modifiable|read-only",
        r"\]\s*[-+*/]?=",
        "A `const` input cannot be written. Store the result in the output.",
    ),
]


def compile_errors(log: str, code: Code) -> list[tuple[int, str]]:
    """Return the line and the text of each error, with the notes under it. The line is 0 if it is not the answer's."""
    pattern = r"^(?:.*\w\.cu:(\d+):|.*?)(?:\d+:)? ?(?:\w+ )?error(?: #[\w-]+)?\s*: (.*(?:\n +\S.*)*)"
    found = [(int(line or 0), text) for line, text in re.findall(pattern, log, re.MULTILINE)]
    return [(line if line in code.lines else 0, text) for line, text in found] or [(0, " ".join(log.split()))]


def from_compiler_log(log: str, code: Code) -> Fault:
    """Name the mistakes in the syntax, then the first error. Most later errors only follow from that one."""
    errors = compile_errors(log, code)
    (line, text), mistakes = errors[0], syntax_mistakes(code)
    mistakes += [mistake for mistake in missing_braces(code) if mistake.line < line <= mistake.reach]
    # An error about too much shared memory has no line.
    mistakes += common_mistakes(code) if "too much shared" in text else assigned_arrays(code)
    mistakes = sorted(mistakes, key=lambda mistake: mistake.line)[:MOST_MISTAKES]
    details = [*map(str, mistakes)]
    lines = [mistake.line for mistake in mistakes]
    is_explained = any(mistake.line <= line <= mistake.reach for mistake in mistakes)
    if not line or is_explained or (mistakes and "never closed" in text):
        details.append(f"{f'At line {line} the' if line else 'The'} compiler says: {summary(text)}")
        shown = []
    else:
        shown = [errors[0]]
    # A name that is declared nowhere is wrong whatever went before.
    names = {_undefined(text), "", *code.types}
    names.update(re.findall(r"\w+", " ".join(code.lines[number] for number in [*lines, line or 1])))
    for error in errors[1:]:
        if (name := _undefined(error[1])) not in names and error[0] and error[0] not in lines:
            shown.append(error)
        names.add(name)
    for number, error_text in shown[:_MOST_ERRORS]:
        details += [f"Line {number}: {summary(error_text)}", _advice(error_text, number, code)]
        lines.append(number)
    where = f", at line {min(lines)}" if lines else ""
    return Fault(f"It does not compile{where}.", list(dict.fromkeys(filter(None, details))), lines)


def summary(error: str) -> str:
    """Return an error's first line. g++'s guess at a name is left out, since it is mostly from the C library."""
    return re.split(r"\n|; did you mean", error)[0].strip(" \0:")[:300]


def _undefined(error: str) -> str:
    return found[found.lastindex or 0] if (found := _UNDEFINED.search(summary(error))) else ""


def _advice(error: str, line: int, code: Code) -> str:
    text = code.lines[line]
    if (name := _undefined(error)) and name != "std":
        return _on_undefined(name, line, code)
    error = re.sub(r"\n.*\n *\^", "", error)  # NVIDIA's compilers quote the line, with a ^ under it
    fits = (
        advice for said, written, advice in _ADVICE if re.search(said, error) and re.search(written, text)
    )
    return next(fits, "")


def _on_undefined(name: str, line: int, code: Code) -> str:
    text = code.lines[line]
    if name in code.types:
        earlier = Code("\n".join(code.lines[number] for number in range(1, line)))
        if name not in earlier.types:
            return f"`{name}` is used before it is declared."
        return (
            f"In C a variable exists only inside the braces or the loop where it is declared. Declare `{name}` "
            "before those to keep its value, or give it a type here to make a new one."
        )
    if re.search(rf"__shared__\s+{name}\b", text):
        return f"It has no type. Write `__shared__ float {name}[256];`, or `int` for whole numbers."
    if re.search(r"__device__|__global__", text):
        return f"A parameter needs a type in C, as in `float {name}`."
    if name in ("sum", "range", "enumerate", "zip") and re.search(rf"\b{name}\s*\(", text):
        return f"C has no `{name}`. Write a loop: `for (int i = 0; i < n; i++) {{ ... }}`."
    if name in ("mod", "div", "rem", "remainder", "mul", "times"):
        return f"C has no `{name}` for whole numbers. {OPERATORS}"
    known = {known.lower(): known for known in [*_BUILT_IN, *code.types]}
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.72)
    return f"Did you mean `{known[close[0]]}`?" if close else ""
