"""Refuse a case that cannot fit, before its tensors are allocated."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from perfkit.sweep.faults import REFUSED, TooLargeError

# A check holds the inputs, its own copy of them, and a copy for the call.
_COPIES = 3
_FACTORIES = {
    *(torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.arange, torch.linspace),
}


class SizeGuard(TorchFunctionMode):
    """Makes each new tensor on the meta device first, to learn its size, and refuses one that cannot fit."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: dict[str, int] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        device = torch.device(kwargs.get("device") or "cpu") if func in _FACTORIES else None
        if device and device.type != "meta" and "out" not in kwargs:
            options = {key: value for key, value in kwargs.items() if key not in ("generator", "pin_memory")}
            try:
                planned = func(*args, **options | {"device": "meta"})
            except (RuntimeError, TypeError) as error:
                if "overflow" not in str(error).lower():
                    return func(*args, **kwargs)  # for torch's own account of the mistake
                raise TooLargeError(f"{REFUSED}: a tensor of this case has over 2⁶³ bytes.") from None
            self._admit(planned, device)
        return func(*args, **kwargs)

    def _admit(self, planned: torch.Tensor, device: torch.device) -> None:
        asked = self._asked[device.type] = (
            self._asked.get(device.type, 0) + planned.untyped_storage().nbytes()
        )
        if _COPIES * asked > (capacity := _capacity(device)):
            raise TooLargeError(
                f"{REFUSED} for a tensor of shape {list(planned.shape)}: with it the inputs take "
                f"{asked / 2**30:,.1f} GiB, and a check needs {_COPIES} copies or more. That is too large for the "
                f"{capacity / 2**30:,.1f} GiB of memory on {device}. Use a smaller case."
            )


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
