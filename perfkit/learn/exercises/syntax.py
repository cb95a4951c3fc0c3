"""Find what is not C in an answer that does not compile: Python's syntax, and a missing `;` or bracket."""

import re
from collections.abc import Iterator

from perfkit.learn.exercises.text import TYPES, Code, Mistake

_LOOP = "In C it is `for (int i = first; i < end; i += step) {{ ... }}`."
OPERATORS = "Write `%` for a remainder, `/` for a quotient and `*` for a product."
_REMOVED = {
    "slashes": (
        "`//` starts a comment in C. Write `/`, which between two `int`s drops the remainder. To round a float "
        "down, use `floorf`."
    ),
    "hash": "A comment starts with `//` in C, not with `#`.",
    "docstring": "C has no docstrings. Write a comment, which starts with `//`.",
}
# {0} is what the first group matched. A rule does not apply if that is a name which the answer declares.
_PYTHON = {
    r"([^\x00-\x7f])": (
        "{0!a} is a character that C does not know, such as a curly quote or a no-break space. Type it again."
    ),
    r"^[ \t]*(def)\b.*": (
        "`def` is Python's. In C a kernel starts with `__global__ void`, and a function that it calls is "
        "`__device__ float f(float x) {{ ... }}`."
    ),
    r"^[ \t]*__(?:global|device)__[^{;]*\)[ \t]*:[ \t]*$": (
        "The colon after the parameters is Python's. In C a function's body goes in braces, `{{ ... }}`."
    ),
    r"^[ \t]*(import|from)[ \t]+\w.*": "C has no `import`, and CUDA's functions need none.",
    r"\bfor\b[ \t(]*[\w, ]+[ \t]in\b.*|\bfor\b.*:\s*range\(.*": f"That loop is Python's. {_LOOP}",
    r"\bfor\s*\([^;:()\n]*,[^;:()\n]*\)": "The three parts of a `for` are separated by `;`. " + _LOOP,
    r"\b(lambda)\b.*:.*": "`lambda` is Python's. Write a function: `__device__ float f(float x) {{ return x; }}`.",
    r"\b(exit|quit)\(\)": "A thread ends with `return;`.",
    r"(?<![\w.])(?<![eE][-+])(\d+)f\b": "A `float` needs its point: `{0}.0f`.",
    r"\b(elif)\b": "`elif` is Python's. In C it is `else if (i < n) {{ ... }}`.",
    r"(?:^|[;{}]|\belse)[ \t]*(if|while)[ \t]+(?!constexpr)[\w!].*": (
        "In C the condition goes in parentheses, and the body in braces: `{0} (i < n) {{ ... }}`. That `{0}` is "
        "Python's."
    ),
    r"\b(if|while|for|else)\b(?:[ \t]*\([^?\n]*\))?[ \t]*:(?!:)": (
        "The colon after that `{0}` is Python's. In C the body goes in braces, `{{ ... }}`."
    ),
    r"[\w)\]](?<!\belse)[ \t]+if\b[^;{\n]*\belse\b": "`a if test else b` is Python's. In C it is `test ? a : b`.",
    rf"(?:\b(?!{TYPES}|void|const)\w+|[)\]])[ \t]*\*\*[ \t]*[\w(-]": (
        "C has no `**`. A power of two is `1 << n`, a square is `x * x`, and any other power is `powf(x, y)`."
    ),
    r"[\w)\]][ \t]+(is)[ \t]+\w": "C has no `is`. Compare with `==` or `!=`.",
    r"[\w)\]][ \t]+(in)[ \t]+[\w(\[]": "C has no `in`. Test each bound, as in `i >= 0 && i < n`.",
    r"\b(True|False)\b": "C writes `true` and `false` in lower case.",
    r"\b(None)\b": "C has no `None`. A bare `return;` ends the thread.",
    r"\b(pass)\b": "C has no `pass`. An empty body is `{{}}`.",
    r"\b(len)\s*\(|\.(?:shape\b|size\(|numel\b)": (
        "A pointer does not know its length or its shape. Use the sizes that the kernel is given as parameters."
    ),
    r"\b(print)\s*\(": 'C prints with `printf("%d %f\\n", i, value);`.',
    r"\bf[\"']|'[ ]{3,}'": 'In C, text goes in double quotes, and there are no f-strings: `printf("%d\\n", i);`.',
    r"\b(assert)[ \t]+\w": "C's `assert` needs parentheses: `assert(i < n);`.",
    r"\b\d+_\d+": "A number has no `_` in C.",
    rf"\b{TYPES}\s+\w+\s*,\s*\w+\s*=[^;,=]*,\s*\w+\s*[-+*/%][^;=]*;": (
        "C has no tuples. Declare and set each variable in a statement of its own."
    ),
    r"^[ \t]*(shared)[ \t]+\w": "It is spelt `__shared__`, with two underscores on each side.",
    r"^[ \t]*\([\w ]+,[\w ,]+\)[ \t]*=": "C has no tuples. Set each variable in a statement of its own.",
    r"\b(divmod)\s*\(": "C has no `divmod`. Use `/` and `%`, each in a statement of its own.",
    r"\b(math|np|numpy|torch|tl)\.\w": (
        "There is no `{0}` in C. Functions of one float have plain names, such as `floorf`, `fabsf`, `sqrtf` and "
        "`fmaxf`."
    ),
    r"\b(cuda)\.\w": (
        "`cuda.` is Numba's. Write `threadIdx.x`, `__syncthreads()` or `__shared__` with no prefix. A thread's "
        "index in the grid is `blockIdx.x * blockDim.x + threadIdx.x`."
    ),
    r"\.(?:float|half|int|long|to|astype|item)\(": (
        "A number has no methods in C. Convert it with a cast, as in `(float)value`."
    ),
    r"\.(append|sum|mean)\(": (
        "An array has no `{0}` in C. It has a fixed size, and is read and written one element at a time."
    ),
    r"\w\[(?![^][\n]*\w::\w+[(<])[^][?\n]*:[^][\n]*\]": (
        "C has no slices. Take one element at a time, in a loop or one for each thread."
    ),
    r"[=:][ \t]*\[[^]\n]*\](?![ \t]*[({])": (
        "C has no lists. Declare an array with its size, as in `float sums[256];`, and set its elements by index."
    ),
    r"^[ \t]*(\w+)[ \t]*:[ \t]*(?:int|float|bool)[ \t]*=": "In C the type comes first, as in `int {0} = ...;`.",
    r"\b(float16|float32|float64|int32|int64)\b": (
        "C has no `{0}`. Its types are `__half`, `float`, `double`, `int` and `long long`."
    ),
    rf"\b{TYPES}\s+(?:\w+)\[\w+,\s*\w+\]": "Each dimension has brackets of its own in C, as in `tile[256][32]`.",
}


