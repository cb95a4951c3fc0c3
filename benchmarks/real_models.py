"""The time and the peak GPU memory of the whole-model tools, on models of a real size.

python -m benchmarks.real_models [--models llama,vit] [--dtypes bfloat16] [--tools capture,diverge] [--small]

A row times the tool and not the building of its models, but its peak includes their weights. The first row that
times a model includes the start of CUPTI, and a compiled row includes the compilation.
"""

import gc
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
import typer
from torch import Tensor, nn

import perfkit as pk
from corpus.model_ops import OPS
from corpus.real_models import NAMES, build
from perfkit.device import describe

DECODERS = ("llama", "gpt2")
CAPTURED = {
    "llama": ["linear", "any_attention", "rms_norm_eps", "silu"],
    "gpt2": ["conv1d_gpt2", "any_attention", "layer_norm", "gelu_tanh"],
    "bert": ["linear_bias", "any_attention", "layer_norm_eps", "gelu"],
    "vit": ["linear_bias", "any_attention", "layer_norm_eps", "gelu"],
    "resnet": ["conv2d", "batch_norm", "relu"],
}
NEW_TOKENS, REPEATS = 8, 3
GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Subject:
    name: str
    dtype: torch.dtype
    large: bool
    limit: bool

    def build(self, dtype: torch.dtype | None = None) -> tuple[Any, tuple[Tensor, ...]]:
        return build(self.name, dtype or self.dtype, "cuda" if GPU else "cpu", self.large)


class Outcome(NamedTuple):
    passed: bool
    summary: str
    result: Any


Job = Callable[[], Outcome]  # the part that is timed


def capture(subject: Subject) -> Job:
    model, args = subject.build()

    @torch.no_grad()
    def job() -> Outcome:
        found = {op: pk.capture(model, args, OPS[op]) for op in CAPTURED[subject.name]}
        calls = (f"{op} {sum(case['model calls'] for case in cases)}" for op, cases in found.items())
        return Outcome(
            True, f"{sum(map(len, found.values()))} cases from these calls: {', '.join(calls)}", found
        )

    return job


