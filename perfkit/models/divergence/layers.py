"""Compare two torch modules, layer by layer.

Three runs go in lockstep: the model, the reference, and the reference with every op rounded to the model's
precision. At each module boundary the model is scored, and then all three continue from the reference's values.
So an error does not spread to later layers, and no activation has to be kept, unless gradients are judged.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.capture.untouched import untouched
from perfkit.checking.tensors import replica, unexpanded
from perfkit.device.tf32 import float32_as, has_tf32, tf32_allowed
from perfkit.models.divergence.alignment import common_layers, log_run, matching_layers
from perfkit.models.divergence.backend import Backend, weights
from perfkit.models.divergence.findings import Findings, LayerCall
from perfkit.models.divergence.gradients import Backward
from perfkit.models.divergence.rounding import Score, coarsest, distance, is_plain, saturate, score
from perfkit.models.divergence.stepping import (
    ROOT,
    Boundary,
    SteppedRun,
    device_of,
    hooked,
    layers_of,
    shallow_copy,
)
from perfkit.models.divergence.suspect import Suspect
from perfkit.models.nested import copied, tensors_in
from perfkit.plumbing.torch_internals import pytree

_MATMULS = ("mm", "attention", "transformer", "linear")


@dataclass
class _Frame:
    """Holds a call that has not yet returned."""

    call: LayerCall
    inputs: Any
    precision: str


def compare_layers(
    reference: nn.Module,
    backend: Backend,
    passes: Sequence[Sequence[Any]],
    keywords: Sequence[str] = (),
    gradients: bool = False,
) -> Findings:
    """Compare the two on each pass's arguments, of which the last go by `keywords`."""
    model = backend.model
    assert isinstance(model, nn.Module)
    device = device_of(model, passes[0])
    reference_layers = layers_of(reference)
    model_layers = matching_layers(model, reference_layers)
    new_run = partial(
        SteppedRun, keywords=keywords, differentiated=_to_differentiate(passes[0]) if gradients else None
    )
    run_model = partial(new_run, "model", model, layers=model_layers, casting=backend.casting(device))
    run_reference = partial(new_run, layers=reference_layers)

    with untouched(reference, ()), backend.products(device), hooked(reference_layers), hooked(model_layers):
        with float32_as("ieee"):
            reference_log = log_run(run_reference("reference", shallow_copy(reference), passes[0]))
        with untouched(model, ()):
            model_log = log_run(run_model(passes[0]))
        stops, leaves = common_layers(reference_log, model_log)

        exact, coarse = shallow_copy(reference), shallow_copy(reference)
        with untouched(model, ()), _overwriting() as overwrite:
            lockstep = _Lockstep(leaves, overwrite)
            for pass_index, args in enumerate(passes):
                options: dict[str, Any] = {"stops": stops, "leaves": leaves if pass_index else None}
                with (
                    run_model(args, **options) as model_run,
                    run_reference("reference", exact, args, **options) as reference_run,
                    run_reference("rounded reference", coarse, args, **options) as rounded_run,
                ):
                    runs = model_run, reference_run, rounded_run
                    backward = Backward(runs, lockstep.findings) if gradients and not pass_index else None
                    lockstep.run_pass(*runs, pass_index, backward)
                if backward:
                    inputs = backward.judge()
                    if first := lockstep.findings.first_gradient:
                        lockstep.first_wrong = lockstep.first_wrong or (first.layer, inputs)

    findings = lockstep.findings
    for key, call in findings.calls.items():
        if key in model_log.samples and key in reference_log.samples:
            pairs = _paired(model_log.samples[key], reference_log.samples[key]).values()
            call.accumulated = distance([a for a, _ in pairs], [b for _, b in pairs])
    if merged := reference_log.layers - stops:
        findings.notes.append(
            f"{len(merged)} of the reference's layers, such as {min(merged)}, are not called alike in the model, "
            "or give no dense tensor. Each is judged as a part of the module that calls it."
        )
    if backend.tf32 and not has_tf32(device):
        findings.notes.append(f"TF32 was asked for, but {device} has none.")
    if lockstep.first_wrong:
        name, (args, kwargs) = lockstep.first_wrong
        layers = model_layers.get(name, model), reference_layers.get(name, reference)
        findings.suspect = Suspect(*layers, args, kwargs, backend, device, gradients=findings.first is None)
    findings.device = device
    return findings


def _to_differentiate(args: Sequence[Any]) -> list[str]:
    """Return the paths of the first tensor and of those that ask for a gradient. The others may be masks."""
    tensors = enumerate(tensors_in(args).items())
    return [path for i, (path, x) in tensors if x.is_floating_point() and (i == 0 or x.requires_grad)]


def _paths(got: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, str]:
    """Map paths in `truth` to those in `got`, by position where only one side uses a tuple or a keyword."""
    if len(got) == len(truth) and got.keys() != truth.keys():
        return dict(zip(truth, got, strict=True))
    return {path: path for path in truth if path in got}


