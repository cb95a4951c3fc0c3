"""Turn the emulator on, and say what GPU it stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from perfkit.kernel.emulator.activity import Activity
from perfkit.kernel.emulator.counts import CountedLaunch


@dataclass(frozen=True)
class Settings:
    reverse: bool = False
    sanitize: bool = True
    arch: int = 90
    multiprocessors: int = 4
    nvrtc: bool = False
    timeout_s: float = 60.0


@dataclass(frozen=True)
class Watched(Settings):
    seen: list[Activity] = field(default_factory=list)


@dataclass(frozen=True)
class Counted(Settings):
    launches: list[CountedLaunch] = field(default_factory=list)


# A plain list rather than a ContextVar, so that torch.compile can trace `emulating`.
_stack: list[Settings] = []


@contextmanager
def emulate(
    *,
    reverse: bool = Settings.reverse,
    sanitize: bool = Settings.sanitize,
    arch: int = Settings.arch,
    multiprocessors: int = Settings.multiprocessors,
    nvrtc: bool = Settings.nvrtc,
    timeout_s: float = Settings.timeout_s,
) -> Iterator[None]:
    """Within this block, kernels that are given CPU tensors run on the CPU. Nothing in it is timed.

    Args:
        reverse: run threads and blocks from the last to the first. A missing barrier shows in one order or
            the other.
        sanitize: stop at an access that is out of range or misaligned, and at an overflowing index.
        arch: the compute capability that `target` reports, as in 90 for 9.0.
        multiprocessors: the number of SMs that it reports: few, so that small tensors take the paths of large ones.
        nvrtc: also compile each kernel for `arch` with NVRTC, which needs CuPy but no GPU.
        timeout_s: how long one launch may take.
    """
    chosen = (reverse, sanitize, arch, multiprocessors, nvrtc, timeout_s)
    outer = current()
    with _in_force(Counted(*chosen, outer.launches) if isinstance(outer, Counted) else Settings(*chosen)):
        yield


@contextmanager
def watch(
    *,
    nvrtc: bool = False,
    timeout_s: float = Settings.timeout_s,
    arch: int = Settings.arch,
    multiprocessors: int = Settings.multiprocessors,
) -> Iterator[list[Activity]]:
    """Emulate while tracing every access, and yield a list of each launch's activity. A race is a fault.

    It is for tensors of some thousands of elements, each with a storage of its own.
    """
    settings = Watched(nvrtc=nvrtc, timeout_s=timeout_s, arch=arch, multiprocessors=multiprocessors)
    with _in_force(settings):
        yield settings.seen


@contextmanager
def counting() -> Iterator[list[CountedLaunch]]:
    """Emulate, and yield a list of each launch's sectors, bank conflicts, atomics and divergence by source line.

    It keeps the GPU and the timeout of an enclosing `emulate`. An out-of-range access is a fault, but a race is not.
    """
    outer = current() or Settings()
    settings = Counted(arch=outer.arch, multiprocessors=outer.multiprocessors, timeout_s=outer.timeout_s)
    with _in_force(settings):
        yield settings.launches


@contextmanager
def _in_force(settings: Settings) -> Iterator[None]:
    _stack.append(settings)
    try:
        yield
    finally:
        _stack.pop()


def emulating() -> bool:
    """Return whether the caller is inside `emulate`, `watch` or `counting`."""
    return len(_stack) > 0


def current() -> Settings | None:
    return _stack[-1] if _stack else None
