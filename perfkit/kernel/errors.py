"""What can go wrong with a kernel, beyond a bad argument."""


class KernelError(RuntimeError):
    """A kernel could not be built, could not be launched, or faulted in the emulator."""


class _BuildError(KernelError):
    def _render_traceback_(self) -> list[str]:
        """Show only the message in a notebook, since the Python stack would bury it."""
        return [str(self)]


class CompileError(_BuildError):
    """The compiler refused the source. The message gives file and line."""


class EmulatorCompileError(CompileError):
    """The C++ compiler refused the source, which may yet be good CUDA C that the emulator does not know."""


class NotEmulatedError(EmulatorCompileError):
    """The source uses something that the emulator is known to lack, such as tensor cores."""


class NoCompilerError(_BuildError):
    """The emulator found no C++ compiler."""


class AddressLimitError(NoCompilerError):
    """`ulimit -v` leaves no room for tracing accesses. As with no compiler, the kernel is not at fault."""


class NoGPUError(KernelError):
    """A kernel was given CPU tensors outside the emulator."""
