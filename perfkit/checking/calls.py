"""Call a function forward and backward, with a name for every tensor that goes in or comes out."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from perfkit.checking.primitives import flatten, is_dense
from perfkit.checking.settings import seeded
from perfkit.checking.tensors import Tensors, dtype_name, replica
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import pytree

Function = Callable[..., Any]
_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Arguments:
    """Holds a private, flattened copy of a call's arguments, so that other tensors can be substituted."""

    tensors: Tensors
    others: dict[str, Any]  # every leaf in order, with None in the place of a tensor
    structure: pytree.TreeSpec
    wants_grad: tuple[str, ...]
    inplace: tuple[str, ...]
    device: torch.device
    seed: int

    def rebuild(self, tensors: Tensors) -> tuple[Any, ...]:
        return pytree.tree_unflatten(list((self.others | tensors).values()), self.structure)


def copy_arguments(fn: Function, args: Sequence[Any], inplace: Iterable[int], seed: int) -> Arguments:
    """Validate and copy `args`. Their tensors take the names of the parameters of `fn`."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}: write (x,) for one")
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    if not isinstance(inplace, Iterable):
        raise TypeError(f"inplace must be a tuple of positions in args, such as (0,), not {inplace!r}")
    positions = tuple(inplace)
    parameters = parameter_names(fn, len(args))
    paths, structure = pytree.tree_flatten_with_path(tuple(args))
    tensors, others, wants_grad, owners = {}, {}, [], {}
    for path, leaf in paths:
        position = path[0].idx  # type: ignore[attr-defined]
        name = parameters[position] + pytree.keystr(path[1:])
        others[name] = None if isinstance(leaf, Tensor) else leaf
        if isinstance(leaf, Tensor):
            _require_supported(leaf, name)
            tensors[name], owners[name] = replica(leaf), position
            if leaf.requires_grad:
                wants_grad.append(name)
    if not set(positions) <= set(owners.values()):
        raise ValueError(
            f"inplace={positions} must hold positions of tensors in args, which are "
            f"{sorted(set(owners.values()))}"
        )
    mutable = tuple(name for name, position in owners.items() if position in positions)
    device = next((t.device for t in tensors.values() if t.device.type != "cpu"), torch.device("cpu"))
    return Arguments(tensors, others, structure, tuple(wants_grad), mutable, device, seed)


def require_callable(fn: object, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be callable, not a {type(fn).__name__}: pass the function, uncalled")


def parameter_names(fn: Function, count: int, unnamed: str = "args[{}]") -> list[str]:
    """Return names for `count` positional arguments. One that `fn` does not name is `unnamed` with its position."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else unnamed.format(i) for i in range(count)]


def _require_supported(tensor: Tensor, name: str) -> None:
    if not is_dense(tensor) or tensor.is_meta:
        raise TypeError(f"{name} must be a dense tensor with values, not a sparse, nested or meta one")
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype not in _FLOAT_DTYPES):
        raise TypeError(
            f"{name} is {dtype_name(tensor.dtype)}, and only float64, float32, float16, bfloat16, integers "
            "and bool can be checked: wrap the function so that it takes and returns those"
        )


def _named_outputs(returned: Any, float_dtype: torch.dtype) -> Tensors:
    outputs = {}
    for name, value in flatten(returned, "output").items():
        if isinstance(value, Tensor):
            _require_supported(value, name)
            outputs[name] = value
        elif isinstance(value, int | float):
            outputs[name] = torch.tensor(value, dtype=float_dtype if isinstance(value, float) else None)
        elif value is not None:
            raise TypeError(
                f"{name} must be a tensor, a number, or a tuple, list or dict of them, "
                f"not a {type(value).__name__}"
            )
    return outputs


@dataclass
class Call:
    """Holds the results of one call. `forward` creates it, and `backward` adds the gradients."""

    arguments: Arguments
    leaves: Tensors
    outputs: Tensors
    gradients: Tensors = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # gradients that came back as None, and count as zero
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def results(self) -> Tensors:
        return {name: output.detach() for name, output in self.outputs.items()} | self.gradients


