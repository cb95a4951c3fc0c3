"""Find C that compiles, but does not do what a Python programmer means. It explains a failure, and never causes one."""

import itertools
import re
from collections.abc import Iterator

from perfkit.learn.exercises.text import TYPES, Code, Mistake

_FLOATS = {"float", "double", "half", "__half"}
_OPERAND = r"[\w.]+(?:\[[^][]*\])?(?:\s*[-+*/]\s*[\w.]+)*"
# {0} is what the first group matched, and its line is the one that is named.
_MISTAKES = {
    r"\b(__syncthreads|__syncwarp)\s*;": "`{0};` does nothing without its `()`.",
    r"\b(\w+)\[\s*\(?(?:[^][(),]|\([^][(),]*\))+,(?:[^][()]|\([^][()]*\))+\)?\s*\]": (
        "C ignores all before the comma in `{0}[a, b]`. A tensor takes one index, `[a * cols + b]`, and an array "
        "of two dimensions takes `[a][b]`."
    ),
    r"[;{}]\s*((?:\w+(?:\[[^]\n]*\])?[ \t]*,[ \t]*)+\w+(?:\[[^]\n]*\])?)[ \t]*=[^=;]*,[^=;]*;": (
        "C has no tuples, so this sets only the last of `{0}`. Assign each in a statement of its own."
    ),
    rf"(?:[(=&|]|\band\b|\bor\b)\s*({_OPERAND}\s*<=?\s*{_OPERAND}\s*<=?\s*{_OPERAND})\s*(?:[);,&|?]|and\b|or\b)": (
        "C does not chain comparisons: `{0}` compares the 0 or 1 of the first with the last. Write `a <= b && b < "
        "c`."
    ),
    rf"(?:\bnot\s+|!)({_OPERAND}\s*(?:[<>]=?|==|%)\s*{_OPERAND})": (
        "In C, `not` and `!` apply only to the next value. Write `!({0})`."
    ),
    r"(?<![\w.])(2\s*\^\s*\w+)": "`^` is exclusive or, so `{0}` is no power. A power of two is `1 << n`.",
    r"==\s*\w+\s*(?:\bor\b|\|\|)\s*([1-9]\d*)\s*\)": "`{0}` alone is always true. Compare on both sides.",
    r"\b(float)\(\s*'": "`float` does not read text in C. Infinity is `INFINITY`.",
    r"\bif\s*\(\s*([\w.]+)\s*=\s*[\w.]+\s*\)": "One `=` assigns to `{0}`. Compare with `==`.",
    r"[;{})]\s*([\w.]+(?:\[[^;\n]*\])*)\s*==[^;?&|()\n]*;(?![^(\n]*\))": (
        "`==` only compares. Assign to `{0}` with one `=`."
    ),
    r"\b(\w+)(?:\[[^]\n]*\])? =\+ ": "`=+` replaces `{0}`. To add to it, write `+=`.",
    r"\bfor\s*\([^;]*;[^;]*;\s*(\w+\s*(?:[-+*/]|>>|<<))\s*([\w.]+)\s*\)": (
        "The loop's step changes nothing. Write `{0}= {1}`."
    ),
    r"\bfor\s*\([^;]*;\s*(\w+)\s*>=\s*0\s*;\s*\1\s*(?:/=|>>=|=\s*\1\s*[/>])": (
        "Halving takes `{0}` to 0 and no further, so `{0} >= 0` is always true. Write `{0} > 0`."
    ),
    r"\bfor\s*\([^;]*;[^;]*;[^;{]*?\)\s*(?:\{\s*(?=[^;]*;\s*\}))?(\w+)\s*=\s*(?:\w+\[[^][]*\]|__\w+\([^()]*\))\s*;": (
        "Each round of the loop replaces `{0}`, so only the last one counts. To add to it, write `+=`."
    ),
    r"\bfor\s*\(\s*int\s+(\w+)\s*=\s*(?:32|64|128|256|blockDim\.x(?:\s*/\s*2)?)\s*;[^;]*;[^;{]*?\)[\s{]*"
    r"[^;(]*__shfl_(?:down|xor)_sync\([^;]*,\s*\1\s*\)": (
        "A shuffle reaches only the 32 lanes of its own warp, so start `{0}` at 16. Warps exchange their totals "
        "through shared memory."
    ),
    r"\b(\w+\[[^;=]*\])\s*\+?=\s*atomicAdd\(\s*&\s*\1": (
        "`atomicAdd` changes `{0}` itself, and returns the old value. Call it with no assignment."
    ),
    rf"\b{TYPES}\s+(\w+)\s*=[^;,{{]*(?<![\w.])(?<!sizeof\()\1\b(?!\s*\()": (
        "With a type before it, this is a new `{0}`, which is set from its own garbage. To use the `{0}` that you "
        "have, leave out the type, or give this one another name."
    ),
    # A variable that is declared with no value, and whose next use reads it.
    rf"(?:^|[;{{(])[ \t]*{TYPES}\s+(\w+)\s*;(?:(?!\b\1\b)[\s\S])*\b\1\b\s*"
    r"(?:[-+*/]=|\+\+|[<>]|=\s*\1\b)": "`{0}` is used before it is set. In C a variable does not start at zero.",
    rf"\b{TYPES}\s+(\w+)\s*\[\s*(?:[2-9]\d{{4}}|\d{{6,}})\s*\]": (
        "`{0}` is too large. A block has 48 kB of shared memory, and a thread's own arrays should be tiny."
    ),
    r"\A(?=[\s\S]*?__shared__[^;\[]*?(\w+)\s*\[)(?=[\s\S]*atomicAdd\(\s*&?\s*\1\b)"
    r"(?![\s\S]*\b\1\s*\[[^;]*\]\s*=[^=])(?![\s\S]*memset)": (
        "`{0}` is added to, but is never cleared. Shared memory does not start at zero."
    ),
}


