"""One function on one case: run or time its forward and backward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from perfkit.cases.tensors import named_tensors
from perfkit.checking.primitives import flatten
from perfkit.checking.settings import seeded
from perfkit.checking.tensors import Tensors, replica, same_bits, unexpanded
from perfkit.op import Function, Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.timing import Timing, measure
from perfkit.timing.result import Cache


class Passes:
    """Runs `fn` on a private copy of `args`, and renews that copy or the upstream gradients if it writes to them."""

    def __init__(self, fn: Function, args: Sequence[Any], op: Op) -> None:
        self._fn, self._original, self._op = fn, args, op
        self._overwrites = self._overwrites_upstream = True  # until it is seen not to
        self._ran_backward = False
        self.prepare_backward()
        pairs = zip(tensors_in(self.args), tensors_in(args), strict=True)
        self._overwrites = bool(op.inplace) or not all(
            a.is_meta or same_bits(unexpanded(a), unexpanded(b)) for a, b in pairs
        )
        self.upstream: list[Tensor] = _upstream(self._differentiable)

    def prepare_forward(self) -> None:
        self.outputs: Tensors = {}  # which frees the last graph
        self._differentiable: list[Tensor] = []
        if self._overwrites:
            copies = pytree.tree_map_only(
                Tensor, lambda x: replica(x).requires_grad_(x.requires_grad), self._original
            )
            named = named_tensors(copies, self._op.argument_names(len(copies)))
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


def _upstream(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Draw a gradient for each output, laid out as that is. The values depend only on the shapes."""
    gradients = []
    for seed, output in enumerate(outputs, start=0x5EED):
        with seeded(output.device, seed):
            drawn = torch.float16 if output.itemsize == 1 else output.dtype  # there is no randn in float8
            values = torch.randn(output.shape, dtype=drawn, device=output.device)
        gradients.append(torch.empty_like(output).copy_(values))
    return gradients


def named_results(op: Op, fn: Function, args: Sequence[Any]) -> Tensors:
    """Run both passes once, and return the outputs, the overwritten arguments and the gradients by name."""
    passes, names = Passes(fn, args, op), op.argument_names(len(args))
    written = named_tensors(
        [passes.args[place] for place in op.inplace], [names[place] for place in op.inplace]
    )
    results = passes.outputs | {f"{name} afterwards": tensor for name, tensor in written.items()}
    if passes.upstream:
        gradients = zip(passes.leaves, passes.backward(), strict=True)
        results |= {f"grad {name}": grad.to_dense() for name, grad in gradients if grad is not None}
    return {name: tensor.detach() for name, tensor in results.items()}


def time_passes(
    fn: Function, args: Sequence[Any], op: Op, cache: Cache, device: torch.device
) -> dict[str, Timing]:
    passes = Passes(fn, args, op)
    on_gpu = any(output.is_cuda for output in passes.outputs.values())
    timings = {"forward": measure(passes.forward, setup=passes.prepare_forward, cache=cache, device=device)}
    if passes.upstream:
        timings["backward"] = measure(
            passes.backward, setup=passes.prepare_backward, cache=cache, device=device
        )
    if on_gpu:
        # A pass that launches nothing, such as a sum's backward, takes the GPU no time, whatever it takes the host.
        idle: dict[str, Any] = {"samples": (0.0,), "method": "cupti", "cache": cache, "peak_bytes": 0}
        timings = {
            phase: replace(timing, **idle) if timing.method == "wall" else timing
            for phase, timing in timings.items()
        }
    return timings


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