def forward(fn: Function, arguments: Arguments, tensors: Tensors, written: Iterable[str] = ()) -> Call:
    """Call `fn` on `tensors` themselves. The arguments named in `written` count as outputs too."""
    given, leaves = dict(tensors), {}
    for name in arguments.wants_grad:
        if name in arguments.inplace:  # autograd forbids in-place writes to a leaf
            leaves[name] = tensors[name].clone().requires_grad_()
            given[name] = tensors[name].detach().copy_(leaves[name])
        else:
            leaves[name] = tensors[name].requires_grad_()
    torch.clear_autocast_cache()  # it caches the cast of a leaf, whose values may have changed since
    with seeded(arguments.device, arguments.seed):
        returned = fn(*arguments.rebuild(given))
    # A Python float in the result is as precise as the tensors that it came from.
    float_dtype = next((t.dtype for t in tensors.values() if t.is_floating_point()), torch.float64)
    outputs = _named_outputs(returned, float_dtype)
    outputs |= {f"{name} afterwards": given[name] for name in written}
    return Call(arguments, leaves, outputs)


def backward(call: Call, upstream: Tensors) -> Call:
    """Add to `call` the gradients for `upstream`, which is keyed by the names of outputs."""
    if not upstream:
        return call
    live = [name for name in upstream if call.outputs[name].requires_grad]
    outputs = [call.outputs[name] for name in live]
    found: Sequence[Tensor | None] = [None] * len(call.leaves)
    if live:
        with _watching_raw_gradients(outputs, call):
            found = torch.autograd.grad(
                outputs, list(call.leaves.values()), [upstream[name] for name in live], allow_unused=True
            )
    for (name, leaf), gradient in zip(call.leaves.items(), found, strict=True):
        if gradient is None:
            call.missing.append(f"grad {name}")
        dense = torch.zeros_like(leaf) if gradient is None else gradient.detach().to_dense()
        call.gradients[f"grad {name}"] = dense
    return call


def writes_to_leaf(error: RuntimeError) -> bool:
    """Return whether autograd raised `error` to stop a function from mutating an input."""
    return "leaf Variable that requires grad" in str(error)


@contextmanager
def _watching_raw_gradients(outputs: list[Tensor], call: Call) -> Iterator[None]:
    """Check the dtype and shape that each custom backward returns, before autograd casts and sums it."""
    nodes: set[Any] = set()
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [child for child, _ in node.next_functions]
    custom: list[Any] = [node for node in nodes if isinstance(node, BackwardCFunction)]
    for node in custom:
        node.apply = _watched(node, call)
    try:
        yield
    finally:
        for node in custom:
            del node.apply  # or this cycle would hold the graph until the next garbage collection


def _watched(node: Any, call: Call) -> Function:
    apply = node.apply
    leaf_names = {id(leaf): name for name, leaf in call.leaves.items()}
    positions = [position for position, needed in enumerate(node.needs_input_grad) if needed]
    edges = [(child, slot) for child, slot in node.next_functions if child is not None]

    def watched(*upstream: Any) -> Any:
        returned = apply(*upstream)
        gradients = dict(enumerate(returned if isinstance(returned, tuple | list) else [returned]))
        for position, (child, slot) in zip(positions, edges, strict=False):
            raw, wanted = gradients.get(position), torch_internals.expected_gradient(child, slot)
            if not isinstance(raw, Tensor):
                continue
            name = leaf_names.get(id(getattr(child, "variable", None)), f"of input {position}")
            source = f"grad {name}: {node.name()} returns"
            if raw.dtype != wanted.dtype:
                call.failures.append(
                    f"{source} {dtype_name(raw.dtype)} for a {dtype_name(wanted.dtype)} input. Autograd "
                    "hides that with a cast, and other callers will not: cast it in the backward."
                )
            if list(raw.shape) != list(wanted.shape):
                call.warnings.append(
                    f"{source} shape {list(raw.shape)} for an input of shape {list(wanted.shape)}, "
                    "and leaves the sum to autograd."
                )
        return returned

    return watched
