"""Is a GPU kernel right, how fast is it, and how far is it from the limit?

Each name is imported at its first use, so that `pk.measure` loads no plots, widgets, workers or model code.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from perfkit._released import MovedModules

if TYPE_CHECKING:
    from perfkit.capture import capture
    from perfkit.cases import read_cases
    from perfkit.checking import Check, check, gradcheck, tolerance
    from perfkit.compare import Comparison, compare
    from perfkit.explain import Explanation, explain
    from perfkit.explore import explore
    from perfkit.kernel import CompileError, Kernel, KernelError, emulate
    from perfkit.models import diverge
    from perfkit.models.profile import Profile, profile
    from perfkit.models.snapshot import Snapshot, snapshot
    from perfkit.op import Op
    from perfkit.results import Results, load
    from perfkit.stress import Stress, stress
    from perfkit.sweep import sweep
    from perfkit.timing import Timing, TimingWarning, limits, measure
    from perfkit.tune import Tuning, tune

__all__ = [
    "Check",
    "Comparison",
    "CompileError",
    "Explanation",
    "Kernel",
    "KernelError",
    "Op",
    "Profile",
    "Results",
    "Snapshot",
    "Stress",
    "Timing",
    "TimingWarning",
    "Tuning",
    "capture",
    "check",
    "compare",
    "diverge",
    "emulate",
    "explain",
    "explore",
    "gradcheck",
    "limits",
    "load",
    "measure",
    "profile",
    "read_cases",
    "snapshot",
    "stress",
    "sweep",
    "tolerance",
    "tune",
]
_HOMES = {
    "capture": ["capture"],
    "cases": ["read_cases"],
    "checking": ["Check", "check", "gradcheck", "tolerance"],
    "compare": ["Comparison", "compare"],
    "explain": ["Explanation", "explain"],
    "explore": ["explore"],
    "kernel": ["CompileError", "Kernel", "KernelError", "emulate"],
    "models": ["diverge"],
    "models.profile": ["Profile", "profile"],
    "models.snapshot": ["Snapshot", "snapshot"],
    "op": ["Op"],
    "results": ["Results", "load"],
    "stress": ["Stress", "stress"],
    "sweep": ["sweep"],
    "timing": ["Timing", "TimingWarning", "limits", "measure"],
    "tune": ["Tuning", "tune"],
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                vars(self)[name] = getattr(importlib.import_module(f"perfkit.{home}"), name)
                return vars(self)[name]
        if not name.startswith("_") and importlib.util.find_spec(f"perfkit.{name}"):
            return importlib.import_module(f"perfkit.{name}")
        raise AttributeError(f"module 'perfkit' has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Python binds a package that it imports to its parent, which would hide the function `pk.sweep` and its like.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """Register `%%cuda`. Both `%load_ext perfkit` and the first `import perfkit` in IPython call this."""

    def cuda(line: str, cell: str) -> None:
        """Make a pk.Kernel of each `__global__` function in the cell. Words after %%cuda are compiler options."""
        from perfkit.kernel.magic import run_cell  # which loads torch

        run_cell(line, cell, shell.user_ns)

    shell.register_magic_function(cuda, "cell")


sys.modules[__name__].__class__ = _Package
sys.meta_path.insert(0, MovedModules())
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
