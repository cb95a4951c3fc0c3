"""Measure what `pk.stress` finds: in kernels with planted bugs, in torch's own ops and in perfkit's drop-ins.

    python -m benchmarks.stress --out stress.md

It uses the GPU if there is one, and otherwise the CPU and the emulator.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import perfkit as pk
from corpus import check_ops
from corpus.check_cases import fused
from corpus.hard_inputs import BUGS

DTYPES = ("float32", "float16", "bfloat16")


def planted() -> Iterator[pk.Op]:
    """Planted bugs, each beside its mended twin"""
    yield from BUGS.values()


def torch_ops() -> Iterator[pk.Op]:
    """torch's ops, as they are and run in float32, against themselves in float64"""

    def inputs(dtype: torch.dtype, device: torch.device, **shapes: list[int]) -> tuple[Tensor, ...]:
        return tuple(torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes.values())

    for name, (fn, shapes) in check_ops.OPS.items():
        variants = {"torch": fn, "in float32": fused(fn)}
        yield pk.Op(
            name, inputs, fn, variants, [dict(zip("abc", map(list, shapes), strict=False))], dtypes=DTYPES
        )


def drop_ins() -> Iterator[pk.Op]:
    """The drop-in ops, from the cases of their notebooks"""
    for name, function in [("lerp", "lerp"), ("expand_as", "expand_as"), ("deform_conv", "deform_conv2d")]:
        module = import_module(f"perfkit.ops.{name}")
        yield replace(module.OP, variants={function: getattr(module, function)})


PARTS: dict[str, Callable[[], Iterator[pk.Op]]] = {p.__name__: p for p in (planted, torch_ops, drop_ins)}


def search(ops: Iterator[pk.Op], seconds: float, seed: int) -> str:
    rows: list[dict[str, Any]] = []
    findings = []
    for op in ops:
        start = time.perf_counter()
        found = pk.stress(op, budget_s=seconds, seed=seed, progress=False)
        counts = {"findings": len(found.findings), **Counter(found.df["outcome"])}
        rows.append({"op": op.name, "seconds": round(time.perf_counter() - start), **counts})
        findings += [f"- {op.name}: {finding.headline}" for finding in found.findings]
    table = pd.DataFrame(rows).set_index("op").fillna(0).astype(int)
    table.loc["all"] = table.sum()
    return "\n\n".join([table.to_markdown(), "\n".join(findings) or "Nothing was found."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the Markdown here too")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=30.0, help="the time for each op")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    sections = [f"# Hard inputs: {machine}, torch {torch.__version__}, {options.seconds:g} s for each op"]
    print(sections[0], flush=True)
    for part in (PARTS[name] for name in options.parts):
        sections.append(f"## {part.__doc__}\n\n{search(part(), options.seconds, options.seed)}")
        print(f"\n{sections[-1]}", flush=True)
        if options.out:
            options.out.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
