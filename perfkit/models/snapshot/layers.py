"""Keep a few kilobytes of each tensor at each module boundary, and find the first one that changed."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perfkit.checking.primitives import as_bits, sample
from perfkit.models.divergence.stepping import ROOT, layers_of
from perfkit.models.nested import state_in, tensors_in
from perfkit.models.snapshot.file import LayerTensor
from perfkit.models.snapshot.values import over_budget
from perfkit.plumbing import torch_internals
from perfkit.plumbing.words import budgets

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
LEFT_IN = "what it leaves in"
_STRETCHES = 128


def record_layers(model: nn.Module, call: Arguments, stored: dict[str, Tensor]) -> list[LayerTensor]:
    """Run the model, and describe each boundary's tensors in order. Their summaries are added to `stored`."""
    records: list[LayerTensor] = []
    running = [ROOT]
    seen: dict[str, Tensor] = {}

    def keep(place: str, x: Tensor) -> None:
        key, summary = _summarize(x)
        stored.setdefault(key, summary)
        records.append(LayerTensor(layer=running[-1], place=place, key=key, shape=list(x.shape)))

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        for path, x in (tensors_in(args) | tensors_in(kwargs)).items():
            keep(f"the input{path} that it gives {name}", x)
        running.append(name)

    def leave(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        # By position, since one version of a layer may return in a tuple what another returns alone.
        for position, x in enumerate(tensors_in(result).values()):
            keep(f"its output {position + 1}" if position else "its output", x)
        for path, x in state_in((args, kwargs, result)).items():
            if seen.get(path) is not x or module is model:  # most of a cache is other layers'
                seen[path] = x
                keep(f"{LEFT_IN} {path}", x)
        running.pop()

    eager: Any = torch.compiler.disable if torch_internals.has_compiled() else lambda hook: hook
    with ExitStack() as hooks:
        for name, layer in layers_of(model).items():
            before = partial(eager(enter), name)
            hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(eager(leave), with_kwargs=True, always_call=True))
        args, kwargs = call
        leave(model, args, kwargs, model(*args, **kwargs))
    return records


def _summarize(x: Tensor) -> tuple[str, Tensor]:
    """Return a key that any changed bit changes, and a sample with the RMS and the peak of each stretch of `x`.

    Saved snapshots hold both, so neither may change. The stretches show a few wrong elements that a sample misses.
    """
    flat = x.detach().flatten()
    sampled, count = sample(flat), flat.numel()
    summary = sampled
    if len(summary) < count and x.is_floating_point():
        stretches = F.pad(flat.double(), (0, -count % _STRETCHES)).view(_STRETCHES, -1)
        sizes = stretches.square().mean(1).sqrt(), stretches.abs().amax(1)
        summary = torch.cat([summary, *(size.to(x.dtype) for size in sizes)])
    summary = summary.to("cpu", copy=True, memory_format=torch.contiguous_format)
    checksum = int((as_bits(flat).long() * torch.arange(1, 2 * count + 1, 2, device=x.device)).sum())
    facts = (str(x.dtype), list(x.shape), checksum, as_bits(sampled).tolist())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16], summary


@dataclass(frozen=True)
class Difference:
    """Says how far one boundary's tensor moved. `over_budget` is up to 1 for rounding."""

    layer: str
    place: str
    over_budget: float

    @property
    def problem(self) -> str:
        if math.isinf(self.over_budget):
            return f"{self.place} has another shape, or other integers, NaN or infinities"
        return f"{self.place} moved {budgets(self.over_budget)} times what rounding explains"


def differences(
    old: Sequence[LayerTensor],
    new: Sequence[LayerTensor],
    before: dict[str, Tensor],
    after: dict[str, Tensor],
    budget: float,
) -> list[Difference]:
    """Return the tensors that both runs have and that are not identical, in the order of the new run."""
    earlier, found = _by_call(old), []
    for call, now in _by_call(new).items():
        was = earlier.get(call, now)
        if was.key != now.key:
            a, b = before[was.key], after[now.key]
            alike = (was.shape, a.shape) == (now.shape, b.shape)
            found.append(Difference(now.layer, now.place, over_budget(a, b) / budget if alike else math.inf))
    return found


def _by_call(records: Sequence[LayerTensor]) -> dict[tuple[str, str, int], LayerTensor]:
    calls, found = Counter[tuple[str, str]](), {}
    for record in records:
        calls[record.layer, record.place] += 1
        found[record.layer, record.place, calls[record.layer, record.place]] = record
    return found
