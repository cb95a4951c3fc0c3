"""What can go wrong with a kernel, beyond a bad argument."""


class KernelError(RuntimeError):
    """A kernel could not be built, could not be launched, or faulted in the emulator."""


class CompileError(KernelError):
    """The compiler refused the source. The message gives file and line."""

    def _render_traceback_(self) -> list[str]:
        """Show only the message in a notebook, since the Python stack says nothing about the CUDA C."""
        return [str(self)]


class EmulatorCompileError(CompileError):
    """The C++ compiler refused the source, which may yet be good CUDA C that the emulator does not know."""


class NoCompilerError(KernelError):
    """The emulator found no C++ compiler."""

    def _render_traceback_(self) -> list[str]:
        """Show only the message in a notebook, since the stack would bury the advice."""
        return [str(self)]


class NoGPUError(KernelError):
    """A kernel was given CPU tensors outside the emulator."""