def common_mistakes(code: Code) -> list[Mistake]:
    """Return the mistakes that can cause any kind of failure, in the order of their lines."""
    found = [*missing_braces(code), *_not_shared(code), *_shadowed(code), *_unused_results(code)]
    found += assigned_arrays(code)
    for pattern, advice in _MISTAKES.items():
        found += [
            Mistake(code.line_of(match.start(1)), advice.format(*match.groups()))
            for match in code.find(pattern)
        ]
    return sorted(dict.fromkeys(found))


def missing_braces(code: Code) -> Iterator[Mistake]:
    """Yield each loop or `if` whose body is not what its indentation shows."""
    for header in code.find(r"^[ \t}]*(?:else\s+)?(for|while|if)\s*\(|^[ \t}]*(else)[ \t]*$"):
        word, line = header[1] or header[2], code.line_of(header.start())
        end = code.closing(header.end() - 1) if header[1] else header.end()
        rest, first = code.text[end:].partition("\n")[0].strip(), code.next_line(code.line_of(end))
        body: list[int] = []
        while code.indent(following := code.next_line(body[-1]) if body else first) > code.indent(line):
            body.append(following)
        if body and rest == ";" and word != "while":
            yield Mistake(line, f"The `;` after this `{word}` is its whole body. Remove it.", body[-1])
        if not body or rest or re.match(r"\s*(?:\{|return\b|break\b|continue\b)", code.lines[first]):
            continue
        starts = [
            number
            for before, number in itertools.pairwise(body)
            if code.indent(number) == code.indent(first)
            and code.lines[before].rstrip().endswith((";", "}"))
            and not re.match(r"\s*(?:else\b|\}|while.*;)", code.lines[number])
        ]
        if starts:
            advice = (
                f"Indentation means nothing in C. With no braces, this `{word}` has only one statement, and line "
                f"{starts[0]} is outside it. Put `{{` and `}}` round its body."
            )
            yield Mistake(line, advice, code.next_line(body[-1]))


def assigned_arrays(code: Code) -> Iterator[Mistake]:
    """Yield each statement that gives a number to a whole array or tensor, as if that filled it."""
    for found in code.find(r"(?:[;{})]|\belse)\s*(\w+)\s*=[\s{]*\d[\d.f]*[\s}]*;"):
        name, before = found[1], code.text[: found.start(1)]
        declarations = re.findall(rf"\b{TYPES}\b\s*(\*?)\s*(?:__restrict__\s+)?\b{name}\b\s*(\[?)", before)
        if declarations and any(declarations[-1]):
            advice = (
                f"`{name}` stands for an address, so assigning to it does not fill its elements. If they need a "
                "value, let each thread set its own, by index."
            )
            yield Mistake(code.line_of(found.start(1)), advice, code.line_of(found.start(1)))


