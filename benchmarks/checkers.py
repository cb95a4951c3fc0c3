"""Measure the figures of docs/results.md: how often each checker is wrong, and what a check costs.

    python -m benchmarks.checkers --out checkers.md

It uses the GPU if there is one. On a CPU the timed cases are cut down, and say so by their shapes.
"""

import argparse
import math
import multiprocessing
import os
import resource
import sys
import time
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, get_args

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from corpus import check_cases as cases
from corpus import check_ops as ops
from corpus.hints import BUGS_WITH_HINTS, TRUE_OF, Grade, grade, hints_in
from corpus.llm.triton_cases import swiglu
from corpus.suites import SUITES, check_case, inputs
from perfkit.checking import Check, Judge, check, gradcheck
from perfkit.checking.tensors import dtype_name

KINDS = {
    "correct, rejected": cases.CORRECT,
    "numeric bugs passed": cases.NUMERIC_BUGS,
    "convention bugs passed": cases.CONVENTION_BUGS,
}


def table(rows: list[dict[str, Any]]) -> str:
    return pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g") if rows else "None."


def verdicts_on(
    groups: dict[str, list[cases.Case]], correct: list[cases.Case], device: str, seeds: int
) -> str:
    """Check every case of `groups`, and count the wrong verdicts. A case must pass if it is in `correct`."""
    summary = []
    mistakes: list[dict[str, Any]] = []
    left_out: Counter[str] = Counter()
    for kind, group in groups.items():
        scores, kernels, runs, before = [], set(), 0, len(mistakes)
        for case, dtype, seed in [(c, d, s) for c in group for d in c.dtypes for s in range(seeds)]:
            where = {"case": case.name, "dtype": dtype_name(dtype), "seed": seed}
            try:
                result = check_case(case, dtype, device, seed)
            except cases.Unsupported as reason:
                left_out[str(reason)] += 1
                continue
            except Exception as error:
                mistakes.append(where | {"result": f"raised {error!r}"[:300]})
            else:
                scores.append((result.worst, f"{case.name}, {dtype_name(dtype)}"))
                if result.passed != (group is correct):
                    mistakes.append(where | {"result": result.headline})
            kernels.add(case.name)
            runs += 1
        worst, name = (max if group is correct else min)(scores, default=(math.nan, "none ran"))
        counts = {"kernels": len(kernels), "runs": runs, "wrong verdicts": len(mistakes) - before}
        summary.append({"kind": kind, **counts, "closest to the limit of 1": f"{worst:.3g} ({name})"})
    notes = [f"{count} runs are left out: {reason}." for reason, count in left_out.items()]
    return "\n\n".join([table(summary), *notes, "Wrong verdicts:", table(mistakes)])


def corpus(device: str, seeds: int) -> str:
    """pk.check on implementations that must pass and must fail"""
    return verdicts_on(KINDS, cases.CORRECT, device, seeds)


def llm_kernels(name: str, device: str, seeds: int) -> str:
    correct, bugs = SUITES[f"LLM kernels, {name}"]
    return verdicts_on({"correct, rejected": correct, "bugs passed": bugs}, correct, device, seeds)


def development(device: str, seeds: int) -> str:
    """pk.check on the kernels of language models that its rule was developed on"""
    return llm_kernels("development", device, seeds)


def held_out(device: str, seeds: int) -> str:
    """pk.check on the kernels of language models that were written after its rule"""
    return llm_kernels("held out", device, seeds)


def hints(device: str, seeds: int) -> str:
    """The hints on the planted bugs that fail, against the hints that are true of each"""
    summary, mistakes = [], []
    for name, bugs in BUGS_WITH_HINTS.items():
        grades = dict.fromkeys(get_args(Grade), 0)
        for bug, dtype, seed in [(b, d, s) for b in bugs for d in b.dtypes for s in range(seeds)]:
            try:
                result = check_case(bug, dtype, device, seed)
            except cases.Unsupported:
                continue
            if not result.passed:
                grades[found := grade(bug, result)] += 1
                if found == "wrong":
                    false = ", ".join(sorted(hints_in(result) - TRUE_OF[bug.name]))
                    mistakes.append(
                        {"case": bug.name, "dtype": dtype_name(dtype), "seed": seed, "hint": false}
                    )
        summary.append({"bugs": name, "runs": sum(grades.values()), **grades})
    return f"{table(summary)}\n\nWrong hints:\n\n{table(mistakes)}"


def results_of(fn: cases.Function, args: Any) -> list[Tensor]:
    copies = [a.detach().clone().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    leaves = [a for a in copies if torch.is_tensor(a) and a.requires_grad]
    out = fn(*copies)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(12345)).to(out)
    return [out.detach(), *(torch.autograd.grad(out, leaves, upstream) if leaves else [])]


