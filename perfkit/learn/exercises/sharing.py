"""Find loops and indices that do not share the elements among the threads of the launch."""

import math
import re
from collections.abc import Iterator, Mapping

from perfkit.learn.exercises.launch import Launch
from perfkit.learn.exercises.text import ASSIGNS, TYPES, Code, Loop, Mistake


def sharing_mistakes(code: Code, launch: Launch, is_grid_wide: bool) -> Iterator[Mistake]:
    """Yield the mistakes. With `is_grid_wide` the blocks share one range, and otherwise each may have its own."""
    absent = r"threadIdx\.[yz]|blockIdx\.z" + (r"|blockIdx\.y" if len(launch.grid) == 1 else "")
    for found in code.find(rf"\w\s*=(?!=)(?![^;,]*Idx\.x)[^;,]*?\b({absent})"):
        advice = f"`{found[1]}` is always 0 here, because the launch does not have that dimension."
        yield Mistake(code.line_of(found.start(1)), advice)
    for loop in code.loops:
        if _is_run_by_all(code, loop):
            yield from _strided_loop(code, loop, launch, is_grid_wide)


def _is_run_by_all(code: Code, loop: Loop) -> bool:
    before = code.text[: loop.start].rpartition("__global__")[2].rstrip()
    is_outermost = before.count("{") - before.count("}") == 1 and before.endswith((";", "{", "}"))
    return is_outermost and not re.search(r"\breturn\b", before)


def _strided_loop(code: Code, loop: Loop, launch: Launch, is_grid_wide: bool) -> Iterator[Mistake]:
    """Yield what is wrong with a loop that counts up to a size of the tensors. A less plain one is not judged."""
    condition = re.fullmatch(r"\s*(\w+)\s*<=?\s*(\w+)(?:\s*/\s*4)?\s*", loop.condition)
    if not condition or condition[2] not in launch.args:
        return
    name, body_start = condition[1], loop.start + len(loop.header)
    turn = re.compile(rf"\+\+{name}\b|\b{name}\s*(?:\+\+|(?:\+=|=\s*{name}\s*\+)([^;]*?)(?=;|\)$))")
    starts = [*re.compile(rf"\b{name}\s*=(?!=)([^;,]*)[;,]").finditer(code.text, 0, body_start)]
    steps = [*turn.finditer(code.text, loop.start, body_start)]
    steps += turn.finditer(code.text, body_start, body_start + len(loop.body))
    if not starts or len(steps) != 1:
        return

    def value(expression: str, thread: int = 0, block: int = 0) -> float:
        sizes = dict(zip(["gridDim.x", "gridDim.y", "gridDim.z"], [*launch.grid, 1, 1], strict=False))
        sizes |= {"blockDim.x": launch.block, "blockDim.y": 1, "blockDim.z": 1}
        return _value(expression, code, sizes | {"threadIdx.x": thread, "blockIdx.x": block})

    start, step, body = starts[-1][1], value(steps[0][1] or "1"), turn.sub("", loop.body)
    first, by_thread, by_block = value(start), value(start, thread=1), value(start, block=1)
    if (first, by_thread, by_block) not in [(0, 0, 0), (0, 1, 0), (0, 1, launch.block)] or math.isnan(step):
        return
    if by_thread and not re.search(rf"\b{name}\b", body):
        yield Mistake(loop.line, f"The loop's body never uses `{name}`, so every round does the same work.")
    spans_grid = is_grid_wide or bool(by_block)
    starts_apart = by_thread and (by_block or not spans_grid)
    # A body that picks elements, takes several or adds an offset of its own may make up for a start or a step.
    indices = {index.strip() for index in re.findall(rf"\[([^][]*\b{name}\b[^][]*)\]", body)}
    is_plain = indices == {name} or (starts_apart and len(indices) == 1)
    if not is_plain or re.search(rf"\b(?:if|for|while)\b|\b{name}\b", re.sub(r"\[[^][]*\]", "", body)):
        return
    own = "blockIdx.x * blockDim.x + threadIdx.x" if spans_grid else "threadIdx.x"
    if not starts_apart:
        same = "block" if by_thread else "thread"
        advice = f"Every {same} starts this loop at the same `{name}`. Start each thread at its own, `{own}`."
        yield Mistake(code.line_of(starts[-1].start()), advice)
    threads = launch.block * (launch.grid[0] if spans_grid else 1)
    if step != threads:
        effect = "they repeat each other's elements" if step < threads else "they leave elements out"
        advice = (
            f"The loop's step is {step:,.0f}, but {threads:,} threads share its range, so {effect}. "
            f"Step by `{'gridDim.x * ' if spans_grid else ''}blockDim.x`."
        )
        yield Mistake(code.line_of(steps[0].start()), advice)


def _value(expression: str, code: Code, known: Mapping[str, float]) -> float:
    """Return the value of a sum of products, or NaN if it is anything else or has a variable that changes."""

    def factor(word: str) -> float:
        if word in known or word.isdecimal():
            return known[word] if word in known else float(word)
        changes = [*code.find(rf"(?<![\w.]){word}({ASSIGNS})([^;,]*)")] if word.isidentifier() else []
        if len(changes) != 1 or changes[0][1].strip() != "=":
            return math.nan
        return _value(changes[0][2], code, {**known, word: math.nan})

    expression = re.sub(rf"\((?:{TYPES}\s*)+\)", "", expression)
    terms = re.sub(r"\(([^()+]*)\)", r"\1", expression).split("+")
    return sum(math.prod(factor(word.strip()) for word in term.split("*")) for term in terms)
