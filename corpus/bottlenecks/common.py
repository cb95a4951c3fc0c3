"""What the sets of planted bottlenecks share: launches, seeded inputs and outputs."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import perfkit as pk
from corpus.bottlenecks import Call


@cache
def kernel(source: Path, name: str) -> pk.Kernel:
    return pk.Kernel(source, name)


def launch(source: Path, name: str, out: Tensor, *args: Any, zero: bool = False, **config: Any) -> Call:
    """Return a call that launches a kernel of `source` on `args` and returns `out`, first cleared if `zero` is true."""
    run, config = kernel(source, name), {"block": 256} | config

    def call() -> Tensor:
        if zero:
            out.zero_()
        run(*args, **config)
        return out

    return call


def uniform(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    return torch.rand(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


def normal(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


def outputs(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return an output for each twin, so that neither can pass on what the other wrote."""
    return torch.zeros(shape, device=device, dtype=dtype), torch.zeros(shape, device=device, dtype=dtype)
