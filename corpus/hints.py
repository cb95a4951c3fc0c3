"""Score the hints in a failed check against those that are true of each planted bug.

The labels are model-labelled, from what each bug does to the results. They hold for any of its tensors.
"""

import re
from typing import Literal

from corpus import hint_cases
from corpus.check_cases import Case
from corpus.suites import SUITES
from perfkit.checking import Check

# How each hint is recognised. A sentence that makes two claims, a pattern and its cause, matches two.
WORDING = {
    "NaN": "NaN where the reference has none",
    "NaN lost": "swallows",
    "inf": "inf where the truth fits",
    "overflow": "overflows",
    "zeros": "It is all zeros",
    "zero truth": "The right result is zero",
    "swapped": "swapped",
    "transposed": "transposed",
    "factor": "constant factor",
    "offset": "plus a constant",
    "permuted": "in the wrong places",
    "flushed": "flushed to zero",
    "wrong are zero": "The wrong elements are all zero",
    "unwritten": "never written|left unwritten",
    "tail": "Only the tail",
    "start": "Only the start",
    "bounds": "bounds of the loop",
    "border": "Only the border",
    "slices": r"Only [\d,]+ of the [\d,]+ indices",
    "count": r"Only [\d,]+ of [\d,]+ elements",
    "small elements": "Only elements with small budgets",
    "spread": "The error is spread out",
    "float32 step": "float32 number",
    "half step": r"float16 number",
    "noise": "as even noise in sums",
    "no gradient": "No gradient arrives",
    "upstream ignored": "ignores its upstream",
    "dtype": r"its dtype is|returns \w+ for a \w+ input",
    "strides": "is strided|use strides|ignores that stride",
    "mutation": "mutates",
    "cached": "cached by address",
    "state": "depends on the call before|depends on other calls",
    "buffer reused": "overwrote it",
}

