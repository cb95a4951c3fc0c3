"""Turn the first wrong layer into the arguments that `pk.check` takes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.models.divergence.backend import Backend
from perfkit.models.divergence.stepping import shallow_copy, tensors_in
from perfkit.plumbing.torch_internals import pytree


@dataclass(frozen=True, eq=False)
class Suspect:
    module: nn.Module
    reference_module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backend: Backend
    device: torch.device

    def for_check(self) -> tuple[Any, Any, tuple[Any, ...]]:
        """Return the layer, its reference and its inputs, with the keyword arguments after the others."""
        module, reference_module = shallow_copy(self.module), shallow_copy(self.reference_module)
        casting, count = self.backend.casting(self.device), len(self.args)

        def split(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            return inputs[:count], dict(zip(self.kwargs, inputs[count:], strict=True))

        def layer(*inputs: Any) -> Any:
            args, kwargs = split(inputs)
            with torch.no_grad(), self.backend.products(self.device), casting():
                return module(*args, **kwargs)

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
        return layer, reference, inputs
