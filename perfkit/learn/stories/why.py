"""The recordings and the last figure of the notebook "Why is it slow?", whose cells hold the kernels and the calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from perfkit.checking import Judge
from perfkit.checking.settings import poisoned_memory, seeded
from perfkit.device import default_device, describe
from perfkit.device.memory import out_of_memory
from perfkit.device.usable import has_gpu
from perfkit.explain import Explanation, SideBySide
from perfkit.fingerprint import code_hash
from perfkit.kernel import KernelError, emulate
from perfkit.kernel.errors import CompileError, NoCompilerError
from perfkit.plumbing.display import Result, View
from perfkit.plumbing.words import number
from perfkit.report.scales import left_labels, right_labels, round_ticks
from perfkit.report.style import BLUE, GRID, ORANGE, RED, Plot, tidy
from perfkit.results.recording import NotRecordedError, measured_or_recorded
from perfkit.timing import measure

Launcher = Callable[..., Tensor]
Explainer = Callable[[Callable[[], Tensor]], Explanation]
Size = tuple[int, ...]
_GROSS_ERROR = 0.01  # of the largest value, which is far beyond rounding even in float16


class Outcome(BaseModel, frozen=True):
    """What is recorded of one step. A step that is wrong, or that could not run, has no time."""

    name: str
    status: Literal["right", "wrong", "not run", "peer"]
    message: str = ""
    device_us: float | None = None  # at the ladder's full size
    explained_size: Size = ()
    explanation: Explanation | None = None

    @property
    def verdict(self) -> str:
        """The first finding, or else the bound, in a few words."""
        if self.explanation is None:
            return self.status
        if (timing := self.explanation.timing) and timing.method == "events" and not self.explanation.trace:
            return "not explained without CUPTI"
        if findings := self.explanation.findings:
            return findings[0].kind
        table = self.explanation.df
        return f"bound by {table.bound[table.device_us.idxmax()]}" if "bound" in table else ""


@dataclass(frozen=True, repr=False)
class Step(Result):
    """One version of a kernel, with its verdict, its time and what `pk.explain` said of it."""

    ladder: "Ladder"
    outcome: Outcome
    no_recording: str = ""  # why none stands in, where there is no GPU

    @property
    def explanation(self) -> Explanation:
        """What `pk.explain` returned. It is empty if the kernel is wrong or could not run."""
        nothing = Explanation(environment=describe(torch.device("cpu")), origin="Not run")
        return self.outcome.explanation or nothing

    @property
    def share(self) -> float | None:
        """Its speed as a share of the peer's, if both were timed on one model of GPU."""
        peer = self.ladder.peer
        if not (peer and peer.outcome.device_us and self.outcome.device_us):
            return None
        same_gpu = peer.explanation.environment.gpu == self.explanation.environment.gpu
        return peer.outcome.device_us / self.outcome.device_us if same_gpu else None

    def beside(self, other: "Step") -> SideBySide:
        """Put the two explanations side by side, under the steps' names."""
        return self.explanation.beside(other.explanation, (self.outcome.name, other.outcome.name))

    def _view(self) -> View:
        outcome = self.outcome
        if outcome.status == "wrong":
            return View(f"{outcome.name}: wrong, so it is neither timed nor explained.", [outcome.message])
        if outcome.status == "not run":
            return View(f"{outcome.name}: not run.", [outcome.message], provenance=[self.no_recording])
        said = self.explanation._view()
        size = _times(outcome.explained_size)
        where = "" if outcome.explained_size == self.ladder.size else f", on {size}"
        notes = [" ".join(filter(None, [self._speed(), outcome.message])), *said.notes]
        provenance = [*said.provenance, self.no_recording]
        return View(
            f"{outcome.name}{where}: {said.headline}", list(filter(None, notes)), said.body, provenance
        )

    def _speed(self) -> str:
        ladder, device_us = self.ladder, self.outcome.device_us
        if device_us is None:
            return ""
        facts = [f"{number(device_us)} µs"]
        if ladder.moved_bytes:
            facts.append(f"{number(ladder.moved_bytes(*ladder.size) / device_us / 1e3)} GB/s")
        if ladder.flops:
            facts.append(f"{number(ladder.flops(*ladder.size) / device_us / 1e6)} TFLOP/s")
        if ladder.peer and self.share and self.outcome.status != "peer":
            facts.append(f"{self.share:.0%} of the speed of {ladder.peer.outcome.name}")
        return f"On {_times(ladder.size)}: {', '.join(facts)}."