_SUMS = {"spread", "noise"}  # an error with no trend, in each element of a long sum
TRUE_OF: dict[str, set[str]] = {
    # check_cases.py
    "narrow accumulator": _SUMS,
    "dropped term": _SUMS | {"tail", "wrong are zero"},
    "one wrong element": {"count"},
    "wrong tail": {"tail", "bounds", "count"},
    "zeros for tiny values": {"zeros"},
    "small values flushed": {"flushed", "wrong are zero", "count", "tail", "small elements"},
    "NaN made": {"NaN"},
    "NaN swallowed": {"NaN lost", "count", "wrong are zero"},
    "transposed result": {"transposed", "permuted"},
    "gradient 1% large": {"factor", "spread"},
    "gradients swapped": {"swapped"},
    "upstream ignored": {"upstream ignored"},
    "gradient missing": {"no gradient", "zeros"},
    "float16 coordinates": {
        "spread",
        "count",
    },  # the offset's gradient is wrong only where a sample changes cell
    "bfloat16 coordinates": {"spread", "count"},
    "border off by one": {"border"},
    "TF32 as float32": _SUMS | {"half step"},  # on a CPU it goes through float16
    "float32 as float64": {"spread", "float32 step"},
    "one-pass variance": {"spread"},
    "raw gradient in float32": {"dtype"},
    "output in float32": {"dtype"},
    "input strides ignored": {"strides"},
    "upstream strides ignored": {"strides"},
    "input mutated": {"mutation"},
    "upstream mutated": {"mutation"},
    "cached by address": {"cached"},
    "workspace not reset": {"state"},
    "saved in a global": {"state"},
    "output buffer reused": {"buffer reused"},
    "output left unwritten": {"unwritten"},
    # llm/
    "attention scale 2% off": {"spread"},
    "causal attention scale 2% off": {"spread"},
    "attention dq 5% off": {"factor", "spread"},
    "causal attention dq 5% off": {"factor", "spread"},
    "attention drops a key": _SUMS | {"tail", "bounds", "wrong are zero", "unwritten"},
    "decoding drops a key": _SUMS | {"tail", "bounds", "wrong are zero", "unwritten"},
    "causal mask off by one": {"spread"},
    "query heads in the wrong groups": {"spread", "slices"},
    "attention output not rescaled": {"spread"},
    "log-sum-exp saved in bfloat16": _SUMS,
    "splits merged with equal weights": {"spread"},
    "RMSNorm eps outside the root": {"spread"},
    "RMSNorm backward holds the RMS fixed": {"spread"},
    "RMSNorm weight gradient misses a block": _SUMS,
    "RoPE backward turns the same way": {"spread"},
    "RoPE pairs neighbours": {"spread"},
    "RoPE positions in bfloat16": {"spread"},
    "mean counts ignored tokens": {"factor", "spread"},
    "ignored tokens get a gradient": {"slices"},
    "softmax misses the last tile": {"spread"},
    "weight gradient of the last chunk only": _SUMS,
    "int8 sums saturate at 16 bits": {"spread", "count"},
    "int8 weight read as unsigned": {"spread"},
    "float8 blocks share one scale": {"spread"},
    "e4m3 read as e5m2": {"NaN", "inf", "spread"},
    "AdamW without bias correction": {"spread"},
    "AdamW eps inside the root": {"spread"},
    "AdamW decays through the gradient": {"spread"},
    "Lion updates its momentum first": {"count"},
    "Triton RMSNorm divides by the block size": {"factor", "spread"},
    "Triton attention attends to padding": {"spread"},
    "Triton SwiGLU backward lacks a term": {"spread"},
    # held_out/
    "window one key too wide": {"spread", "tail", "slices", "bounds"},
    "prefill mask aligned to the top left": {"spread"},
    "ALiBi slopes start at one": {"spread"},
    "soft cap missing from the backward": {"spread"},
    "last page read to its end": {"slices", "count"},
    "natural log-sum-exps merged in base 2": {"spread"},
    "retention state decays one step too few": {"spread", "tail", "start", "slices"},
    "convolution reads the row before": _SUMS | {"start", "border", "bounds", "slices", "count"},
    "residual's gradient left out": {"spread"},
    "LayerNorm backward holds the mean fixed": {"spread"},
    "partial RoPE does not copy the other channels": {
        "tail",
        "bounds",
        "slices",
        "wrong are zero",
        "unwritten",
    },
    "GeGLU backward forgets the 3 of the cube": {"spread"},
    "gradient passes through the clamp": {"count"},
    "embedding gradient stored without atomics": {"slices", "count"},
    "z-loss gradient lacks its 2": {"spread"},
    "no shard owns its first word": {"slices", "count"},
    "distillation gradient ignores the temperature": {"factor", "spread"},
    "GRPO clips on both sides": {"count", "wrong are zero", "spread"},
    "int4 nibbles in the wrong order": _SUMS,
    "ragged float8 tile takes its neighbour's scale": {"tail", "bounds", "slices", "count"},
    "dynamic quantization truncates": _SUMS,
    "balancing bias leaks into the weights": {"spread", "count"},
    "busy expert drops its last tokens": {"tail", "bounds", "slices", "count", "wrong are zero", "unwritten"},
    "Nesterov step uses the old momentum": {"spread"},
    "LAMB trust ratio taken for each block": {"spread"},
    "clipping norm misses the last tensor": {"factor", "spread"},
    "Triton LayerNorm counts padding in the variance": {"spread", "factor"},  # each row's rstd shrinks alike
    "Triton cross-entropy keeps a stale sum": {"spread", "slices", "count"},
    "Triton int4 product stays on the first group": _SUMS,
    "Triton decoding omits the ragged split": _SUMS,
    "Triton RoPE reads the half that it has turned": {"tail", "slices"},
    "Triton softmax does not subtract the maximum": {"NaN", "overflow", "count"},
    # hint_cases.py
    "missing barrier": {"spread", "slices"},
    "lost updates": _SUMS,
    "eps outside the root": {"spread"},
    "eps ten times too small": {"spread"},
    "float16 coordinates before a long sum": {"spread"},
    "gradient where the truth is zero": {"zero truth"},
    "attention scale 2% low": {"spread"},
    "product with a narrow accumulator": _SUMS,
    "product drops a term": _SUMS,
    "factors cut to TF32": _SUMS,
    "GELU by tanh": {"spread"},
    "GELU by tanh before a product": _SUMS,
    "result kept in bfloat16": {"spread", "half step"},
    "grid rounded down": {"tail", "bounds", "wrong are zero", "unwritten"},
    "second half negated": {"tail", "slices"},
    "negative values zeroed": {"wrong are zero", "count"},
    "elements shifted by one": {"permuted", "spread"},
    "one added": {"offset", "spread"},
    "division by zero": {"inf", "count"},
    "sum stored before the division": {"inf", "overflow"},
}

_GROUPS = {name: suite.bugs for name, suite in SUITES.items()} | {"made for the hints": hint_cases.BUGS}
BUGS_WITH_HINTS = {name: [bug for bug in bugs if bug.name in TRUE_OF] for name, bugs in _GROUPS.items()}

Grade = Literal["right", "size only", "none", "wrong"]
# The parts of a failure that only report the error.
_FACTS = re.compile(r"^.*? is (wrong|\S+× its budget)\.|The error is \S+ of the values\.|Worst at .*")


def hints_in(result: Check) -> set[str]:
    """Return the names of the hints in `result`. A sentence that has no name stands for itself."""
    found: set[str] = set()
    for failure in result.failures:
        if text := _FACTS.sub("", failure).strip():
            found |= {name for name, wording in WORDING.items() if re.search(wording, text)} or {text}
    return found


def grade(bug: Case, result: Check) -> Grade:
    """One false hint makes the result "wrong". It is "size only" if it says no more than that the error is spread."""
    found = hints_in(result)
    if found - TRUE_OF[bug.name]:
        return "wrong"
    return "right" if found - _SUMS else "size only" if found else "none"
