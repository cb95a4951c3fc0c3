"""One function on one case: run or time its forward and backward pass."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.cases.tensors import named_tensors
from perfkit.checking.modules import Slots, bind, module_of, slots_of, substituted
from perfkit.checking.primitives import flatten, is_float8
from perfkit.checking.settings import seeded
from perfkit.checking.tensors import Tensors, replica, same_bits, unexpanded
from perfkit.explain import Explanation, explain
from perfkit.op import Function, Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.timing import Timing, measure
from perfkit.timing.result import Cache


class _Passes:
    """Runs `fn` on private copies of its arguments, buffers and upstream gradients, and renews those it writes to."""

    def __init__(self, fn: Function, args: Sequence[Any], op: Op, lent: contextlib.ExitStack) -> None:
        self._fn, self._original, self._op, self._lent = fn, args, op, lent
        self._weights = weights_of(fn, args)
        self._overwrites = self._overwrites_upstream = True  # until it is seen not to
        self._ran_backward = False
        self.prepare_backward()
        now = tensors_in(self.args), [slot.tensor for slot in weights_of(fn, args).values()]
        before = tensors_in(args), [slot.tensor for slot in self._weights.values()]
        self._overwrites = bool(op.inplace) or not all(map(_same, now, before))
        self.upstream: list[Tensor] = _upstream(self._differentiable)

    def prepare_forward(self) -> None:
        self.outputs: Tensors = {}  # which frees the last graph
        self._differentiable: list[Tensor] = []
        if self._overwrites:
            self._lent.close()
            self._lent.enter_context(substituted({}, {}, unpaired=self._weights))
            copies = pytree.tree_map_only(
                Tensor, lambda x: replica(x).requires_grad_(x.requires_grad), self._original
            )
            named = named_tensors(copies, self._op.argument_names(len(copies)))
            named |= {name: slot.tensor for name, slot in self._weights.items() if not slot.is_buffer}
            self.leaves = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
            # Autograd forbids writing to a leaf.
            self.args = [
                pytree.tree_map_only(Tensor, torch.clone, arg) if position in self._op.inplace else arg
                for position, arg in enumerate(copies)
            ]

    def forward(self) -> Any:
        return self._fn(*self.args)

    def prepare_backward(self) -> None:
        """Build a new graph, since a backward pass may free or overwrite what the forward pass saved."""
        self.prepare_forward()
        self.outputs = {
            name: x for name, x in flatten(self.forward(), "output").items() if isinstance(x, Tensor)
        }
        self._differentiable = [x for x in self.outputs.values() if x.requires_grad and self.leaves]
        if self._ran_backward and self._overwrites_upstream:
            used, self.upstream = self.upstream, _upstream(self._differentiable)
            self._overwrites_upstream = not all(map(same_bits, used, self.upstream))

    def backward(self) -> Sequence[Tensor | None]:
        self._ran_backward, leaves = True, list(self.leaves.values())
        return torch.autograd.grad(self._differentiable, leaves, self.upstream, allow_unused=True)


@contextlib.contextmanager
def prepared(fn: Function, args: Sequence[Any], op: Op) -> Iterator[_Passes]:
    """Yield the passes of `fn`, after one forward pass. Its modules get their own buffers back afterwards."""
    with contextlib.ExitStack() as lent:
        yield _Passes(fn, args, op, lent)


def weights_of(fn: Function, args: Sequence[Any]) -> Slots:
    """Return the parameters and buffers of `fn`, as "self.weight", and of the modules among `args`."""
    slots = slots_of(module_of(fn), "self.")
    for position, arg in enumerate(pytree.tree_leaves(args)):
        slots |= slots_of(arg, f"args[{position}].") if isinstance(arg, nn.Module) else {}
    return slots


def _same(now: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
    return len(now) == len(before) and all(
        a is b or a.is_meta or (a.shape == b.shape and same_bits(unexpanded(a), unexpanded(b)))
        for a, b in zip(now, before, strict=True)
    )


def _upstream(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Draw a gradient for each output, laid out as that is. The values depend only on the shapes."""
    gradients = []
    for seed, output in enumerate(outputs, start=0x5EED):
        with seeded(output.device, seed):
            drawn = torch.float16 if is_float8(output.dtype) else output.dtype  # there is no randn in float8
            values = torch.randn(output.shape, dtype=drawn, device=output.device)
        gradients.append(torch.empty_like(output).copy_(values))
    return gradients


def named_results(op: Op, fn: Function, args: Sequence[Any], like: Function | None = None) -> Tensors:
    """Run both passes once, and return the outputs, the overwritten arguments and the gradients by name.

    With `like`, the parameters of `fn` take the names that they have there, and any that it lacks are left out.
    """
    names, own = op.argument_names(len(args)), slots_of(module_of(fn), "self.")
    paired = own if like is None else bind(fn, slots_of(module_of(like), "self.")).slots
    renamed = {id(slot.tensor): name for name, slot in paired.items()}
    with prepared(fn, args, op) as passes:
        written = named_tensors([passes.args[i] for i in op.inplace], [names[i] for i in op.inplace])
        results = passes.outputs | {f"{name} afterwards": tensor for name, tensor in written.items()}
        gradients = passes.backward() if passes.upstream else ()
        for (name, leaf), gradient in zip(passes.leaves.items(), gradients, strict=False):
            if gradient is not None and (name not in own or id(leaf) in renamed):
                results[f"grad {renamed.get(id(leaf), name)}"] = gradient.to_dense()
    return {name: tensor.detach() for name, tensor in results.items()}


def time_passes(
    fn: Function, args: Sequence[Any], op: Op, cache: Cache, device: torch.device, budget_s: float = 1.0
) -> dict[str, Timing]:
    timed = functools.partial(measure, cache=cache, device=device, budget_s=budget_s)
    with prepared(fn, args, op) as passes:
        on_gpu = any(output.is_cuda for output in passes.outputs.values())
        timings = {"forward": timed(passes.forward, setup=passes.prepare_forward)}
        if passes.upstream:
            timings["backward"] = timed(passes.backward, setup=passes.prepare_backward)
    if on_gpu:
        # A pass that launches nothing, such as a sum's backward, takes the GPU no time, whatever it takes the host.
        idle: dict[str, Any] = {"samples": (0.0,), "method": "cupti", "cache": cache, "peak_bytes": 0}
        timings = {
            phase: replace(timing, **idle) if timing.method == "wall" else timing
            for phase, timing in timings.items()
        }
    return timings


def explain_passes(
    fn: Function, args: Sequence[Any], op: Op, cache: Cache, device: torch.device, timings: dict[str, Timing]
) -> dict[str, Explanation]:
    """Explain each pass. One on a GPU takes its time from `timings`, so that a row has one time for each pass."""
    explained = functools.partial(explain, cache=cache, device=device)
    with prepared(fn, args, op) as passes:
        found = {"forward": explained(passes.forward, setup=passes.prepare_forward)}
        if passes.upstream:
            found["backward"] = explained(passes.backward, setup=passes.prepare_backward)
    return {
        phase: why.model_copy(update={"timing": timings[phase]}) if why.timing and phase in timings else why
        for phase, why in found.items()
    }


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors among the leaves of `tree`, and the parameters of the modules among them."""
    groups = (
        leaf.parameters() if isinstance(leaf, nn.Module) else [leaf] for leaf in pytree.tree_leaves(tree)
    )
    return [x for group in groups for x in group if isinstance(x, Tensor)]
