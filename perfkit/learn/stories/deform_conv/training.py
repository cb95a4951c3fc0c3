"""Train a small deformable model under autocast, with the drop-in and with torchvision."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor, nn

from perfkit.checking.settings import seeded
from perfkit.device import Environment, default_device
from perfkit.fingerprint import code_hash, digest
from perfkit.ops.deform_conv.investigation import OP
from perfkit.ops.deform_conv.module import DeformConv2d
from perfkit.plumbing.files import write_atomically
from perfkit.report.style import BLUE, ORANGE, Plot, tidy
from perfkit.results.recording import measured_or_recorded
from perfkit.timing import measure


class Unwarp(nn.Module):
    """Given a warped picture and the flow that warped it, it learns the offsets that undo that."""

    def __init__(self, layer: Callable[..., nn.Module], channels: int) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, channels, 1), nn.Conv2d(channels, 3, 1)
        self.layers = nn.ModuleList(layer(channels, channels, 3, padding=1) for _ in range(2))
        self.points = nn.Conv2d(2, 2 * 27, 1)
        nn.init.zeros_(self.points.weight)

    def forward(self, picture: Tensor, flow: Tensor) -> Tensor:
        features = self.stem(picture)
        for layer, points in zip(self.layers, self.points(10 * flow).chunk(2, dim=1), strict=True):
            features = F.leaky_relu(
                layer(features, points[:, :18], 2 * points[:, 18:].div(10).sigmoid()), 0.2
            )
        return self.head(features)


class Run(BaseModel, frozen=True):
    losses: list[float]
    wall_ms: float  # the median time of a whole step
    device_ms: float  # the GPU's busy time in a step


class Training(BaseModel, frozen=True):
    shape: list[int]  # of a deformable layer's input
    runs: dict[str, Run]
    # These are copied from the recording that holds it.
    environment: Environment | None = None
    source_hash: str | None = None
    origin: str = Field(default="Recorded", exclude=True)
    provenance: str = Field(default="", exclude=True)

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")

    def plot(self) -> Plot:
        """Plot the loss curves, and the time of a step."""
        ours, theirs = self.runs["perfkit"], self.runs["torchvision"]
        ends = [statistics.mean(run.losses[-10:]) for run in (ours, theirs)]
        title = (
            f"The loss ends at {ends[0]:.3f} against {ends[1]:.3f}, "
            f"and a step takes {ours.wall_ms:.1f} ms against {theirs.wall_ms:.1f}"
        )
        caption = f"Two deformable layers on {self.shape}, under autocast. {self.provenance}"
        figure = Plot(title, 3.8, caption)
        curves, bars = map(tidy, figure.subplots(1, 2, width_ratios=(3, 2)))
        for shift, (name, colour, width) in enumerate((("torchvision", ORANGE, 3.5), ("perfkit", BLUE, 1.2))):
            run = self.runs[name]
            curves.plot(run.losses, color=colour, lw=width, label=name)
            drawn = bars.bar(
                [0.4 * shift - 0.2, 0.4 * shift + 0.8], [run.wall_ms, run.device_ms], 0.38, color=colour
            )
            bars.bar_label(drawn, fmt="{:.1f}", fontsize=9)
        curves.set(xlabel="step", ylabel="mean squared error", ylim=(0, None))
        curves.legend(frameon=False)
        bars.set_xticks([0, 1], ["wall time", "GPU busy"])
        bars.set_ylabel("ms for a step")
        return figure


def training() -> Training:
    """Train the model on the GPU, or return the recorded run where there is none."""
    shape, steps = ([8, 64, 128, 256], 150) if torch.cuda.is_available() else ([2, 8, 16, 16], 10)
    recording = measured_or_recorded(
        f"{OP.name}/training.json",
        Training,
        lambda: train(shape, steps),
        digest(code_hash(train), OP.source_hash()),
    )
    known = ("environment", "source_hash", "origin", "provenance")
    return recording.value.model_copy(update={name: getattr(recording, name) for name in known})


def train(shape: list[int], steps: int) -> Training:
    """Train with each layer in turn, from the same weights and on the same batches."""
    from torchvision import ops

    device, runs = default_device(), {}
    for name, layer in (("perfkit", DeformConv2d), ("torchvision", ops.DeformConv2d)):
        with seeded(device, 0):
            runs[name] = _run(Unwarp(layer, shape[1]).to(device), shape, steps, device)
    return Training(shape=shape, runs=runs)


def _run(model: Unwarp, shape: list[int], steps: int, device: torch.device) -> Run:
    on_gpu = device.type == "cuda"
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=on_gpu)

    def step(warped: Tensor, flow: Tensor, picture: Tensor) -> float:
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=on_gpu):
            loss = F.mse_loss(model(warped, flow), picture)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    losses, seconds = [], []
    for _ in range(steps):
        batch = _batch(shape, device)
        batch[0].sum().item()  # so that making it is not in the step's time
        start = time.perf_counter()
        losses.append(step(*batch))
        seconds.append(time.perf_counter() - start)
    device_us = measure(lambda: step(*batch), cache="warm", budget_s=0.1).device_us
    return Run(losses=losses, wall_ms=1000 * statistics.median(seconds), device_ms=device_us / 1000)


def _batch(shape: list[int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return a random picture warped by a smooth flow of a few pixels, that flow, and the picture itself."""
    images, _, height, width = shape

    def smooth(channels: int, grain: int) -> Tensor:
        coarse = torch.randn(images, channels, height // grain + 2, width // grain + 2, device=device)
        return F.interpolate(coarse, (height, width), mode="bicubic")

    picture, flow = smooth(3, 4), smooth(2, 64)
    identity = F.affine_grid(torch.eye(2, 3, device=device).expand(images, 2, 3), list(picture.shape), False)
    pixel = torch.tensor([2 / width, 2 / height], device=device)
    warped = F.grid_sample(picture, identity + 2 * pixel * flow.permute(0, 2, 3, 1), align_corners=False)
    return warped, flow, picture
