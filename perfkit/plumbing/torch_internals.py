"""Every private API of torch that perfkit uses. tests/plumbing/test_torch_internals.py shows when one changes."""

import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload as OpOverload
from torch._prims_common import alert_not_deterministic as alert_not_deterministic
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree
BatchNorm, Dropout = _BatchNorm, _DropoutNd  # the base classes of BatchNorm2d, Dropout2d and the rest
COMPILED_CHILD = "_orig_mod"  # the name under which a compiled module holds the original
GENERATED_MODULES = "torch._inductor.runtime"  # where torch.compile imports the code that it writes
# These cost a launch far less than torch.cuda's public functions. A CPU build has neither.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_transforming() -> bool:
    """Whether vmap or its kin, or forward-mode differentiation, is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_dispatch_mode_active() -> bool:
    return _len_torch_dispatch_stack() > 0


def is_recording_ops() -> bool:
    """Whether torch.jit.trace or a dispatch mode is active. Each eager call of a drop-in asks."""
    return _is_tracing() or _len_torch_dispatch_stack() > 0


def is_batched_gradient(gradient: torch.Tensor) -> bool:
    """Whether it comes from `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def expected_gradient(node: Any, position: int) -> Any:
    """An object with the `shape` and `dtype` that this input of an autograd node must have."""
    return node._input_metadata[position]


def leaf_of(node: Any) -> torch.Tensor | None:
    """Return the leaf tensor whose gradient this autograd node accumulates, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def arguments(op: OpOverload) -> list[Any]:
    """The arguments in the op's schema."""
    return op._schema.arguments


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def raw_events(profiler: Any) -> list[Any]:
    """A finished `torch.profiler.profile`'s events, without the slow parsing that `events()` does."""
    return list(profiler.profiler.kineto_results.events())


def has_compiled() -> bool:
    """False if torch.compile cannot have been used. Importing its machinery to ask would take seconds."""
    return "torch._dynamo" in sys.modules


def recompile_limit() -> int | None:
    return torch._dynamo.config.recompile_limit if has_compiled() else None


def with_recompile_limit(limit: int | None) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def compile_again(fn: Any, backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    """The inverse of `compiled_parts`."""
    return torch._dynamo.optimize(backend=backend, nopython=fullgraph, dynamic=dynamic)(fn)


def compiled_parts(obj: Any) -> tuple[Any, Any, bool, bool | None] | None:
    """For a result of `torch.compile`: what was compiled, the backend, `fullgraph` and `dynamic`."""
    if type(obj) is types.FunctionType and obj.__code__.co_name == "compile_wrapper":
        original, context = (
            vars(obj)["_torchdynamo_orig_callable"],
            inspect.getclosurevars(obj).nonlocals["self"],
        )
    elif type(obj).__name__ == "OptimizedModule":
        original, context = obj._orig_mod, obj.dynamo_ctx
    else:
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return original, backend, context.fullgraph, context._dynamic


def operator_name(obj: Any) -> str | None:
    """Such as "aten.add", if `obj` is from `torch.ops`."""
    return str(obj) if isinstance(obj, torch._ops.OpOverloadPacket | torch._ops.OpOverload) else None


def custom_ops_among(words: Collection[str]) -> list[tuple[str, Any]]:
    """The ops made by `torch.library.custom_op` whose namespace and name are both in `words`."""
    return [
        (name, OPDEFS[name]) for name in sorted(OPDEFS) if all(part in words for part in name.split("::"))
    ]


@contextmanager
def custom_ops_profiled() -> Iterator[None]:
    """Send custom ops through the dispatcher. Recent versions take a shortcut, which the profiler does not see."""
    ops = [op._opoverload for op in OPDEFS.values() if getattr(op._opoverload, "_pyobj_dispatcher", None)]
    for op in ops:
        op._enable_pyobj_dispatch(False)
    try:
        yield
    finally:
        for op in ops:
            op._enable_pyobj_dispatch(True)


def custom_op_body(op: torch.library.CustomOpDef) -> Callable[..., Any]:
    return op._init_fn


def replace_members(
    module: torch.nn.Module, buffer: Callable[[Any], Any], child: Callable[[Any], Any]
) -> None:
    """Pass each of the module's own buffers and children through these functions, and run no hook."""
    for members, function in ((module._buffers, buffer), (module._modules, child)):
        members.update({name: function(member) for name, member in members.items() if member is not None})


def with_state(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> AbstractContextManager[None]:
    """Give the module these parameters and buffers for the length of a block. `state` gets any that it assigns."""
    return _reparametrize_module(module, state, tie_weights=True)


def module_members(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """A module's own attributes, weights, children and forward hooks, without torch's bookkeeping."""
    bookkeeping = vars(torch.nn.Identity()).keys() - {"training"}
    is_torchs = type(module).__module__.startswith("torch.")
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in bookkeeping and not (is_torchs and name.startswith("_"))
    }
    members = attributes | module._parameters | module._buffers | module._modules
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [*members.items(), *(("hook", hook) for hook in hooks)]


def dim_of_running_softmax_backward() -> int | None:
    """Return the dimension of the softmax whose backward pass autograd is running now, if it is running one."""
    node: Any = torch._C._current_autograd_node()
    if node is None or node.name() not in ("SoftmaxBackward0", "SafeSoftmaxBackward0"):
        return None
    return (node._saved_dim + 2**63) % 2**64 - 2**63  # a negative one comes back unsigned


def float8_product(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """cuBLAS's fastest product of float8 matrices, in bfloat16. `b` is column-major, and `scale` is for both."""
    return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)


def int8_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The product of int8 matrices, in int32."""
    return torch._int_mm(a, b)
