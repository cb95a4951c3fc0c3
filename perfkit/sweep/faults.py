"""Say what happened to a row that crashed."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import torch

from perfkit.device.memory import out_of_memory
from perfkit.kernel.errors import NoCompilerError, NoGPUError, NotEmulatedError

REFUSED = "Refused before anything was allocated"
RESTART_ADVICE = (
    "After such an error every CUDA call in this process fails, so restart it (in a notebook, the kernel). "
    "With isolate=True, a kernel that does this costs only its own row."
)
_SIGNALS = {
    "SIGSEGV": "made an illegal memory access on the host (a segmentation fault)",
    "SIGBUS": "made an illegal memory access on the host (a bus error)",
    "SIGABRT": "aborted, as a failed assertion or an uncaught C++ exception does",
    "SIGKILL": "was killed from outside, most often by the system for a lack of host memory",
}


class TooLargeError(ValueError):
    """A case cannot fit in the memory of its device."""


class StickyCudaError(RuntimeError):
    """This process can no longer use its GPU."""


def explain(error: BaseException) -> str:
    lead = "Out of memory. " if out_of_memory(error) else ""
    return f"{lead}{type(error).__name__}: {error}"[:2000]


def needs_gpu(error: BaseException) -> str | None:
    """Return a sentence that says so if this error means only that there is no GPU."""
    if isinstance(error, NoGPUError):
        return "It runs a CUDA kernel, which needs a GPU or pk.emulate()."
    if isinstance(error, NotEmulatedError | NoCompilerError):
        return str(error)
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(file.endswith("triton/runtime/driver.py") for file in files):
        return "It runs a Triton kernel, which needs a GPU, or TRITON_INTERPRET=1 before Triton is imported."
    return None


@contextlib.contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """End the block without an error if it runs out of memory."""
    try:
        yield
    except Exception as error:
        if not out_of_memory(error):
            raise


def sticky_error(device: torch.device) -> str:
    """Return the text of this process's sticky CUDA error, or "" if it has none. Synchronizing raises it again."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            # With no room for a CUDA context it fails too, and works again once there is.
            return "" if out_of_memory(error) else str(error).partition("\n")[0].rstrip(".")
    return ""


def death(report: str, stack: str) -> str:
    """Describe how a worker died, from loky's report and the Python stack that the worker wrote."""
    name, number = found.groups() if (found := re.search(r"\{(\w+)\((-?\d+)\)", report)) else ("", "")
    what = _SIGNALS.get(name, "exited" if name == "EXIT" else "ended")
    how = f" [status {number}]" if name == "EXIT" else f" [{name}]" if name else ""
    frame = re.search(r'File "(.*)", line (\d+) in (\S+)', stack)
    where = f", in {frame[3]} at {frame[1]}:{frame[2]}" if frame else ""
    return f"Its process {what}{how}{where}."


def hang(timeout_s: float, compiling: bool) -> str:
    if compiling:
        return f"It hung while compiling or importing: it timed out after {timeout_s:g} s, and was killed."
    return (
        f"It hung: one call timed out after {timeout_s:g} s, and its process was killed. "
        "Look for an endless loop, or raise the time limit."
    )
