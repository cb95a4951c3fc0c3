"""The layer, the runs and the recordings of the notebook "An upgrade changes the answer"."""

import base64
import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor, nn

from perfkit.device import default_device
from perfkit.fingerprint import code_hash
from perfkit.fingerprint.released import text_hash
from perfkit.kernel import emulate
from perfkit.learn.stories.skipped import Skipped as Skipped
from perfkit.models.profile import Profile, profile
from perfkit.models.snapshot import Snapshot, snapshot
from perfkit.models.snapshot.file import Index
from perfkit.models.snapshot.take import Call
from perfkit.plumbing.display import Result, Table, Verdict, View
from perfkit.plumbing.files import shipped_folder, write_atomically
from perfkit.report.scales import plain_ticks, round_ticks
from perfkit.report.style import BLUE, GRID, ORANGE, Plot, literal, tidy
from perfkit.results.recording import NotRecordedError, measured_or_recorded, measuring

DATA = shipped_folder("data") / "upgrade"
SHAPES = list(itertools.product((1, 8, 32), (16, 64, 128, 512)))  # batch and tokens
_SMALL_SHAPES = [(1, 16), (3, 23)]  # for the emulator
Project = Callable[[Tensor, Tensor, Tensor], Tensor]


def normal(*shape: int, seed: int = 0) -> Tensor:
    """Return normal random numbers from NumPy, so that every version of torch gets the same ones."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


# `source_hash` covers the exact text of these two classes, so any edit to them orphans the folders that users saved.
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
    """Keeps what a classifier reads. That depends on every token, and keeps a recording small."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


def with_kernel(layer: Attention, project: Project, pack: Callable[[Tensor], Tensor]) -> Attention:
    """Return a copy of `layer` whose projections are `project(x, pack(weight), bias)`. Weights are packed once."""
    engine = copy.deepcopy(layer)
    for name in ("query", "key", "value", "output"):
        setattr(engine, name, _Projection(getattr(engine, name), project, pack))
    return engine


def engine(model: nn.Module, project: Project, pack: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return a copy of any model in which each `nn.Linear` is `project(x, pack(weight), bias)`."""

    def forward(packed: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return project(x.reshape(-1, x.shape[-1]), packed, bias).view(*x.shape[:-1], -1)

    model = copy.deepcopy(model)
    for linear in _linears(model):
        vars(linear)["forward"] = functools.partial(forward, pack(linear.weight.detach()), _bias(linear))
    return model


def first_weights(model: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of the model's first `nn.Linear`, or made-up ones if it has none."""
    if linears := _linears(model):
        return linears[0].weight.detach(), _bias(linears[0])
    print("This model has no nn.Linear, so the kernel is left out of it, and is tried on a made-up weight.")
    return normal(64, 64).to(default_device()), normal(64).to(default_device())


def _linears(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear]


def _bias(linear: nn.Linear) -> Tensor:
    return linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias.detach()


def is_shipped(model: nn.Module) -> bool:
    """Return whether `model` is the layer that the recordings are of, and not the reader's own."""
    return type(model) is Attention


def by_shape(layer: Attention, shapes: list[tuple[int, int]]) -> dict[str, Call]:
    """Return a call of `layer` for each batch size and number of tokens, as `snapshot` takes them."""
    model, weight = nn.Sequential(layer, _FirstToken()), layer.norm.weight
    return {
        _name(batch, tokens): (model, (normal(batch, tokens, len(weight)).to(weight.device),))
        for batch, tokens in shapes
    }


def across_versions() -> dict[str, Call]:
    """Return the calls that `benchmarks.versions` runs in each install of torch, on the CPU."""
    layer = Attention()
    return {
        "clone(t(w))": (lambda w: torch.clone(torch.t(w)), (normal(64, 64),)),
        "batch 1, 16 tokens, all outputs": (layer, (normal(1, 16, 768),)),
        **by_shape(layer, list(itertools.product((1, 4), (16, 64, 128)))),
    }


class NoProfile(Result):
    """Stands in for a profile that would have needed a GPU."""

    def _view(self) -> View:
        return View("This kernel is not the one that was recorded, and profiling it needs a GPU.")

    def plot(self) -> Plot:
        return Plot(str(self), 0.6)


@dataclass(frozen=True, repr=False)
class Speeds(Verdict):
    """The layer's times as torch runs it, and with the notebook's kernel. It is true if the answers agree."""

    plain: Snapshot
    ours: Snapshot
    profile: Profile | NoProfile
    source_hash: str

    @property
    def passed(self) -> bool:
        return bool(self.plain.compare(self.ours).df["values"].isin(["identical", "rounding"]).all())

    def save(self, folder: Path) -> None:
        if isinstance(self.profile, NoProfile):
            raise ValueError("There are no speeds to save, since this kernel ran only in the emulator.")
        self.plain.save(folder / "plain")
        self.ours.save(folder / "ours")
        self.profile.save(folder / "profile.json")
        write_atomically(folder / "source-hash.txt", self.source_hash)

    @classmethod
    def load(cls, folder: Path) -> "Speeds":
        plain, ours = Snapshot.load(folder / "plain"), Snapshot.load(folder / "ours")
        saved_hash = (folder / "source-hash.txt").read_text().strip()
        return cls(plain, ours, Profile.load(folder / "profile.json"), saved_hash)

    def plot(self) -> Plot:
        view = self._view()
        if isinstance(self.profile, NoProfile):
            return Plot(view.headline, 0.8, *view.provenance)
        return _plot_throughput(self._throughput(), view.headline, *view.provenance)

    def _view(self) -> View:
        wrong = "Our kernel's answers are WRONG"
        if isinstance(self.profile, NoProfile):
            title = "Our kernel's answers are right, and timing it needs a GPU" if self else wrong
            return View(title, provenance=[f"On a small layer, against torch's. {self.ours.provenance}"])
        table = self._throughput()
        plain, ours = table.per_second.to_numpy().reshape(2, -1)
        shares = f"{min(ours / plain):.0%} to {max(ours / plain):.0%}"
        title = f"Our kernel answers {shares} as many queries as torch's layer" if self else wrong
        caption = f"{self.ours.provenance} One layer in float32; wall time, so the host's work counts."
        return View(title, body=[Table(table)], provenance=[caption])

    def _throughput(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"layer": side.index.label, "batch": batch, "tokens": tokens, "per_second": 1000 * batch / ms}
            for side in (self.plain, self.ours)
            for (batch, tokens), ms in zip(SHAPES, side.df.wall_ms, strict=True)
        )