@dataclass(eq=False)
class Ladder:
    """Versions of one kernel. Each has a recording of its own, so an edit to one leaves the others theirs.

    Attributes:
        inputs: takes the numbers of a size and `device`, and returns the arguments as a tuple.
        size: what is timed and explained on a GPU.
        small: what is checked against `reference` in float64, and what the emulator counts.
        moved_bytes, flops: take the numbers of a size, and give the work from which a rate is shown.
    """

    name: str
    inputs: Callable[..., Sequence[Tensor]]
    reference: Launcher
    _: KW_ONLY
    size: Size
    small: Size
    moved_bytes: Callable[..., float] | None = None
    flops: Callable[..., float] | None = None
    peer: Step | None = field(default=None, init=False, repr=False)
    steps: dict[str, Step] = field(default_factory=dict, init=False, repr=False)

    def step(self, name: str, launch: Launcher, explain: Explainer, explain_on: Size | None = None) -> Step:
        """Check `launch`, and if it is right, hand `explain` a call of it. A step of the same name is replaced.

        With no GPU, the recording of this very code stands in, or else the emulator checks it and counts.
        `explain_on` is a smaller size, for a kernel whose counters would take too long to read.
        """
        self.steps.pop(name, None)
        self.steps[name] = self._take(name, launch, explain, explain_on or self.size, is_peer=False)
        return self.steps[name]

    def against(self, name: str, launch: Launcher, explain: Explainer) -> Step:
        """Explain a library's call, of whose speed each step then shows its share. It need not give the same result."""
        self.peer = self._take(name, launch, explain, self.size, is_peer=True)
        return self.peer

    def _take(self, name: str, launch: Launcher, explain: Explainer, size: Size, is_peer: bool) -> Step:
        def run() -> Outcome:
            try:
                if has_gpu():
                    return self._run(name, launch, explain, size, is_peer)
                with emulate():
                    return self._run(name, launch, explain, self.small, is_peer)
            except Exception as error:
                if isinstance(error, CompileError | NoCompilerError) or out_of_memory(error):
                    return Outcome(name=name, status="not run", message=str(error))
                if isinstance(error, KernelError):
                    return Outcome(name=name, status="wrong", message=str(error))
                raise

        file = "-".join(re.findall(r"\w+", f"{self.name} {name}".lower()))
        source = code_hash(self.inputs, self.reference, launch, explain, self.size, self.small, size, is_peer)
        try:
            return Step(self, measured_or_recorded(f"why/{file}.json", Outcome, run, source).value)
        except NotRecordedError as error:
            return Step(self, run(), str(error))

    def _run(self, name: str, launch: Launcher, explain: Explainer, size: Size, is_peer: bool) -> Outcome:
        on_gpu = default_device().type == "cuda"
        if is_peer and not on_gpu:
            return Outcome(name=name, status="not run", message="Timing it needs a GPU.")
        is_right, message = (True, "") if is_peer else self._check(launch, on_gpu)
        if not is_right:
            return Outcome(name=name, status="wrong", message=message)
        explanation = explain(partial(launch, *self._make(size)))
        if not isinstance(explanation, Explanation):
            raise TypeError(f"explain must return what pk.explain does, not a {type(explanation).__name__}.")
        timing = explanation.timing if on_gpu else None
        if on_gpu and (size != self.size or timing is None or timing.cache != "cold"):
            timing = measure(partial(launch, *self._make(self.size)), budget_s=0.1)
        return Outcome(
            name=name,
            status="peer" if is_peer else "right",
            message=message,
            device_us=timing.device_us if timing else None,
            explained_size=size,
            explanation=explanation,
        )

    def _check(self, launch: Launcher, on_gpu: bool) -> tuple[bool, str]:
        """Return whether it is right, and a sentence on that. A check in float64 would not fit at the full size."""

        def rounded(*args: Tensor) -> Tensor:
            with (
                poisoned_memory()
            ):  # or an output that is not written could hold the last step's right answer
                return launch(*args).to(args[0].dtype)  # tensor cores return their float32 sums

        verdict = Judge(self.reference, self._make(self.small)).check(rounded, conventions=False)
        if not verdict:
            return False, f"On {_times(self.small)}: {verdict.failures[0]}"
        if not on_gpu:
            return True, "It passed its check in the emulator."
        args = self._make(self.size)
        got, want = rounded(*args), self.reference(*args)
        if got.shape == want.shape and (got - want).abs().max() <= _GROSS_ERROR * want.abs().max():
            return True, "It passed its check."
        return False, f"It is right on {_times(self.small)}, but differs from torch on {_times(self.size)}."

    def _make(self, size: Size) -> tuple[Tensor, ...]:
        with seeded(device := default_device(), 0):
            return tuple(self.inputs(*size, device=device))