def syntax_mistakes(code: Code) -> list[Mistake]:
    """Return the mistakes in the order of their lines. A compiler may notice one only in the next line."""
    found = [(code.line_of(at), _REMOVED[kind]) for kind, places in code.removed.items() for at in places]
    text = code.text
    for pattern, advice in _PYTHON.items():
        for match in re.finditer(pattern, text, re.MULTILINE):
            name = match[match.lastindex] if match.lastindex else ""
            if name not in code.types:
                found.append((code.line_of(match.end() - 1), advice.format(name)))
                # So that no later rule names the same piece again.
                text = text[: match.start()] + " " * len(match[0]) + text[match.end() :]
    named = {line for line, advice in found if advice != _REMOVED["hash"]}
    others = [*_unfinished(code), *_unjoined(code)]
    found += [(line, advice) for line, advice in others if line not in named]
    found += _untyped(code)
    mistakes = [Mistake(line, advice, _reach(code, line)) for line, advice in dict.fromkeys(found)]
    return sorted([*mistakes, *_unpaired_brace(code)], key=lambda mistake: mistake.line)


def _reach(code: Code, line: int) -> int:
    """A line that Python's `//` cut short may have lost a brace, which is missed only at the end."""
    is_cut = any(code.line_of(place) == line for place in code.removed["slashes"])
    return len(code.lines) + 1 if is_cut else code.next_line(line)


def _untyped(code: Code) -> Iterator[tuple[int, str]]:
    """Yield the first assignment to each variable that is declared nowhere."""
    seen = set(code.types)
    for found in code.find(r"(?:^|[;{]|\bfor\s*\()[ \t]*([^\W\d]\w*)[ \t]*(?:,[\w ,]*)?=(?!=)"):
        name, before = found[1], code.text[: found.start(1)]
        # A name that was seen before may have a type that is not known here, such as a struct.
        if name not in seen and not re.search(rf"\b{name}\b|[,(]\s*\n\s*\Z", before):
            advice = f"A new variable needs a type in C, as in `int {name} = ...;` or `float {name} = ...;`."
            yield code.line_of(found.start(1)), advice
        seen.add(name)


