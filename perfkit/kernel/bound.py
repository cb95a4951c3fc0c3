"""`bind`: check and pack a call of a kernel once, for code that launches it again and again on new tensors.

It is a part of `Kernel`, and uses its private members.
"""

import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from perfkit.kernel.arguments import raw
from perfkit.kernel.configuration import Configuration, configure
from perfkit.kernel.cuda import Launcher
from perfkit.kernel.launch import Built, Kernel
from perfkit.kernel.noted import launch_logs
from perfkit.kernel.source import Source


class Varying(float):
    """Stands in `bind` for a `float` or a `double` that each launch gives anew."""


def bind(
    kernel: Kernel,
    *args: Any,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    shared_bytes: int = 0,
    defines: Mapping[str, Any] | None = None,
) -> Callable[..., None]:
    """Check and compile a call of `kernel`, and return a function that launches it and takes only its tensors.

    The tensors in `args` are examples of a dtype and a device, and are not kept. The function takes one tensor for
    each, in order, and checks nothing about them. A pointer that is None here stays null. The function's `numbers`
    has a value for each `Varying`.
    """
    configuration, defines = configure(grid, block, shared_bytes), dict(defines or {})
    source, built, run = _prepare(kernel, args, defines)
    # An edit needs the examples again. Empty ones hold no memory.
    examples = [arg.new_empty(0) if isinstance(arg, torch.Tensor) else arg for arg in args]
    monotonic, address = time.monotonic, torch.Tensor.data_ptr

    def launch(*tensors: torch.Tensor, numbers: Sequence[float] = ()) -> None:
        nonlocal source, built, run
        if monotonic() >= kernel._recheck_at:
            kernel._recheck()
        if kernel._source is not source:
            # `source` is set last, so that another thread does not take the old launcher for the new one.
            edited, built, run = _prepare(kernel, examples, defines)
            source = edited
        kernel._last = built
        if not configuration:
            return
        pointers = tensors if built.function is None else map(address, tensors)
        run(configuration, (*pointers, *numbers))
        if launch_logs:
            kernel._note(built, configuration)

    return launch


def _prepare(
    kernel: Kernel, args: Sequence[Any], defines: Mapping[str, Any]
) -> tuple[Source, Built, Launcher]:
    """Return the kernel's source as it is now, what is built from it, and a launcher that takes what varies."""
    if time.monotonic() >= kernel._recheck_at:
        kernel._recheck()
    source, built = kernel._source, kernel._built_for(args, defines, ())
    values = built.arguments.converted(args)
    varying = [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    varying += [position for position, arg in enumerate(args) if isinstance(arg, Varying)]
    fixed = {position: value for position, value in enumerate(values) if position not in varying}
    for_driver = {position: raw(value) for position, value in fixed.items()}
    try:
        struct.pack("".join(built.arguments.codes[position] for position in fixed), *for_driver.values())
    except (struct.error, OverflowError):
        raise built.arguments.out_of_range(values) from None
    if built.function:
        return source, built, built.function.launcher(varying, for_driver)

    def emulate(configuration: Configuration, passed: Iterable[Any]) -> None:
        given = fixed | dict(zip(varying, passed, strict=True))
        kernel._emulate(built, configuration, [given[position] for position in sorted(given)])

    return source, built, emulate