def plot(*ladders: Ladder) -> Plot:
    """Plot each step's time, with its share of its peer's speed and what `pk.explain` said of it."""
    steps = [step for ladder in ladders for step in (*_slowest_first(ladder), ladder.peer) if step]
    timed = {row: us for row, step in enumerate(steps) if (us := step.outcome.device_us)}
    if not timed:
        return Plot(
            "There are no times to draw", 0.8, "Timing needs a GPU, or a recording of this very code."
        )
    sizes = dict.fromkeys(_times(ladder.size) for ladder in ladders)
    said = [steps[row].explanation for row in timed]
    sources = dict.fromkeys(found.environment.provenance(found.origin, "cold L2") for found in said)
    sources |= dict.fromkeys(warning for found in said if found.timing for warning in found.timing.warnings)
    figure = Plot(_title(ladders), 1.6 + 0.34 * len(steps), "\n".join(sources))
    axes = tidy(figure.subplots())
    low, high = min(timed.values()) / 2, max(timed.values())
    high *= (high / low) ** 0.35
    for row, step in enumerate(steps):
        status = step.outcome.status
        if row in timed:
            axes.barh(row, timed[row], 0.7, color=ORANGE if status == "peer" else BLUE)
            share = f" ({step.share:.0%})" if step.share and status != "peer" else ""
            axes.text(timed[row], row, f" {number(timed[row])} µs{share}", va="center", fontsize=9)
        else:
            untimed = " not run" if status == "not run" else " not timed without a GPU"
            words, colour = (" wrong", RED) if status == "wrong" else (untimed, None)
            axes.text(low, row, words, va="center", fontsize=9, color=colour)
    axes.set(xscale="log", xlim=(low, high))
    round_ticks(axes.xaxis, low, high)
    axes.set_xlabel(
        f"µs on {' and '.join(sizes)} (log scale). In brackets: the share of the orange bar's speed.",
        fontsize=9,
    )
    axes.grid(axis="x", color=GRID)
    left_labels(axes, [step.outcome.name for step in steps])
    right_labels(axes, [step.outcome.verdict if row in timed else "" for row, step in enumerate(steps)])
    for row in range(1, len(steps)):
        if steps[row].ladder is not steps[row - 1].ladder:
            axes.axhline(row - 0.5, color="#555555", linewidth=0.6)
    return figure


def _slowest_first(ladder: Ladder) -> list[Step]:
    return sorted(ladder.steps.values(), key=lambda step: -(step.outcome.device_us or float("inf")))


def _title(ladders: Sequence[Ladder]) -> str:
    claims = []
    for ladder in ladders:
        if ladder.peer and (shares := {name: s.share for name, s in ladder.steps.items() if s.share}):
            best = max(shares, key=shares.__getitem__)
            claims.append(f"“{best}” reaches {shares[best]:.0%} of the speed of {ladder.peer.outcome.name}")
    return ", and ".join(claims) or "No step has a time to compare with its peer's"


def _times(size: Size) -> str:
    return " × ".join(map(str, size))