def by_comparison(close: Callable[..., Any], case: cases.Case, make: Callable[..., Any]) -> bool:
    pairs = zip(results_of(case.build(), make()), results_of(case.reference, make()), strict=True)
    return all(close(got, want, equal_nan=True) is not False for got, want in pairs)


def by_finite_differences(checker: Callable[..., Any], case: cases.Case, args: Any) -> bool:
    if not any(torch.is_tensor(a) and a.requires_grad for a in args):
        return True
    return bool(checker(case.build(), args))


def rivals(device: str, seeds: int) -> str:
    """The usual checkers on the same cases, with one seed"""
    loose = partial(torch.allclose, rtol=1e-2, atol=1e-2)
    jacobian = partial(by_finite_differences, torch.autograd.gradcheck)
    checkers: dict[str, Callable[[cases.Case, Any], bool]] = {
        "`assert_close`, reference in the same dtype": partial(by_comparison, torch.testing.assert_close),
        "`allclose` at 1e-2": partial(by_comparison, loose),
        "torch's `gradcheck` in float64": lambda c, make: jacobian(c, make(dtype=torch.float64, small=True)),
        "torch's `gradcheck` in the working dtype": lambda c, make: jacobian(c, make(small=True)),
        "`pk.gradcheck` (no reference)": lambda c, make: by_finite_differences(gradcheck, c, make()),
        "`pk.check`": lambda c, make: check(c.build(), c.reference, make()).passed,
    }
    rows = []
    for name, checker in checkers.items():
        row: dict[str, Any] = {"checker": name}
        for kind, group in KINDS.items():
            verdicts: Counter[bool] = Counter()
            for case, dtype in [(c, d) for c in group for d in c.dtypes]:
                make = partial(inputs, case, dtype=dtype, device=device, seed=0)
                try:
                    with warnings.catch_warnings(action="ignore"):
                        verdicts[checker(case, make)] += 1
                except (AssertionError, RuntimeError):  # how torch's checkers say no
                    verdicts[False] += 1
            row[f"{kind}, of {verdicts.total()}"] = verdicts[group is not cases.CORRECT]
        rows.append(row)
    return table(rows)


def torch_ops(device: str, seeds: int) -> str:
    """torch's own ops in four dtypes, with torch's default settings"""
    rejected, varying = [], []
    for name, dtype in [(name, dtype) for name in ops.OPS for dtype in cases.ALL]:
        op, args = ops.OPS[name][0], ops.arguments(name, dtype, device)
        where = {"op": name, "dtype": dtype_name(dtype)}
        try:
            result = check(op, op, args)
            if not result:
                rejected.append(where | {"failure": result.failures[0], "why": ops.explain(name, args)})
            if any("run to run" in warning for warning in result.warnings):
                varying.append(f"{name} ({dtype_name(dtype)})")
        except Exception as error:
            rejected.append(where | {"failure": f"raised {error!r}"[:300], "why": None})
    total = len(ops.OPS) * len(cases.ALL)
    return (
        f"{total - len(rejected)} of {total} cases pass ({len(ops.OPS)} ops). Rejected:\n\n{table(rejected)}"
        f"\n\nPassed, and reported to differ from run to run: {', '.join(varying) or 'none'}."
    )