def _unjoined(code: Code) -> Iterator[tuple[int, str]]:
    """Yield each two values in a line that have no operator between them, or a word in place of one."""
    names = "|".join([r"(?:threadIdx|blockIdx|blockDim|gridDim)", *code.types])
    value = rf"(?:(?!{TYPES}\b)(?:{names})\b(?:\.\w+)?+|(?>0x\w+|\d[\d.]*(?:[eE][-+]?\d+)?(?:[uUlLfF]+\b)?))"
    # Parentheses after an operator are no header, and those with arithmetic in them are no cast.
    group = r"(?<=[-+*/=,(\[])[ \t]*(?:\w+\(|\([^()\n]*[-+*/%][ \t]*\w)[^()\n]*\)"
    word = r"(?!(?:and|or|xor|bitand|bitor|not_eq|else)\b)([a-zA-Z]\w*)[ \t]+(?=[\w(])"
    left, right = rf"(?:(?<![\w.]){value}|\]|{group})", rf"({value}|(?!and|or)\w+(?=\())"
    for found in code.find(rf"{left}(?:[ \t]+{word}|[ \t]*{right})"):
        if not found[1] or found[1] in code.types:
            advice = (
                f"An operator is missing before `{found[1] or found[2]}`. A product needs its `*`, and two "
                "arguments need a `,` between them."
            )
        elif not re.fullmatch(rf"{TYPES}|const|return|if|for|while", found[1]):
            advice = f"`{found[1]}` is not an operator in C. {OPERATORS}"
        else:
            advice = f"A `;` is missing before `{found[1]}`."
        yield code.line_of(found.end()), advice


def _unfinished(code: Code) -> Iterator[tuple[int, str]]:
    """Yield each statement that lacks its `;`, and each line whose brackets do not pair up."""
    depth = 0
    for line, text in code.lines.items():
        following = code.lines.get(code.next_line(line), "}").lstrip()
        opened = {pair: text.count(pair[0]) - text.count(pair[1]) for pair in ("()", "[]")}
        started_inside, depth = depth > 0, depth + sum(opened.values())
        if depth and not started_inside and text.rstrip().endswith((";", "{")):
            pair = max(opened, key=lambda pair: abs(opened[pair]))
            if not re.search(r"\bfor\b.*;\s*$|\]\s*\(.*\{\s*$", text):  # a header or a lambda may go on
                more, fewer = (pair[0], pair[1]) if opened[pair] > 0 else (pair[1], pair[0])
                yield line, f"It has more `{more}` than `{fewer}`."
                depth = 0
        elif not depth and re.match(r"[\w}]", following) and _is_statement(code, line):
            yield line, "It has a missing `;` at its end. In C a new line does not end a statement."


def _is_statement(code: Code, line: int) -> bool:
    """Return whether the line ends in an assignment, a call, a declaration or a jump, with no `;` after it."""
    text = code.lines[line]
    for earlier in map(code.lines.__getitem__, range(line - 1, 0, -1)):  # where the statement may have begun
        if not re.search(r"[-+*/%&|?,(=]\s*\n\s*\S|\n\s*[-+*/%&|?:)]", f"{earlier}\n{text}"):
            break
        text = f"{earlier} {text}"
    while (flat := re.sub(r"\([^()]*\)", "@", text)) != text:
        text = flat
    last = re.sub(r"\b(?:if|for|while|switch)\s*@|\belse\b", "", re.split(r"[;{}]", text)[-1]).strip()
    if re.search(r"__global__|__device__|template|[()]", last) or not code.indent(line):
        return False
    pattern = (
        rf".*=.*[\w\]@]|\w+\s*@|(?:return|break|continue)(?:.*[\w\]@])?|.*\b{TYPES}\s+\w+(?:\[.*\])?|.*\+\+"
    )
    return bool(re.fullmatch(pattern, last))


def _unpaired_brace(code: Code) -> Iterator[Mistake]:
    """Yield the brace that has no partner. Where several could be meant, the indentation tells which."""
    surplus, end = code.text.count("{") - code.text.count("}"), len(code.lines) + 1
    opened: list[int] = []
    for brace in code.find(r"[{}]" if surplus else r"(?!)"):
        line = code.line_of(brace.start())
        if brace[0] == "{":
            opened.append(line)
            continue
        opener = opened.pop() if opened else 0
        starts_line = code.lines[line].lstrip().startswith("}")
        deeper = code.indent(line) - _header_indent(code, opener) if starts_line and opener else 0
        if surplus > 0 and deeper < 0:
            opened.append(opener)
            break
        if surplus < 0 and (deeper > 0 or not opener):
            yield Mistake(line, "This `}` closes nothing. Remove it, or add the `{` that goes with it.", end)
            return
    if surplus > 0:
        yield Mistake(
            opened[-1], "This line's `{` is never closed. Indentation does not end a block in C.", end
        )


def _header_indent(code: Code, line: int) -> int:
    """Return the indentation of the statement that ends in `line`, whose parentheses may span several lines."""
    text = code.lines[line]
    while line > 1 and text.count(")") > text.count("("):
        line -= 1
        text = code.lines[line] + text
    return code.indent(line)
