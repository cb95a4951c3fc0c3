"""The caller's settings that change what a variant computes or how fast, for another process or thread."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perfkit.fingerprint import digest
from perfkit.kernel import emulate
from perfkit.kernel.emulator import Settings as Emulator
from perfkit.kernel.emulator import current as current_emulator
from perfkit.plumbing import torch_internals

_Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    return (
        lambda: operator.attrgetter(path)(torch),
        lambda value: setattr(operator.attrgetter(owner)(torch), name, value),
    )


# In the order to set them in: TF32's older switches move the newer, and each of those moves the ones below it.
_SWITCHES: dict[str, _Switch] = {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{
        path: _attribute(path)
        for path in (
            "backends.cudnn.allow_tf32",
            "backends.fp32_precision",
            "backends.cudnn.fp32_precision",
            "backends.cuda.matmul.fp32_precision",
            "backends.cudnn.conv.fp32_precision",
            "backends.mkldnn.matmul.fp32_precision",
            "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
            "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
            "backends.cudnn.enabled",
            "backends.cudnn.benchmark",
            "backends.cudnn.deterministic",
        )
    },
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    switches: dict[str, Any]
    autocast: dict[str, torch.dtype]
    emulator: Emulator | None
    recompile_limit: int | None

    @classmethod
    def current(cls) -> "Settings":
        switches = {}
        for name, (read, _) in _SWITCHES.items():
            with contextlib.suppress(RuntimeError):  # an older TF32 switch that the newer ones contradict
                switches[name] = read()
        kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        limit = torch_internals.recompile_limit()
        return cls(switches, autocast, current_emulator(), limit)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Settings.current()
        with contextlib.ExitStack() as undo:
            undo.callback(before._set_switches)
            self._set_switches()
            if self.recompile_limit not in (None, before.recompile_limit):
                undo.enter_context(torch_internals.with_recompile_limit(self.recompile_limit))
            for kind, dtype in self.autocast.items():
                undo.enter_context(torch.autocast(kind, dtype))
            undo.enter_context(self.emulated())
            yield

    def emulated(self) -> contextlib.AbstractContextManager[None]:
        return emulate(**dataclasses.asdict(self.emulator)) if self.emulator else contextlib.nullcontext()

    def fingerprint(self) -> str:
        # "none", "ieee" and "highest" all say that TF32 is off, and a check may leave one for another.
        switches = {name: on for name, on in self.switches.items() if on not in ("none", "ieee", "highest")}
        return digest(sorted(switches.items()), self.autocast, self.emulator)

    def _set_switches(self) -> None:
        for name, value in self.switches.items():
            read, write = _SWITCHES[name]
            with contextlib.suppress(RuntimeError):
                if read() == value:
                    continue
            write(value)
