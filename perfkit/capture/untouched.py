"""Run a model, and then put back whatever the run changed."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perfkit.plumbing.torch_internals import pytree


@contextmanager
def untouched(model: Any, inputs: Any) -> Iterator[dict[int, str]]:
    """Restore modules, inputs and random generators on exit. Yield the modules' names, by their ids."""
    names: dict[int, str] = {}
    kept: set[int] = set()

    def keep_tensors(tree: Any) -> None:
        for x in pytree.tree_leaves(tree):
            if isinstance(x, Tensor) and id(x) not in kept and x.layout == torch.strided and not x.is_meta:
                kept.add(id(x))
                _keep_tensor(x, undo)

    def keep_module(root: nn.Module, *_: Any) -> None:
        for name, module in root.named_modules() if id(root) not in names else ():
            # A lazy module's first run makes its parameters, and it cannot go back.
            if id(module) not in names and not any(map(nn.parameter.is_lazy, module.parameters(False))):
                keep_tensors(list(vars(module).values()))
                for held in (vars(module), *vars(module).values()):
                    if isinstance(held, dict | list):
                        undo.callback(_refill, held, held.copy())
            names.setdefault(id(module), name or type(module).__name__)

    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        keep_tensors(inputs)
        if isinstance(owner := getattr(model, "__self__", model), nn.Module):
            keep_module(owner)
        else:  # a function, whose modules are known only once it calls them
            undo.enter_context(nn.modules.module.register_module_forward_pre_hook(keep_module))
        yield names


def _keep_tensor(x: Tensor, undo: ExitStack) -> None:
    """Arrange for `x` to be restored. The copy is kept on the host, since a model may fill its GPU."""
    if x.is_leaf and x.requires_grad:
        undo.callback(setattr, x, "grad", x.grad)
        x.grad = None
    undo.callback(_restore, x, x.detach().to("cpu", copy=True))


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
