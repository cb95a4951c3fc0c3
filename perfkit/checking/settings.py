"""Borrow torch's global state for the length of a block, and give it back as it was."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
def float32_as(precision: str) -> Iterator[None]:
    """Run float32 matrix products and convolutions as "ieee" or as "tf32"."""
    backends: Any = torch.backends
    # A switch that was never set reads as its parent, and writing that value back would cut the link.
    # So go from the root down, and touch only the switches that did not follow.
    switches = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as undo:
        # torch.compile reads the older switch, and raises if the two disagree. Reading it raises too if
        # the caller has already made them disagree, and then it is left alone.
        with suppress(RuntimeError):
            older = torch.get_float32_matmul_precision()
            if (older == "highest") != (precision == "ieee"):
                for switch in (backends.cuda.matmul, backends.mkldnn.matmul):
                    undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest" if precision == "ieee" else "high")
        for switch in switches:
            if switch.fp32_precision != precision:
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = precision
        yield


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Make `torch.empty` and its kin return NaN, or the largest integer, in Python and C++ alike."""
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
