"""Turn the first wrong layer into the arguments that `pk.check` takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.models.divergence.backend import Backend
from perfkit.models.divergence.stepping import shallow_copy
from perfkit.models.nested import copied, tensors_in
from perfkit.plumbing.torch_internals import pytree


class _WithWeights(nn.Module):
    """Shows `pk.check` the weights of the layer that a function calls, so that it checks their gradients."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.layer, *inputs)


@dataclass(frozen=True, eq=False)
class Suspect:
    module: nn.Module
    reference_module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backend: Backend
    device: torch.device
    gradients: bool = False  # whether its fault is in the backward pass

    def for_check(self) -> tuple[Any, Any, tuple[Any, ...]]:
        """Return the layer, its reference and its inputs, with the keyword arguments after the others."""
        module, reference_module = shallow_copy(self.module), shallow_copy(self.reference_module)
        casting, count = self.backend.casting(self.device), len(self.args)

        def split(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            inputs = copied(inputs)  # the layer may add to a cache
            return inputs[:count], dict(zip(self.kwargs, inputs[count:], strict=True))

        def call(callee: nn.Module, *inputs: Any) -> Any:
            # An in-place activation must not write to a tensor whose gradient is wanted.
            args, kwargs = split(copied(inputs, lambda x: x.clone() if x.requires_grad else x))
            return callee(*args, **kwargs)

        def call_on_backend(callee: nn.Module, *inputs: Any) -> Any:
            with self.backend.products(self.device), casting():
                return call(callee, *inputs)

        def layer(*inputs: Any) -> Any:
            with torch.no_grad():
                return call_on_backend(module, *inputs)

        def reference(*inputs: Any) -> Any:
            # pk.check calls this in float64 and in float32, so the weights follow the inputs.
            floating = [x.dtype for x in tensors_in(inputs).values() if x.is_floating_point()]
            state = dict([*reference_module.named_parameters(), *reference_module.named_buffers()])
            for name, weight in state.items():
                dtype = floating[0] if floating and weight.is_floating_point() else weight.dtype
                state[name] = weight.detach().to(self.device, dtype, copy=True)
            # An in-place activation must not write to the check's own inputs.
            args, kwargs = split(pytree.tree_map_only(Tensor, Tensor.clone, inputs))
            with torch.no_grad():
                return torch.func.functional_call(reference_module, state, args, kwargs)

        inputs = (*self.args, *self.kwargs.values())
        if dtype := self.backend.autocast:  # pk.check takes the precision from the inputs
            inputs = pytree.tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
            )
        if self.gradients:
            return _WithWeights(module, call_on_backend), _WithWeights(reference_module, call), inputs
        return layer, reference, inputs