def _paired(got: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    return {path: (got[own], truth[path]) for path, own in _paths(got, truth).items()}


@contextmanager
def _overwriting() -> Iterator[Any]:
    """Yield a function that overwrites a tensor in place, which keeps its address, strides and aliases.

    Memory that outlives the runs, such as a table that the model keeps, gets its values back.
    """
    saved: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def overwrite(tensor: Tensor, values: Tensor) -> None:
        if tensor.shape != values.shape:
            return
        if (storage := tensor.untyped_storage()) not in saved:
            saved[storage] = storage.clone()
        with torch.inference_mode():
            target = unexpanded(tensor.data)  # which autograd does not count as a change
            target.copy_(saturate(values[tuple(map(slice, target.shape))], tensor.dtype))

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


class _Lockstep:
    """Steps three runs together, and gives the error at each boundary to the innermost running module."""

    def __init__(self, leaves: set[str], overwrite: Any) -> None:
        self.findings = Findings()
        self.first_wrong: tuple[str, Any] | None = None  # the layer's name and its inputs
        self._leaves, self._overwrite = leaves, overwrite

    def run_pass(
        self,
        model: SteppedRun,
        reference: SteppedRun,
        rounded: SteppedRun,
        pass_index: int,
        backward: Backward | None,
    ) -> None:
        calls = Counter[str]()

        def frame(name: str, inputs: Any, truth: Any) -> _Frame:
            calls[name] += 1
            layers = [run.layers.get(name, run.model) for run in (model, reference)]
            call = self.findings.layer_call(name, calls[name], type(layers[0]).__name__)
            held = [weight for layer in layers for weight in weights(layer, recurse=name in self._leaves)]
            dtypes = [tensor.dtype for tensor in (*held, *tensors_in((inputs, truth)).values())]
            copies = pytree.tree_map(lambda leaf: replica(leaf) if is_plain(leaf) else leaf, inputs)
            return _Frame(call, copied(copies), coarsest(dtypes))

        frames = [frame(ROOT, (model.args, {}), reference.args)]
        autocast, forwards_random = None, False
        for step, got in enumerate(model):
            current, before = frames[-1], _random_state(reference.device)
            with float32_as("ieee"):
                truth = reference.step()
            random = not torch.equal(before, _random_state(reference.device))

            # The budget follows the dtypes at the boundary, so a narrower one that is used inside is a fault.
            visible_dtypes = [tensor.dtype for tensor in (*got.tensors.values(), *truth.tensors.values())]
            cast = {autocast, got.autocast} & {dtype for _, _, dtype in model.arithmetic.ran}
            tf32 = _may_use_tf32(model.device, {op for op, _, _ in reference.arithmetic.ran})
            current.precision = coarsest([current.precision, *visible_dtypes, *cast])
            if tf32 and current.precision == "float32":
                current.precision = "tf32"
            rounded.arithmetic.precision, autocast = current.precision, got.autocast
            with float32_as("ieee"):
                rounded_step = rounded.step()

            devices = {device for _, device, _ in model.arithmetic.ran}
            current.call.ran_on.update(map(str, devices or {x.device for x in got.tensors.values()}))
            current.call.precision = current.precision
            if rounded_step.key != truth.key:
                self.findings.unfinished(pass_index, current.call, "rounding changes which layers it calls")
                return
            if got.key != truth.key:
                problem = f"it goes on to {got.name} where the reference goes on to {truth.name}"
                self._add_score(current, Score(math.inf, 0, math.inf, problem), pass_index, step)
                self.findings.unfinished(pass_index, current.call, "the models call different layers")
                return
            current.call.random |= random
            # What a random layer returned has been overwritten, so it matches until more work is done on it.
            forwards_random = current.call.random or (forwards_random and not model.arithmetic.ran)
            for found in self._compare(got, truth, rounded_step, current.precision):
                if not current.call.random:
                    found = replace(found, evidence="none") if forwards_random else found
                    self._add_score(current, found, pass_index, step)
            if backward:
                boundaries = got, truth, rounded_step
                paths = [_paths(boundary.tensors, truth.tensors) for boundary in boundaries]
                backward.cut_at(boundaries, paths, current.call, current.precision, current.inputs)

            if got.entering:
                frames.append(frame(got.name, got.value, truth.value))
            else:
                self.findings.finish(frames.pop().call)
                if frames:
                    frames[-1].precision = coarsest([frames[-1].precision, *visible_dtypes])

    def _compare(self, got: Boundary, truth: Boundary, rounded: Boundary, precision: str) -> list[Score]:
        """Score a boundary's tensors, and then overwrite them with the reference's values."""
        what = f"the input that it gives {got.name}" if got.entering else "its output"
        pairs, rounded_tensors = _paired(got.tensors, truth.tensors), rounded.tensors | rounded.state
        scores = []
        missing = [path for path in truth.tensors if path not in pairs]
        if missing and (got.name == ROOT or not pairs):
            scores.append(Score(math.inf, 0, math.inf, f"{what}{missing[0]} is missing"))
        for path, expected in truth.state.items():  # another kind of cache is judged only by its effects
            if path in got.state and got.state[path].shape == expected.shape:
                pairs[path] = got.state[path], expected
        changed = []
        for path, (actual, expected) in pairs.items():
            coarse, is_state = rounded_tensors.get(path, expected), path in truth.state
            # Most inputs are the output before, which has been judged and replaced already. So is most of a cache.
            if not ((got.entering or is_state) and torch.equal(actual, expected.to(actual))):
                found = score(actual, expected, coarse, precision)
                name = f"what it leaves in {path}" if is_state else what if got.entering else what + path
                scores.append(replace(found, problem=found.problem and f"{name} {found.problem}"))
                changed.append((actual, expected))
            if not torch.equal(coarse, expected):
                changed.append((coarse, expected))
        for tensor, expected in changed:
            self._overwrite(tensor, expected)
        return scores

    def _add_score(self, current: _Frame, found: Score, pass_index: int, step: int) -> None:
        if self.findings.add_score(current.call, found, pass_index, step):
            self.first_wrong = current.call.layer, current.inputs
