"""Is a GPU kernel right, how fast is it, and how far is it from the limit?"""

from perfkit.capture import capture
from perfkit.cases import read_cases
from perfkit.checking import Check, check, gradcheck, tolerance
from perfkit.compare import Comparison, compare
from perfkit.explore import explore
from perfkit.kernel import CompileError, Kernel, KernelError, emulate
from perfkit.models import diverge
from perfkit.models.profile import Profile, profile
from perfkit.models.snapshot import Snapshot, snapshot
from perfkit.op import Op
from perfkit.results import Results, load
from perfkit.sweep import sweep
from perfkit.timing import Timing, TimingWarning, limits, measure

__all__ = [
    "Check",
    "Comparison",
    "CompileError",
    "Kernel",
    "KernelError",
    "Op",
    "Profile",
    "Results",
    "Snapshot",
    "Timing",
    "TimingWarning",
    "capture",
    "check",
    "compare",
    "diverge",
    "emulate",
    "explore",
    "gradcheck",
    "limits",
    "load",
    "measure",
    "profile",
    "read_cases",
    "snapshot",
    "sweep",
    "tolerance",
]