def _plot_throughput(table: pd.DataFrame, title: str, caption: str) -> Plot:
    """Plot both layers' queries per second, in a panel for each batch size."""
    figure = Plot(title, 3.8, caption)
    panels = figure.subplots(1, table.batch.nunique(), sharey=True)
    for axes, (batch, rows) in zip(panels, table.groupby("batch"), strict=True):
        layers = rows.groupby("layer", sort=False)
        for (name, line), colour, marker in zip(layers, (ORANGE, BLUE), "os", strict=False):
            axes.loglog(line.tokens, line.per_second, color=colour, marker=marker, label=literal(name))
        tidy(axes).set_xticks(sorted(set(rows.tokens)))
        plain_ticks(axes.xaxis)
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.set_title(f"batch of {batch}", fontsize=10)
        axes.set_xlabel("tokens (log scale)")
        axes.grid(color=GRID)
    round_ticks(panels[0].yaxis, table.per_second.min(), table.per_second.max())
    panels[0].set_ylabel("queries per second (log scale)")
    panels[0].legend(frameon=False, fontsize=9)
    return figure


class _StoredSnapshot(BaseModel, frozen=True):
    """A snapshot inside a recording, so that its values and its times are replaced together."""

    index: Index
    values: str  # its safetensors file, in base64

    @classmethod
    def take(cls, layer: Attention, label: str) -> "_StoredSnapshot":
        timed = layer.norm.weight.is_cuda
        shapes, budget_s = (SHAPES, 0.05) if timed else (_SMALL_SHAPES, 0.0)
        taken = snapshot(by_shape(layer, shapes), label=label, budget_s=budget_s, layers=False)
        return cls(index=taken.index, values=base64.b64encode(save(taken.tensors)).decode())

    def opened(self, live: bool) -> Snapshot:
        tensors = load(base64.b64decode(self.values))
        return Snapshot(self.index, tensors, "measured now" if live else "recorded")


class _Measured(BaseModel, frozen=True):
    plain: _StoredSnapshot
    ours: _StoredSnapshot
    profile: Profile | None

    def opened(self, source_hash: str, live: bool) -> Speeds:
        return Speeds(
            self.plain.opened(live), self.ours.opened(live), self.profile or NoProfile(), source_hash
        )


def speeds(project: Project, pack: Callable[[Tensor], Tensor], source: str = "", data: Path = DATA) -> Speeds:
    """Check and time the layer with this kernel, and as torch runs it.

    With no GPU, return the times saved in `data / "gpu"`, or else the shipped ones. If neither is of this code, only
    check it, in the emulator.

    `source`, the kernel's text, is needed only to match a folder that was saved with a hash of that alone.
    """

    def measure() -> _Measured:
        return _measure(project, pack)

    now = code_hash(project, pack, Attention, with_kernel, by_shape, SHAPES)
    saved = Speeds.load(data / "gpu") if (data / "gpu").exists() and not measuring() else None
    if saved is not None and saved.source_hash == now:
        return saved
    if saved is None or saved.source_hash != source_hash(source):
        with contextlib.suppress(NotRecordedError):
            recording = measured_or_recorded("upgrade/speeds.json", _Measured, measure, now)
            return recording.value.opened(now, measuring())
        saved = None
    checked = measure().opened(now, live=True)
    return saved if saved is not None and checked else checked  # that hash does not cover the launcher


def _measure(project: Project, pack: Callable[[Tensor], Tensor]) -> _Measured:
    device = default_device()
    on_gpu = device.type == "cuda"
    layer = Attention().to(device) if on_gpu else Attention(width=80, heads=4)
    ours_layer = with_kernel(layer, project, pack)
    with emulate():  # affects only CPU tensors
        ours = _StoredSnapshot.take(ours_layer, "with our kernel")
    return _Measured(
        plain=_StoredSnapshot.take(layer, "torch's layer"),
        ours=ours,
        profile=profile(ours_layer, (normal(32, 128, 768).to(device),)) if on_gpu else None,
    )


def source_hash(source: str) -> str:
    """Return the hash that older saved folders hold. It covers the kernel's text, but not its launcher."""
    return text_hash([source, inspect.getsource(Attention), inspect.getsource(_Projection)])


def _name(batch: int, tokens: int) -> str:
    return f"batch {batch}, {tokens} tokens"
