"""Compare two torch modules, layer by layer.

Three runs go in step: the model, the reference, and the reference with every op rounded to the model's
precision. At each module's edge the model is judged, and then all three go on from the reference's values.
So each stretch of code answers for itself alone, and no activation outlives its use.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.capture.untouched import untouched
from perfkit.checking.tensors import replica, unexpanded
from perfkit.device.tf32 import float32_as, has_tf32, tf32_allowed
from perfkit.models.divergence.alignment import common_layers, matching_layers, survey_of
from perfkit.models.divergence.backend import Backend, placed, weights
from perfkit.models.divergence.findings import Findings, Visit
from perfkit.models.divergence.lanes import ROOT, Edge, Lane, hooked, layers_of, tensors_in, twin
from perfkit.models.divergence.rounding import Score, coarsest, distance, fitted, is_plain, score
from perfkit.models.divergence.suspect import Suspect
from perfkit.plumbing.torch_internals import pytree

_MATMULS = ("mm", "attention", "transformer", "linear")


@dataclass(frozen=True)
class _Side:
    model: nn.Module
    layers: dict[str, nn.Module]
    device: torch.device


@dataclass
class _Frame:
    """A call that has not yet returned."""

    visit: Visit
    inputs: Any
    precision: str


def compare_layers(reference: nn.Module, backend: Backend, passes: Sequence[Sequence[Any]]) -> Findings:
    model = backend.model
    assert isinstance(model, nn.Module)
    ours = _side(reference, layers_of(reference), passes[0])
    theirs = _side(model, matching_layers(model, ours.layers), passes[0])
    casting = backend.casting(theirs.device)

    def lane(role: str, module: nn.Module, args: Sequence[Any], stops: Any, leaves: Any = None) -> Lane:
        side, cast = (theirs, casting) if role == "model" else (ours, nullcontext)
        return Lane(role, module, placed(args, module), side.layers, stops, side.device, cast, leaves)

    with ExitStack() as stack:
        stack.enter_context(untouched(reference, ()))
        for setting in (backend.products(theirs.device), hooked(ours.layers), hooked(theirs.layers)):
            stack.enter_context(setting)
        with float32_as("ieee"):
            expected = survey_of(lane("reference", twin(reference), passes[0], ours.layers))
        with untouched(model, ()):
            found = survey_of(lane("model", model, passes[0], theirs.layers))
        stops, leaves = common_layers(expected, found)

        exact, coarse = twin(reference), twin(reference)
        stack.enter_context(untouched(model, ()))
        judge = _Judge(ours, theirs, leaves, stack.enter_context(_overwriting()))
        for number, args in enumerate(passes):
            decoys = leaves if number else None
            with (
                lane("model", model, args, stops, decoys) as got,
                lane("reference", exact, args, stops, decoys) as truth,
                lane("rounded reference", coarse, args, stops, decoys) as sound,
            ):
                judge.run(got, truth, sound, number)

    findings = judge.findings
    for key, visit in findings.visits.items():
        if key in found.samples and key in expected.samples:
            pairs = _paired(found.samples[key], expected.samples[key]).values()
            visit.accumulated = distance([a for a, _ in pairs], [b for _, b in pairs])
    if merged := {name for name, _, _ in expected.edges} - stops - {ROOT}:
        findings.notes.append(
            f"{len(merged)} of the reference's layers, such as {min(merged)}, are not called alike in the model, "
            "or give no dense tensor. Each is judged as a part of the module that calls it."
        )
    if backend.tf32 and not has_tf32(theirs.device):
        findings.notes.append(f"TF32 was asked for, but {theirs.device} has none.")
    if judge.culprit:
        name, (args, kwargs) = judge.culprit
        wrong, right = (side.model if name == ROOT else side.layers[name] for side in (theirs, ours))
        findings.suspect = Suspect(wrong, right, args, kwargs, backend, theirs.device)
    findings.device = theirs.device
    return findings


def _side(model: nn.Module, layers: dict[str, nn.Module], args: Sequence[Any]) -> _Side:
    tensors = [*weights(model), *tensors_in(args).values()]
    return _Side(model, layers, tensors[0].device)


def _paired(got: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """By path; or by position, where one side gives a tuple or a keyword and the other does not."""
    if len(got) == len(truth) and got.keys() != truth.keys():
        got = dict(zip(truth, got.values(), strict=True))
    return {path: (got[path], each) for path, each in truth.items() if path in got}


@contextmanager
def _overwriting() -> Iterator[Any]:
    """Gives a function that writes over a tensor, and so keeps its address, strides and aliases.

    Memory that outlives the runs, such as a table that the model keeps, gets its values back.
    """
    saved: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def overwrite(tensor: Tensor, values: Tensor) -> None:
        if tensor.shape != values.shape:
            return
        if (storage := tensor.untyped_storage()) not in saved:
            saved[storage] = storage.clone()
        with torch.inference_mode():
            target = unexpanded(tensor)
            target.copy_(fitted(values[tuple(map(slice, target.shape))], tensor.dtype))

    try:
        yield overwrite
    finally:
        for storage, values in list(saved.items()):
            if storage.nbytes() == values.nbytes():
                storage.copy_(values)


def _may_use_tf32(device: torch.device, ops: set[str]) -> bool:
    cudnn: Any = torch.backends.cudnn
    kinds = _MATMULS if tf32_allowed() else ()
    allowed = [*kinds, *(kind for kind in ("conv", "rnn") if getattr(cudnn, kind).fp32_precision == "tf32")]
    names = {op.partition("::")[2].replace("_convert", "") for op in ops}
    return has_tf32(device) and any(kind in name for kind in allowed for name in names)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class _Judge:
    """Walks three lanes in step, and charges what it finds at each edge to the innermost running module."""

    def __init__(self, ours: _Side, theirs: _Side, leaves: set[str], overwrite: Any) -> None:
        self.findings = Findings()
        self.culprit: tuple[str, Any] | None = None
        self._ours, self._theirs, self._leaves, self._overwrite = ours, theirs, leaves, overwrite

    def run(self, model: Lane, reference: Lane, rounded: Lane, number: int) -> None:
        calls = Counter[str]()

        def frame(name: str, inputs: Any, truth: Any) -> _Frame:
            calls[name] += 1
            both = [side.model if name == ROOT else side.layers[name] for side in (self._theirs, self._ours)]
            visit = self.findings.visit(name, calls[name], type(both[0]).__name__)
            held = [each for module in both for each in weights(module, recurse=name in self._leaves)]
            dtypes = [each.dtype for each in (*held, *tensors_in((inputs, truth)).values())]
            kept = pytree.tree_map(lambda each: replica(each) if is_plain(each) else each, inputs)
            return _Frame(visit, kept, coarsest(dtypes))

        frames = [frame(ROOT, (model.args, {}), reference.args)]
        autocast, passing_on_random = None, False
        for step, got in enumerate(model):
            owner, before = frames[-1], _random_state(reference.device)
            with float32_as("ieee"):
                truth = reference.step()
            random = not torch.equal(before, _random_state(reference.device))

            # A layer is judged for the dtypes that it shows, not for one that it slips into unasked.
            shown = [each.dtype for each in (*got.tensors.values(), *truth.tensors.values())]
            cast = {autocast, got.autocast} & {dtype for _, _, dtype in model.arithmetic.ran}
            tf32 = _may_use_tf32(model.device, {op for op, _, _ in reference.arithmetic.ran})
            owner.precision = coarsest([owner.precision, *shown, *cast])
            if tf32 and owner.precision == "float32":
                owner.precision = "tf32"
            rounded.arithmetic.precision, autocast = owner.precision, got.autocast
            with float32_as("ieee"):
                sound = rounded.step()

            devices = {device for _, device, _ in model.arithmetic.ran}
            owner.visit.ran_on |= set(map(str, devices or {each.device for each in got.tensors.values()}))
            owner.visit.precision = owner.precision
            if sound.key != truth.key:
                self.findings.unfinished(number, owner.visit, "rounding changes which layers it calls")
                return
            if got.key != truth.key:
                problem = f"it goes on to {got.name} where the reference goes on to {truth.name}"
                self._charge(owner, Score(math.inf, 0, math.inf, problem), number, step)
                self.findings.unfinished(number, owner.visit, "the two runs part ways")
                return
            owner.visit.random |= random
            # What a random layer returned has been overwritten, so it matches until more work is done on it.
            passing_on_random = owner.visit.random or (passing_on_random and not model.arithmetic.ran)
            for found in self._judge(got, truth, sound, owner.precision):
                if not owner.visit.random:
                    found = replace(found, evidence="none") if passing_on_random else found
                    self._charge(owner, found, number, step)

            if got.entering:
                frames.append(frame(got.name, got.value, truth.value))
            else:
                self.findings.finish(frames.pop().visit)
                if frames:
                    frames[-1].precision = coarsest([frames[-1].precision, *shown])

    def _judge(self, got: Edge, truth: Edge, sound: Edge, precision: str) -> list[Score]:
        """Scores an edge's tensors, and then puts the reference's values in their place."""
        what = f"the input that it gives {got.name}" if got.entering else "its output"
        pairs, rounded = _paired(got.tensors, truth.tensors), sound.tensors
        scores = []
        missing = [path for path in truth.tensors if path not in pairs]
        if missing and (got.name == ROOT or not pairs):
            scores.append(Score(math.inf, 0, math.inf, f"{what}{missing[0]} is missing"))
        changed = []
        for path, (mine, right) in pairs.items():
            coarse = rounded.get(path, right)
            # Most inputs are the output before, which has been judged and replaced already.
            if not (got.entering and torch.equal(mine, right.to(mine))):
                found = score(mine, right, coarse, precision)
                problem = found.problem and f"{what}{'' if got.entering else path} {found.problem}"
                scores.append(replace(found, problem=problem))
                changed.append((mine, right))
            if not torch.equal(coarse, right):
                changed.append((coarse, right))
        for tensor, right in changed:
            self._overwrite(tensor, right)
        return scores

    def _charge(self, owner: _Frame, found: Score, number: int, step: int) -> None:
        if self.findings.charge(owner.visit, found, number, step):
            self.culprit = owner.visit.layer, owner.inputs
