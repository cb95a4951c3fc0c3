"""The training run that the notebook shows: its recording and its figure."""

import gc
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, Field

import perfkit as pk
from perfkit.device import Environment
from perfkit.device.memory import borrowing, give_back, out_of_memory
from perfkit.fingerprint import code_hash, digest
from perfkit.learn.stories.deform_conv.detector import Run, Trainer
from perfkit.learn.stories.deform_conv.eager import ERROR_BOUNDS, OURS
from perfkit.ops.deform_conv.dropin import deform_conv2d
from perfkit.ops.deform_conv.investigation import OP, PEER
from perfkit.plumbing.files import write_atomically
from perfkit.plumbing.words import number, ratio
from perfkit.report.style import BLUE, ORANGE, Plot, tidy
from perfkit.results.recording import measured_or_recorded
from perfkit.timing import back_to_back_us

DETECTOR = "RetinaNet with a deformable ResNet-50"
_BATCH = (2, 3, 800, 1344)
_SMALLER_BATCHES = ((1, 3, 800, 1344), (1, 3, 416, 672))  # for a GPU on which that does not fit
_LOSS_TOLERANCE = 0.01
_Train = Callable[[list[int]], dict[str, Run]]


class Training(BaseModel, frozen=True):
    model: str = "Two deformable layers"  # the default is what released files hold
    shape: list[int]  # of the model's input
    runs: dict[str, Run]
    note: str = ""  # why the input is smaller than usual
    # These are copied from the recording that holds it.
    environment: Environment | None = None
    source_hash: str | None = None
    origin: str = Field(default="Recorded", exclude=True)
    provenance: str = Field(default="", exclude=True)

    @property
    def fault(self) -> str | None:
        """Why the drop-in's run is wrong, or None if it agrees with torchvision."""
        ours, theirs = self.runs[OURS], self.runs[PEER]
        if ours.layer_error is not None and not ours.layer_error < ERROR_BOUNDS["float16"]:
            return f"a deformable layer has a relative error of {ours.layer_error:.1e}"
        if not math.isclose(ours.losses[0], theirs.losses[0], rel_tol=_LOSS_TOLERANCE):
            return f"the first loss is {ours.losses[0]:.4g}, and torchvision's is {theirs.losses[0]:.4g}"
        return None if all(map(math.isfinite, ours.losses)) else "the loss is not finite"

    def costs(self) -> dict[str, tuple[float, float]]:
        """Return each cost of a step that was measured, with the drop-in and with torchvision."""
        ours, theirs = self.runs[OURS], self.runs[PEER]
        found = {
            "wall time, ms": (ours.wall_ms, theirs.wall_ms),
            "GPU time, ms": (ours.device_ms, theirs.device_ms),
        }
        if "events" in (ours.method, theirs.method):
            del found["GPU time, ms"]
        if ours.peak_bytes and theirs.peak_bytes:
            found["peak memory, GiB"] = ours.peak_bytes / 2**30, theirs.peak_bytes / 2**30
        return found

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")

    def plot(self) -> Plot:
        """Plot the loss curves, and the costs of a step. A wrong run is credited with no gain."""
        ours, theirs, costs = self.runs[OURS], self.runs[PEER], self.costs()
        gains = ratio(theirs.wall_ms / ours.wall_ms), ratio(theirs.device_ms / ours.device_ms)
        title = f"A step has {gains[0]} torchvision's speed by the clock, and {gains[1]} in GPU time"
        if "GPU time, ms" not in costs:
            title = f"A step has {gains[0]} torchvision's speed by the clock. Its GPU time needs CUPTI"
        sentences = [f"{self.model} on {self.shape}, under autocast.", self.note, self.provenance]
        caption = " ".join(filter(None, sentences))
        figure = Plot(f"The drop-in is WRONG: {self.fault}" if self.fault else title, 3.6, caption)
        curves, *panels = map(tidy, figure.subplots(1, 1 + len(costs), width_ratios=[3] + [1] * len(costs)))
        for name, colour, width in ((PEER, ORANGE, 3.5), (OURS, BLUE, 1.2)):
            curves.plot(self.runs[name].losses, color=colour, lw=width, label=name)
        curves.set(xlabel="step", ylabel="loss")
        curves.legend(frameon=False)
        for axes, (what, pair) in zip(panels, costs.items(), strict=True):
            drawn = axes.bar([1, 0], pair, color=[BLUE, ORANGE])
            axes.bar_label(drawn, [number(value) for value in pair], fontsize=9)
            axes.set(xticks=[], yticks=[], xlabel=what.replace(", ", ",\n"))
            axes.spines["left"].set_visible(False)
        return figure


def train(shape: list[int]) -> dict[str, Run]:
    """Do as the notebook's cell does. The code is the same, so that the two share one recording."""
    trainers = {"perfkit": Trainer(shape, deform_conv2d), "torchvision": Trainer(shape, OP.reference)}
    wall_us = back_to_back_us({name: it.step for name, it in trainers.items()}, rounds=5)
    return {name: it.run(wall_us[name], pk.measure(it.step, cache="warm")) for name, it in trainers.items()}


@borrowing()
def training(train: _Train = train) -> Training:
    """Call `train` with the shape of the largest batch that fits, and return its runs.

    With no GPU, this returns the recording of that very function, or raises NotRecordedError.
    """
    shapes = [_BATCH, *_SMALLER_BATCHES] if torch.cuda.is_available() else [(2, 3, 64, 64)]
    recording = measured_or_recorded(
        f"{OP.name}/training.json",
        Training,
        lambda: _on_first_that_fits(train, shapes),
        digest(code_hash(train, _BATCH), OP.source_hash()),
    )
    known = ("environment", "source_hash", "origin", "provenance")
    return recording.value.model_copy(update={name: getattr(recording, name) for name in known})


def _on_first_that_fits(train: _Train, shapes: Sequence[Sequence[int]], note: str = "") -> Training:
    shape, *smaller = map(list, shapes)
    try:
        return Training(model=DETECTOR, shape=shape, runs=train(shape), note=note)
    except Exception as error:
        if not (smaller and out_of_memory(error)):
            raise
    gc.collect()  # the frames of the error may be in a cycle, and they hold both models
    give_back()
    return _on_first_that_fits(train, smaller, note or f"There was not enough memory for {shape}.")
