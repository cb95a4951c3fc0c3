"""The cell magic `%%cuda`, which makes a Kernel of each `__global__` function in a cell."""

import keyword
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from IPython.core.error import UsageError

from perfkit.kernel.errors import CompileError, KernelError
from perfkit.kernel.launch import Kernel
from perfkit.kernel.options import normalized
from perfkit.kernel.signature import find, kernel_names, may_hide_kernels

# The name has no execution count, since it is part of the code hash.
_FILE = "cell.cu"
_RESERVED = {*keyword.kwlist, "perfkit", "pk", "torch"}
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')
_WRONG_FOR_ANY_ARGUMENTS = re.compile(
    rf"{re.escape(_FILE)}:\d+: error: (expected |namespace \S+ has no member|{_UNDEFINED.pattern})"
)
_EMPTY = "pk_empty_kernel"


def run_cell(line: str, cell: str, namespace: dict[str, Any]) -> None:
    """Put the kernels of `cell` in `namespace`, with the words of `line` as their compiler options."""
    source = f'#line 2 "{_FILE}"\n{cell}'
    try:
        options = normalized(line)
    except ValueError as error:
        raise UsageError(f"The words after %%cuda are compiler options. {error}") from None
    kernels = {name: Kernel(source, name, options=options) for name in kernel_names(source)}

    # They are defined even if the cell does not compile, so that no later cell launches the code from before.
    for name, variable in _variables(list(kernels)).items():
        namespace[variable] = kernels[name]
        if variable != name.rpartition("::")[2]:
            print(f"The kernel {name} is called {variable} in Python.")
    if may_hide_kernels(source):
        print("A kernel that a macro defines gets no Python name. Use pk.Kernel for it.", file=sys.stderr)
    _check(source, options, kernels)
    if not kernels:
        raise UsageError(
            "This cell defines no __global__ function, and other cells cannot see its code. "
            "To share code, save it with %%writefile common.cuh and #include that."
        )


def _variables(names: Sequence[str]) -> dict[str, str]:
    """Return the Python name of each kernel, which leaves out its namespace unless two would then be the same."""
    unqualified = [name.rpartition("::")[2] for name in names]
    variables = {}
    for name, short in zip(names, unqualified, strict=True):
        variable = short if unqualified.count(short) == 1 else name.replace("::", "_")
        variables[name] = f"{variable}_" if variable in _RESERVED else variable
    return variables


def _check(source: str, options: Sequence[str], kernels: Mapping[str, Kernel]) -> None:
    """Raise the errors that the compiler can find before a launch gives types and macros."""
    try:
        _compile(source, options, kernels)
    except CompileError as error:
        message = str(error).replace(f"{_EMPTY} does not", "The cell does not")
        first_error = message.partition("\n")[0]
        undefined = _UNDEFINED.search(first_error)
        if undefined and undefined[1].isupper():
            advice = f"If it is a macro, launch with defines={{{undefined[1]!r}: ...}}. Other errors will show then."
            print(first_error, advice, sep="\n", file=sys.stderr)
        else:
            raise CompileError(message) from None
    except KernelError:
        pass  # There is no CUDA compiler, but the emulator can still run the kernels.


def _compile(source: str, options: Sequence[str], kernels: Mapping[str, Kernel]) -> None:
    # One compilation checks all but the templates, even if a mistake has hidden every kernel from kernel_names.
    Kernel(f"__global__ void {_EMPTY}() {{}}\n{source}", _EMPTY, options=options).compile()

    # The compiler reads a template's body only when it has arguments for it, so these are made up.
    types = re.findall(r"\b(?:typename|class)\s+(\w+)", source)
    for name, kernel in kernels.items():
        if template := find([source], name, _FILE).template:
            needed = [parameter for parameter, default in template.items() if not default]
            made_up = {parameter: "float" if parameter in types else 1 for parameter in needed}
            try:
                kernel.compile(made_up)
            except CompileError as error:
                if _WRONG_FOR_ANY_ARGUMENTS.match(str(error)):
                    raise