def profile(subject: Subject, what: str, compiled: bool = False) -> Job:
    model, args = subject.build()
    if compiled:
        # All layers share one graph, which compiles far sooner than the whole model's. With a cache, each layer's
        # attention would need its own, so generation compiles only the MLPs.
        model.config.use_cache = what == "generation"
        for layer in model.model.layers:
            (layer.mlp if what == "generation" else layer).compile()
    fn, kwargs = model, {}
    if what == "generation":
        fn, kwargs = model.generate, {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    elif what == "training":
        fn = partial(_training_step, model.train(), torch.optim.AdamW(model.parameters(), lr=1e-5))

    def job() -> Outcome:
        found = pk.profile(fn, args, kwargs, repeats=REPEATS, limit=subject.limit)
        table, products = found.df, [entry for entry in found.entries if entry.flops]
        summary = (
            f"{table.ms.sum():,.1f} ms in ops, {found.wall_us / 1000:,.1f} ms of wall time, "
            f"{table.flops.sum() / 1e9:,.2f} GFLOP; {table.op[0]} takes {table.share[0]:.0%}"
        )
        has_limits = not (GPU and subject.limit) or all(entry.limit_us for entry in products)
        return Outcome(bool(products) and has_limits, summary, found)

    return job


def _training_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
    output = model(x)
    getattr(output, "logits", output).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def diverge(subject: Subject, gradients: bool) -> Job:
    (reference, args), (model, _) = subject.build(torch.float32), subject.build()
    model.load_state_dict(reference.state_dict())
    layer = _plant(model, _with_half_the_gradient if gradients else _too_large)

    def job() -> Outcome:
        found = pk.diverge(reference, model, args, gradients=gradients)
        named = found.first_gradient if gradients else found.first
        others = len(set(found.wrong) - {layer})
        return Outcome(
            named == layer and not others, f"{_naming(named, layer)}; others blamed: {others}", found
        )

    return job


def snapshot(subject: Subject) -> Job:
    """Take a snapshot, save it, change a layer, take another, and compare the two."""
    model, args = subject.build()

    def job() -> Outcome:
        runs = {subject.name: (model, args)}
        with tempfile.TemporaryDirectory() as folder:
            pk.snapshot(runs, budget_s=0.05).save(f"{folder}/before")
            layer = _plant(model, _too_large)
            changes = pk.Snapshot.load(f"{folder}/before").compare(pk.snapshot(runs, budget_s=0.05))
        named = changes.df.first_layer[0]
        return Outcome(named == layer, _naming(named, layer), changes)

    return job


def _plant(model: nn.Module, fault: Callable[[Tensor], Tensor]) -> str:
    """Pass the output of the middle linear or convolutional layer through `fault`, and return that layer's name."""
    kinds = ("Linear", "Conv1D", "Conv2d")
    layers = [(name, layer) for name, layer in model.named_modules() if type(layer).__name__ in kinds]
    name, layer = layers[len(layers) // 2]
    forward = layer.forward
    layer.forward = lambda x: fault(forward(x))
    return name


def _too_large(y: Tensor) -> Tensor:
    return 1.25 * y


def _with_half_the_gradient(y: Tensor) -> Tensor:
    return y.detach() + (y - y.detach()) / 2


def _naming(named: str | None, planted: str) -> str:
    return f"named {planted}" if named == planted else f"named {named or 'no layer'}, and not {planted}"


# Each row's tool, and the models that it runs on.
TOOLS: dict[str, tuple[Callable[[Subject], Job], Sequence[str]]] = {
    "capture": (capture, NAMES),
    "profile-prefill": (partial(profile, what="prefill"), NAMES),
    "profile-generation": (partial(profile, what="generation"), DECODERS),
    "profile-training": (partial(profile, what="training"), NAMES),
    "diverge-layer": (partial(diverge, gradients=False), NAMES),
    "diverge-gradient": (partial(diverge, gradients=True), NAMES),
    "snapshot": (snapshot, NAMES),
    "compiled-prefill": (partial(profile, what="prefill", compiled=True), ["llama"]),
    "compiled-generation": (partial(profile, what="generation", compiled=True), ["llama"]),
    "compiled-training": (partial(profile, what="training", compiled=True), ["llama"]),
}


@contextmanager
def _peaks() -> Iterator[list[int]]:
    """Collect the peaks of torch's GPU memory. There are several, since `pk.measure` resets the counter."""
    peaks: list[int] = []
    reset = torch.cuda.reset_peak_memory_stats

    def keep_and_reset(device: Any = None) -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        reset(device)

    if GPU:
        reset()
    with mock.patch.object(torch.cuda, "reset_peak_memory_stats", keep_and_reset):
        yield peaks
    if GPU:
        keep_and_reset()


def run_row(subject: Subject, tool: str) -> tuple[list[str], Outcome]:
    """Return the cells for seconds, weights and peak memory, with the outcome. An exception is an outcome too."""
    try:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        job = TOOLS[tool][0](subject)
        held = torch.cuda.memory_allocated()
        if GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        with _peaks() as peaks:
            outcome = job()
        memory = [f"{size / 2**30:.1f}" for size in (held, max(peaks))] if GPU else ["", ""]
        return [f"{time.perf_counter() - start:.1f}", *memory], outcome
    except Exception as error:
        traceback.print_exc()
        return ["", "", ""], Outcome(False, " ".join(f"{type(error).__name__}: {error}".split())[:200], "")


def _chosen(given: str, names: Sequence[str]) -> list[str]:
    """Return the names in a comma-separated list. "diverge" stands for all that start with "diverge-"."""
    chosen = []
    for word in given.split(","):
        if not (matches := [name for name in names if word in (name, name.partition("-")[0])]):
            raise typer.BadParameter(f"{word!r} is not one of {', '.join(names)}.")
        chosen += matches
    return chosen


def main(
    models: str = ",".join(NAMES),
    dtypes: str = "bfloat16,float32",
    tools: str = typer.Option(
        "capture,profile,diverge,snapshot,compiled", help="Or rows, as in diverge-layer."
    ),
    small: bool = typer.Option(False, help="Use the tiny models, which also run on a CPU."),
    limit: bool = typer.Option(False, help="Give profiles limits. Measuring them needs an idle GPU, once."),
    verbose: bool = typer.Option(False, help="Print every result to stderr, and not only those that failed."),
) -> None:
    rows = product(
        _chosen(models, NAMES), _chosen(dtypes, ["bfloat16", "float32"]), _chosen(tools, list(TOOLS))
    )
    if not (GPU or small):
        raise typer.BadParameter("There is no GPU here. Pass --small to rehearse on the CPU.")
    print(describe(torch.device("cuda" if GPU else "cpu")).provenance("Measured"), end="\n\n")
    print(
        "| model | dtype | tool | seconds | weights, GiB | peak, GiB | result |\n" + "|---" * 7 + "|",
        flush=True,
    )
    passed = True
    for name, dtype, tool in rows:
        if name in TOOLS[tool][1]:
            cells, outcome = run_row(Subject(name, getattr(torch, dtype), not small, limit), tool)
            summary = outcome.summary if outcome.passed else f"FAILED: {outcome.summary}"
            print(f"| {' | '.join([name, dtype, tool, *cells, summary])} |", flush=True)
            if verbose or not outcome.passed:
                print(f"{name}, {dtype}, {tool}:\n{outcome.result}\n", file=sys.stderr, flush=True)
            passed &= outcome.passed
            del outcome  # a divergence holds its wrong layer, which would count in the next row's peak
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
