"""What the compiler made of a kernel: its PTX and SASS, and the registers and memory that it uses."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from perfkit.kernel.errors import KernelError
from perfkit.plumbing.display import Result, View


@dataclass(frozen=True)
class Resources:
    registers: int  # of each thread
    static_shared_bytes: int  # of each block
    local_bytes: int  # of each thread: spilled registers, and arrays that could not be kept in registers


@dataclass(frozen=True, repr=False)
class Compiled(Result):
    """One instance of a kernel, compiled for one GPU architecture."""

    instance: str  # as C++ names it, such as `scale<float>`
    target: str  # such as "sm_90a"
    compiler: str
    cubin: bytes
    ptx: str  # of the whole file
    log: str  # which has ptxas's report
    symbols: tuple[str, ...]  # the mangled names of the kernel and of the `__constant__` variables to set

    @property
    def registers(self) -> int:
        """The registers of each thread."""
        return self._reported("registers")

    @property
    def spill_bytes(self) -> int:
        """The bytes of the instructions' spill stores, as ptxas counts them. It is 0 if no register is spilled."""
        return self._reported("bytes spill stores")

    @property
    def resources(self) -> Resources:
        stack_bytes = max(self._reported("bytes stack frame"), self._reported("bytes cumulative stack size"))
        return Resources(self.registers, self._reported("bytes smem"), stack_bytes)

    @property
    def sass(self) -> str:
        """The machine code, with the file and line that each part came from."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            done = subprocess.run([_nvdisasm(), "-c", "-g", file.name], capture_output=True, text=True)
        if done.returncode:
            raise KernelError(f"nvdisasm could not read the cubin: {done.stderr.strip()} {_GET_NVDISASM}")
        return done.stdout.partition(f"\n.text.{self.symbols[0]}:\n")[2].partition("\n//-------")[0].rstrip()

    def _reported(self, unit: str) -> int:
        report = self.log.partition(f"Function properties for {self.symbols[0]}\n")[2]
        found = re.search(rf"(\d+) {unit}", report.partition("Function properties")[0])
        return int(found[1]) if found else 0

    def _view(self) -> View:
        used = self.resources
        spills = f"spills {self.spill_bytes:,} bytes" if self.spill_bytes else "spills nothing"
        return View(
            f"{self.instance} uses {used.registers} registers, and {spills}.",
            [
                f"Each thread has {used.local_bytes:,} bytes of local memory, "
                f"and each block {used.static_shared_bytes:,} bytes of static shared memory.",
                "Print .ptx or .sass to see its code.",
            ],
            provenance=[f"Compiled for {self.target} by {self.compiler}."],
        )


_GET_NVDISASM = "Install a recent one with: pip install --upgrade nvidia-cuda-nvdisasm"


def _nvdisasm() -> str:
    """Return NVIDIA's disassembler: from its wheel or the toolkit, or else the copy that Triton brings."""
    from cuda import pathfinder

    triton = importlib.util.find_spec("triton")
    in_triton = triton and shutil.which(
        Path(str(triton.origin)).with_name("backends") / "nvidia/bin/nvdisasm"
    )
    if found := pathfinder.find_nvidia_binary_utility("nvdisasm") or in_triton or shutil.which("nvdisasm"):
        return str(found)
    raise KernelError(f"Showing SASS needs nvdisasm. {_GET_NVDISASM}")
