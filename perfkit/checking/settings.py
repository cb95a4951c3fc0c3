"""Change torch's global state for the length of a block, and then restore it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def recording() -> Iterator[None]:
    """Let autograd record, even if the caller is under `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Start the global generators from `seed`, so that a function with dropout draws the same mask twice."""
    # torch.manual_seed would also reseed every other GPU, which fork_rng would not put back.
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Make `torch.empty` and similar functions return NaN, or the largest integer, in Python and C++ alike."""
    # torch offers this only as a part of its deterministic mode, whose warnings do not concern us.
    options: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")
    options.fill_uninitialized_memory = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = fill
