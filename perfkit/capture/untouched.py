"""Run a model, and then put back whatever the run changed."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from perfkit.plumbing.torch_internals import pytree


@contextmanager
def untouched(
    model: Any, inputs: Any, first_run: Callable[[], object] | None = None
) -> Iterator[dict[int, str]]:
    """Restore modules, optimizers, inputs and random generators on exit. Yield the modules' names, by their ids.

    Global hooks find the modules and optimizers that a function uses. If `first_run` is given, they watch only
    that call, so that the block can be timed, and so that torch.compile does not trace them.
    """
    names: dict[int, str] = {}
    kept: set[int] = set()

    def keep_tensors(tree: Any) -> None:
        for x in pytree.tree_leaves(tree):
            if _has_values(x) and id(x) not in kept:
                kept.add(id(x))
                if x.is_leaf and x.requires_grad:
                    undo.callback(setattr, x, "grad", x.grad)
                    x.grad = None
                # The copy is kept on the host, since a model may fill its GPU.
                undo.callback(_restore, x, x.detach().to("cpu", copy=True))

    def keep_module(root: nn.Module, *_: Any) -> None:
        for name, module in root.named_modules() if id(root) not in names else ():
            # A lazy module's first run makes its parameters, and it cannot go back.
            if id(module) not in names and not any(map(nn.parameter.is_lazy, module.parameters(False))):
                keep_tensors(list(vars(module).values()))
                for held in (vars(module), *vars(module).values()):
                    if isinstance(held, dict | list):
                        undo.callback(_refill, held, held.copy())
            names.setdefault(id(module), name or type(module).__name__)

    def keep_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if id(optimizer) not in kept:
            kept.add(id(optimizer))
            undo.callback(_restorer([optimizer.state, optimizer.param_groups], kept))

    with ExitStack() as undo, ExitStack() as hooks:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        keep_tensors(inputs)
        undo.callback(object_restorer(inputs, kept))
        hooks.enter_context(register_optimizer_step_pre_hook(keep_optimizer))
        if isinstance(owner := getattr(model, "__self__", model), nn.Module):
            keep_module(owner)
        else:  # a function, whose modules are known only once it calls them
            hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(keep_module))
        if first_run:
            first_run()
            hooks.close()
        yield names


def object_restorer(inputs: Any, skipped: Collection[int] = ()) -> Callable[[], None]:
    """Return a function that puts the objects among `inputs`, such as a KV cache, back as they are now."""
    return _restorer([x for x in pytree.tree_leaves(inputs) if not isinstance(x, Tensor)], skipped)


def _restorer(roots: list[Any], skipped: Collection[int] = ()) -> Callable[[], None]:
    """Save the tensors, containers and attributes under `roots`, but not other packages' objects, such as a logger."""
    steps: list[Callable[[], None]] = []
    seen = set(skipped)
    pending = [(x, _package(x)) for x in roots]
    while pending:
        x, package = pending.pop()
        if id(x) in seen:
            continue
        seen.add(id(x))
        if _has_values(x):
            steps.append(partial(_restore, x, x.detach().to("cpu", copy=True)))
        elif isinstance(x, dict | list | tuple):
            pending += [(child, package) for child in (x.values() if isinstance(x, dict) else x)]
            if not isinstance(x, tuple):
                steps.append(partial(_refill, x, x.copy()))
        elif _package(x) == package != "builtins" and hasattr(x, "__dict__") and not callable(x):
            pending.append((vars(x), package))

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _package(x: Any) -> str:
    return type(x).__module__.partition(".")[0]


def _has_values(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta


def _restore(x: Tensor, saved: Tensor) -> None:
    # Through .data, so that a graph that the caller built earlier can still be run backward.
    with torch.inference_mode(x.is_inference()):
        if x.shape != saved.shape:
            x.data = saved.to(x.device)
        elif (now := x.detach().cpu()).equal(saved):  # the usual case, in one pass
            return
        elif not (now.eq(saved) | (now.ne(now) & saved.ne(saved))).all():
            x.data.copy_(saved)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(content)