def timed(name: str, dtype: torch.dtype, device: str, run: Callable[[], Check]) -> dict[str, Any]:
    """Time `run` twice. The first run also loads kernels, so it is shown apart."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = run()  # it has read its verdict from the device, so nothing is still running
        seconds.append(time.perf_counter() - start)
    row = {"case": name, "dtype": dtype_name(dtype), "first run, s": seconds[0], "again, s": seconds[1]}
    if device == "cuda":
        row["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
        torch.cuda.reset_peak_memory_stats()
    return row | {"result": repr(result).partition("\n")[0]}


def randn(shape: list[int], dtype: torch.dtype, device: str, scale: float = 1) -> Tensor:
    return (torch.randn(shape, dtype=dtype, device=device) * scale).requires_grad_()


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand_as(other).contiguous()


def small_ops_time(device: str, seeds: int) -> str:
    """Time to derive a budget and check one variant, and time of gradcheck"""
    cut = 1 if device == "cuda" else 8
    rows = []
    for x, y, dtype in [
        ([16, 1, 1, 1], [16, 3, 224 // cut, 224 // cut], torch.float32),
        ([16, 1, 1, 1], [16, 3, 224 // cut, 224 // cut], torch.float16),
        ([16, 204800 // cut**2], [16, 204800 // cut**2], torch.float64),
    ]:
        args = (randn(x, dtype, device), randn(y, dtype, device), 0.5)
        rows.append(timed(f"lerp {x}, {y}", dtype, device, partial(check, torch.lerp, torch.lerp, args)))
    shape = [32, 807 // cut, 807 // cut]
    pair = (randn([32, 1, 1], torch.float64, device), torch.zeros((), device=device).expand(shape))
    rows.append(
        timed(f"expand_as {shape}", torch.float64, device, partial(check, expand_as, expand_as, pair))
    )
    for dtype in (torch.float32, torch.float16):
        image = randn([2, 256, 80 // cut, 80 // cut], dtype, device)
        run = partial(gradcheck, F.gelu, (image,))
        rows.append(timed(f"gradcheck of gelu {list(image.shape)}", dtype, device, run))
    return table(rows)


def deform_conv_time(device: str, seeds: int) -> str:
    """Time to check the largest deformable convolution, with torchvision as the reference"""
    from torchvision.ops import deform_conv2d

    def reference(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return deform_conv2d(x, offset, weight, padding=1, mask=mask)

    batch, channels, high, wide = shape = [6, 64, 152, 272] if device == "cuda" else [1, 4, 19, 34]
    rows = []
    for dtype in (torch.float32, torch.float16):
        args = (
            randn(shape, dtype, device),
            randn([batch, 18, high, wide], dtype, device),
            randn([channels, channels, 3, 3], dtype, device, scale=(9 * channels) ** -0.5),
            torch.rand([batch, 9, high, wide], dtype=dtype, device=device, requires_grad=True),
        )
        run = partial(check, cases.fused(reference), reference, args)
        rows.append(timed(f"x {shape}, computed in float32", dtype, device, run))
    return table(rows)


def peak_memory(device: str, seeds: int) -> str:
    """The peak memory of a check of SwiGLU in bfloat16, with both gradients"""

    def peak_bytes() -> int:  # a process's peak cannot be reset, so this part runs first
        on_cpu = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return torch.cuda.max_memory_allocated() if device == "cuda" else on_cpu

    peaks = []
    for rows in (1, 1024):  # the first check loads the libraries
        args = [randn([rows, 14336], torch.bfloat16, device) for _ in range(2)]
        result = check(swiglu, swiglu, args)
        peaks.append(peak_bytes())
    ratio = (peaks[1] - peaks[0]) / sum(x.nbytes for x in args)
    return f"On {list(args[0].shape)}, it takes {ratio:.0f} times the bytes of the inputs. {result.headline}"


def memory(device: str, seeds: int) -> str:
    """Memory in use at each call of the reference, for lerp in float64"""
    shape = [16, 204800 if device == "cuda" else 2048]
    args = (randn(shape, torch.float64, device), randn(shape, torch.float64, device), 0.5)
    outputs: list[weakref.ref[Any]] = []
    alive, used = [], []

    def reference(x: Tensor, y: Tensor, weight: float) -> Tensor:
        alive.append(sum(output() is not None for output in outputs))
        used.append(round(torch.cuda.memory_allocated() / 2**20) if device == "cuda" else None)
        out = torch.lerp(x, y, weight)
        outputs.append(weakref.ref(out.untyped_storage()))
        return out

    Judge(reference, args)
    lines = [f"Shape {shape}, {len(alive)} calls.", f"Earlier outputs still alive: {alive}"]
    if device == "cuda":
        lines.append(f"MiB allocated: {used}")
    return "\n\n".join(lines)


COSTS = (peak_memory, small_ops_time, deform_conv_time, memory)
PARTS = {part.__name__: part for part in (*COSTS, torch_ops, corpus, development, held_out, hints, rivals)}


def run_part(name: str, device: str, seeds: int) -> str:
    torch.manual_seed(0)
    start = time.perf_counter()
    text = PARTS[name](device, seeds)
    if device == "cuda":
        torch.cuda.synchronize()  # raises if this part left the device unusable
    return f"{text}\n\nThis part took {time.perf_counter() - start:.0f} s."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the Markdown here too")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--seeds", type=int, default=1, help="seeds for the corpus")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all, but no rivals on a GPU")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, not {options.seeds}")
    on_gpu = options.device == "cuda"
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # for the workers: Triton reads it when it is imported
    machine = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    sections, status = [f"# Checkers: {machine}, torch {torch.__version__}"], 0
    print(sections[0], flush=True)
    # A sticky CUDA error lasts as long as its process, so the parts run in a worker that can be replaced.
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = new_worker()
    for name in options.parts or [name for name in PARTS if not (on_gpu and name == "rivals")]:
        try:
            text = worker.submit(run_part, name, options.device, options.seeds).result()
        except Exception:
            text, status = f"FAILED\n\n```\n{traceback.format_exc()}```", 1
            worker.shutdown()
            worker = new_worker()
        sections.append(f"## {PARTS[name].__doc__}\n\n{text}")
        print(f"\n{sections[-1]}", flush=True)
        if options.out:
            options.out.write_text("\n\n".join(sections) + "\n")
    worker.shutdown()
    return status


if __name__ == "__main__":
    sys.exit(main())