def lost_fractions(code: Code) -> Iterator[Mistake]:
    """Yield each place where integer arithmetic drops a fraction. It can explain only wrong values."""
    floats = {name for name, types in code.types.items() if types <= _FLOATS}
    integers = {name for name, types in code.types.items() if types <= {"int", "long", "unsigned"}}
    integers.update(found[1] for found in code.find(r"\bauto\s+(\w+)\s*=\s*\d+\s*;"))
    for found in code.find(r"(?<![\w.])1\s*/\s*(\w+)\b(?!\s*[(.])"):
        if found[1] in integers:
            advice = f"`/` between two `int`s drops the remainder, so `{found[0]}` is 0. Write `1.0f / {found[1]}`."
            yield Mistake(code.line_of(found.start()), advice)
    pointers = {found[1] for found in code.find(rf"{TYPES}\s*\*\s*(\w+)")}
    for found in code.find(r"(?<![\w.])(\w+)\s*(?:\[[^=;]*\])?\s*\+?=(?!=)(?=((?:[^;,()]|\([^;()]*\)|\()*))"):
        name, value = found[1], re.sub(r"\[[^]]*\]", "[]", found[2])
        # A cast, a rounding or a comparison shows that a whole number is meant.
        is_meant = re.search(
            r"\b(?:int|long|unsigned)\b|floor|ceil|round|rint|trunc|2int|sizeof|pow|log|[<>=?]", value
        )
        operands = re.findall(r"(?<![\w.])(\w+)(\[?)", value)
        is_float = any(word in floats and (indexed or word not in pointers) for word, indexed in operands)
        if name in integers and is_float and not is_meant:
            integers.remove(name)  # so that it is named once
            declared = next(code.find(rf"\b(?:int|long|unsigned|auto)\b[^;(]*?\b({name})\b"), found)
            advice = f"`{name}` is an `int`, which drops the fraction of the `float` that it is given."
            yield Mistake(code.line_of(declared.start(1)), advice)


def _not_shared(code: Code) -> Iterator[Mistake]:
    """Yield each array of a thread's own that is used on both sides of a barrier, at indices that differ."""
    for found in code.find(rf"(?:^|[;{{])[ \t]*{TYPES}\s+(\w+)\s*\["):
        name, later = found[1], code.text[found.end() :]
        indices = [set(re.findall(rf"\b{name}\s*\[([^]]*)", part)) for part in later.split("__syncthreads")]
        thread = ["threadIdx", *(match[1] for match in code.find(r"(\w+)\s*=[^;,]*\bthreadIdx\b"))]
        used = set().union(*indices)
        by_thread = any(re.search(rf"\b(?:{'|'.join(thread)})\b", index) for index in used)
        if by_thread and len(used) > 1 and ("__shared__" not in code.text or sum(map(bool, indices)) > 1):
            advice = f"`{name}` is not `__shared__`, so each thread has a copy of its own."
            yield Mistake(code.line_of(found.start(1)), advice)


def _shadowed(code: Code) -> Iterator[Mistake]:
    """Yield each variable that is declared again inside braces, and is read after them with its first value."""
    for outer in code.find(rf"\b{TYPES}\s+(\w+)\s*=\s*0[.0f]*\s*;"):
        name, rest = outer[1], code.text[outer.end() :]
        inner = re.match(rf"(?:(?!\b{name}\b)[^{{}}])*(\{{)[^{{}}]*?\b{TYPES}\s+({name})\s*=", rest)
        if inner and re.search(rf"\b{name}\b", code.text[code.closing(outer.end() + inner.start(1)) :]):
            advice = f"With a type before it, this is a second `{name}`, which ends at the `}}`. Leave out the type."
            yield Mistake(code.line_of(outer.end() + inner.start(2)), advice)


def _unused_results(code: Code) -> Iterator[Mistake]:
    """Yield each call that is a statement of its own, though the function does nothing but return a value."""
    helpers = [found[1] for found in code.find(r"__device__[\w\s]*\bfloat\s+(\w+)\s*\([^*&)]*\)")]
    names = "|".join([r"__shfl\w+", "pk::warp_sum", *helpers])
    for found in code.find(rf"\b({names})\s*\("):
        starts = code.text[: found.start(1)].rstrip().endswith((";", "{", "}", ")"))
        is_cast = re.search(rf"\({TYPES}\)\s*$", code.text[: found.start(1)])
        if starts and not is_cast and code.text[code.closing(found.end() - 1) :].lstrip().startswith(";"):
            advice = f"The result of `{found[1]}` is not used. It returns a value, and does not change its argument."
            yield Mistake(code.line_of(found.start(1)), advice)
