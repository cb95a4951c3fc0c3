"""Wrap the reference as a function from float64 inputs and upstream gradients to float64 results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from perfkit.checking.calls import Arguments, Function, backward, forward, writes_to_leaf
from perfkit.checking.primitives import roundoff
from perfkit.checking.tensors import Noise, Tensors, replicas, same_bits, unexpanded
from perfkit.device.tf32 import float32_as


@dataclass(frozen=True)
class Reference:
    fn: Function
    arguments: Arguments
    written: tuple[str, ...]  # the in-place arguments that the reference does write to
    dtypes: dict[str, torch.dtype]  # what each result's dtype must be
    upstream: Tensors  # in the dtypes of the outputs
    narrowed: tuple[str, ...]  # outputs that the reference rounds, though it is given float64

    @property
    def working_dtype(self) -> torch.dtype:
        """Return the coarsest floating dtype among the results, or failing that among the inputs."""
        inputs = [tensor.dtype for tensor in self.arguments.tensors.values()]
        # As in torch's type promotion, a 0-dimensional tensor does not count.
        scalars = {f"grad {name}" for name, tensor in self.arguments.tensors.items() if not tensor.ndim}
        floats = [d for name, d in self.dtypes.items() if d.is_floating_point and name not in scalars]
        return max(floats or [d for d in inputs if d.is_floating_point] or [torch.float64], key=roundoff)

    def point(self, tensors: Tensors | None = None, upstream: Tensors | None = None) -> Tensors:
        """Return the differentiable inputs in float64: the floating-point arguments and the upstream gradients."""
        values = _floating_tensors(self.arguments, tensors or self.arguments.tensors)
        values |= {f"upstream {name}": tensor for name, tensor in (upstream or self.upstream).items()}
        return {name: tensor.double().contiguous() for name, tensor in values.items()}

    def __call__(
        self,
        point: Tensors,
        dtype: torch.dtype = torch.float64,
        perturb_output: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensors:
        """Return the results at `point`, computed in `dtype`. `perturb_output` changes what backward sees."""
        with torch.autocast(self.arguments.device.type, enabled=False), float32_as("ieee"):
            call = forward(self.fn, self.arguments, _call_tensors(self.arguments, point, dtype), self.written)
            upstream = {name: point[f"upstream {name}"] for name in self.upstream}
            originals = []
            for output in (call.outputs[name].data for name in self.upstream):
                if perturb_output and 0 not in output.stride():
                    originals.append((output, output.clone()))
                    output.copy_(perturb_output(output))
            backward(call, {name: tensor.to(call.outputs[name].dtype) for name, tensor in upstream.items()})
            # A gradient or another output may share memory with what is about to be put back.
            call.gradients = replicas(call.gradients) if originals else call.gradients
            for output, value in reversed(originals):
                output.copy_(value)
        return {name: t.double() if t.is_floating_point() else t for name, t in call.results.items()}


def prepare_reference(reference: Function, arguments: Arguments) -> Reference:
    """Learn from two forward calls what `reference` returns and writes to, and draw upstream gradients."""
    point = _floating_tensors(arguments, arguments.tensors)
    before = _call_tensors(arguments, point, torch.float64)
    tensors = replicas(before)
    advice = "list its position in inplace=(...), or make the reference work on a copy"
    try:
        with torch.autocast(arguments.device.type, enabled=False):
            call = forward(reference, arguments, tensors, arguments.inplace)
    except Exception as error:
        if isinstance(error, RuntimeError) and writes_to_leaf(error):
            raise ValueError(f"the reference writes to an argument: {advice}") from error
        error.add_note(
            "The reference raised this on float64 copies of args. It must run in float64 and float32, "
            "so pass its weights in args, and do not fix a dtype inside it."
        )
        raise
    written = tuple(n for n in tensors if not same_bits(unexpanded(tensors[n].data), unexpanded(before[n])))
    if undeclared := [name for name in written if name not in arguments.inplace]:
        raise ValueError(f"the reference writes to {undeclared[0]}: {advice}")
    untouched = {f"{name} afterwards" for name in arguments.inplace if name not in written}
    outputs = {name: output for name, output in call.outputs.items() if name not in untouched}
    if not outputs:
        raise ValueError("the reference returns no tensor and writes to none: there is nothing to compare")

    dtypes = _output_dtypes(reference, arguments, written, outputs)
    noise = Noise(arguments.seed, stream=0)
    upstream = {
        name: noise.normal(output, torch.float64).to(dtypes[name])
        for name, output in outputs.items()
        if output.requires_grad and arguments.wants_grad
    }
    if upstream:
        dtypes |= {f"grad {name}": arguments.tensors[name].dtype for name in arguments.wants_grad}
    narrowed = tuple(n for n, t in outputs.items() if t.is_floating_point() and t.dtype != torch.float64)
    return Reference(reference, arguments, written, dtypes, upstream, narrowed)


def _output_dtypes(
    reference: Function, arguments: Arguments, written: tuple[str, ...], float64_outputs: Tensors
) -> dict[str, torch.dtype]:
    """Return the dtypes of the reference's outputs for the arguments as given. Its values are not used."""
    floats = [tensor for tensor in arguments.tensors.values() if tensor.is_floating_point()]
    deciding = [t.dtype for t in floats if t.ndim] or [t.dtype for t in floats] or [torch.float64]
    promoted = reduce(torch.promote_types, deciding)
    try:
        tensors = _call_tensors(arguments, replicas(_floating_tensors(arguments, arguments.tensors)), None)
        outputs = forward(reference, arguments, tensors, written).outputs
    except Exception:  # a reference need not exist below float32
        outputs = float64_outputs
    # A reference that computes in float64 and does not cast back is not asking for a float64 kernel.
    widened = all(tensor.dtype != torch.float64 for tensor in floats)
    dtypes = {name: outputs[name].dtype for name in float64_outputs}
    return {
        name: promoted if dtype == torch.float64 and (widened or outputs is float64_outputs) else dtype
        for name, dtype in dtypes.items()
    }


def _floating_tensors(arguments: Arguments, tensors: Tensors) -> Tensors:
    """Return the floating-point tensors. A broadcast one with no gradient may only give a shape, so it stays small."""
    return {
        name: tensor.detach() if name in arguments.wants_grad else unexpanded(tensor)
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
    }


def _call_tensors(arguments: Arguments, point: Tensors, dtype: torch.dtype | None) -> Tensors:
    """Return all the tensors of a call, with the floating ones taken from `point` and cast to `dtype`."""
    tensors = {}
    for name, given in arguments.tensors.items():
        value = point[name].to(dtype or given.dtype) if name in point else unexpanded(given)
        value = value.clone() if name in arguments.inplace else value
        tensors[name] = value.contiguous().expand(given.shape).detach()
    return tensors
