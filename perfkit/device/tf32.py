"""torch's switches between true float32 and TF32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def tf32_allowed() -> bool:
    """Return whether torch may use TF32 for float32 matrix products."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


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
