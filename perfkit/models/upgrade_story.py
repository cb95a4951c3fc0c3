"""The layer, the runs and the recordings of the notebook "An upgrade changes the answer"."""

import copy
import hashlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perfkit.device import shipped_folder, write_atomically
from perfkit.models.profile import Profile, profile
from perfkit.models.snapshot import Snapshot, snapshot
from perfkit.models.snapshot.take import Call

if TYPE_CHECKING:
    from perfkit.report.style import Plot

DATA = shipped_folder("data") / "upgrade"
SHAPES = list(itertools.product((1, 8, 32), (16, 64, 128, 512)))  # batch and tokens
Project = Callable[[Tensor, Tensor, Tensor], Tensor]


def normal(*shape: int, seed: int = 0) -> Tensor:
    """From NumPy, so that every version of torch gets the same numbers."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


class Attention(nn.Module):
    """BERT's self-attention with its output projection, residual and norm. The default sizes are BERT-base's."""

    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        for seed, weight in enumerate(self.parameters(), 1):
            weight.data = normal(*weight.shape, seed=seed) / width**0.5
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        projected = (project(x) for project in (self.query, self.key, self.value))
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.norm(x + self.output(mixed))


class _Projection(nn.Module):
    def __init__(self, linear: nn.Linear, project: Project, pack: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.linear, self.project, self.packed = linear, project, pack(linear.weight.detach())

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.flatten(0, -2), self.packed, self.linear.bias).view(x.shape)


class _FirstToken(nn.Module):
    """It is what a classifier reads, it depends on every token, and it keeps a recording small."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


def with_kernel(layer: Attention, project: Project, pack: Callable[[Tensor], Tensor]) -> Attention:
    """A copy of `layer` whose projections are `project(x, pack(weight), bias)`. Each weight is packed once, now."""
    engine = copy.deepcopy(layer)
    for name in ("query", "key", "value", "output"):
        setattr(engine, name, _Projection(getattr(engine, name), project, pack))
    return engine


def by_shape(layer: Attention, shapes: list[tuple[int, int]]) -> dict[str, Call]:
    model, weight = nn.Sequential(layer, _FirstToken()), layer.norm.weight
    return {
        _name(batch, tokens): (model, (normal(batch, tokens, len(weight)).to(weight.device),))
        for batch, tokens in shapes
    }


def across_versions() -> dict[str, Call]:
    """What `benchmarks.versions` runs in each install, on the CPU."""
    layer = Attention()
    return {
        "clone(t(w))": (lambda w: torch.clone(torch.t(w)), (normal(64, 64),)),
        "batch 1, 16 tokens, all outputs": (layer, (normal(1, 16, 768),)),
        **by_shape(layer, list(itertools.product((1, 4), (16, 64, 128)))),
    }


@dataclass(frozen=True)
class Speeds:
    """A layer on a GPU, as torch runs it and with the notebook's kernel."""

    plain: Snapshot
    ours: Snapshot
    profile: Profile
    source_hash: str

    def plot(self) -> "Plot":
        from perfkit.report.versions import plot_throughput

        verdicts = self.plain.compare(self.ours).df.set_index("run")["values"]
        right = verdicts.isin(["identical", "rounding"]).all()
        table = pd.DataFrame(
            {"layer": side.index.label, "batch": batch, "tokens": tokens, "per_second": 1000 * batch / ms}
            for side in (self.plain, self.ours)
            for (batch, tokens), ms in zip(SHAPES, side.df.wall_ms, strict=True)
        )
        plain, ours = table.per_second.to_numpy().reshape(2, -1)
        shares = f"{min(ours / plain):.0%} to {max(ours / plain):.0%}"
        title = f"With our kernel, the layer answers {shares} as many queries as with torch's"
        caption = f"{self.ours.provenance} One layer in float32; wall time, so the host's work counts."
        return plot_throughput(table, title if right else "Our kernel's answers are WRONG", caption)

    def save(self, folder: Path) -> None:
        self.plain.save(folder / "plain")
        self.ours.save(folder / "ours")
        self.profile.save(folder / "profile.json")
        write_atomically(folder / "source-hash.txt", self.source_hash)


def speeds(
    project: Project, pack: Callable[[Tensor], Tensor], source: str, data: Path = DATA
) -> Speeds | None:
    """Measured now on a GPU, or else recorded. None, with a message, if there is neither."""
    if torch.cuda.is_available():
        layer = Attention().cuda()
        engine = with_kernel(layer, project, pack)
        plain = snapshot(by_shape(layer, SHAPES), label="torch's layer", budget_s=0.05)
        ours = snapshot(by_shape(engine, SHAPES), label="with our kernel", budget_s=0.05)
        return Speeds(plain, ours, profile(engine, (normal(32, 128, 768).cuda(),)), source_hash(source))
    folder = data / "gpu"
    if not folder.exists():
        print("Nothing is recorded yet, and there is no GPU to measure on.")
        return None
    recorded_hash = (folder / "source-hash.txt").read_text().strip()
    if recorded_hash != source_hash(source):
        print("STALE: the kernel or the layer has changed since these times were recorded.")
    plain, ours = Snapshot.load(folder / "plain"), Snapshot.load(folder / "ours")
    return Speeds(plain, ours, Profile.load(folder / "profile.json"), recorded_hash)


def source_hash(source: str) -> str:
    parts = [source, inspect.getsource(Attention), inspect.getsource(_Projection)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _name(batch: int, tokens: int) -> str:
    return f"batch {batch}, {tokens} tokens"
