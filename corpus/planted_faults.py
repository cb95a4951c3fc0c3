"""A small transformer, and faults to plant in the layers of any model."""

import copy
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import perfkit as pk
from perfkit.models import Backend

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Transformer(nn.Module):
    """A small causal language model with random weights."""

    def __init__(self, depth: int = 4, width: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(1000, width), nn.Embedding(64, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, nn.GELU(), batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions(torch.arange(length, device=ids.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def one_element(y: Tensor) -> Tensor:
    y = y.clone(memory_format=torch.contiguous_format)
    y.view(-1)[y.numel() // 3] += y.abs().max()
    return y


def dropped_tail(y: Tensor) -> Tensor:
    y = y.clone(memory_format=torch.contiguous_format)
    y.view(-1)[-y.numel() // 64 :] = 0
    return y


FAULTS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "5% too large": lambda y: y * 1.05,
    "one wrong element": one_element,
    "last 1/64 unwritten": dropped_tail,
    "index off by one": lambda y: y.roll(1, 1),
    "cache keyed by address": None,
}


def plant(layer: nn.Module, fault: str) -> Any:
    """Corrupt the layer's first output, until the handle is removed."""
    corrupt = FAULTS[fault]

    def hook(module: nn.Module, args: Any, result: Any) -> Any:
        y = result[0] if isinstance(result, tuple) else result
        if corrupt:
            y = corrupt(y)
        else:
            cache = vars(module).setdefault("planted_cache", {})
            y = cache.setdefault((args[0].data_ptr(), y.shape), y.clone()).clone()
        return (y, *result[1:]) if isinstance(result, tuple) else y

    return layer.register_forward_hook(hook)


def trials(reference: nn.Module, x: Tensor, faults: int, seed: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each fault-free backend, then for one fault in each of some random layers, in varying dtypes."""
    models = {name: copy.deepcopy(reference).to(dtype) for name, dtype in DTYPES.items()}
    backends = {name: Backend(model, tf32=False) for name, model in models.items()}
    backends |= {f"autocast {name}": Backend(reference, autocast=DTYPES[name]) for name in list(DTYPES)[1:]}
    if x.is_cuda:
        backends["tf32"] = Backend(reference, tf32=True)

    def run_trial(backend: str, layer: str | None, fault: str) -> tuple[pk.models.Divergence, dict[str, Any]]:
        start = time.perf_counter()
        found = pk.diverge(reference, backends[backend], (x,))
        worst = max(found.rows, key=lambda row: row.over_budget)
        row: dict[str, Any] = {
            "way": backend,
            "fault": fault,
            "planted": layer,
            "first": found.first,
            "wrong": found.wrong,
        }
        row |= {"right": found.wrong == ([layer] if layer else []), "worst_layer": worst.layer}
        return found, row | {"over_budget": worst.over_budget, "seconds": time.perf_counter() - start}

    for backend in backends:
        found, row = run_trial(backend, None, "none")
        yield row
    # A layer that is given the same values whatever the input has no stale result to give.
    layers = sorted({row.layer for row in found.rows} - {"(model)", "positions"})
    for number, layer in enumerate(random.Random(seed).sample(layers, faults)):
        backend, fault = list(DTYPES)[number % len(DTYPES)], list(FAULTS)[number % len(FAULTS)]
        with plant(models[backend].get_submodule(layer), fault):
            yield run_trial(backend, layer, fault)[1]
