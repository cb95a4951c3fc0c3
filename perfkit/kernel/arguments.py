"""Match a call's arguments to the types that the compiler gave the kernel's parameters.

The driver takes a launch's arguments as raw bytes, so a wrong count or type would run and give garbage.
"""

import numbers
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from perfkit.kernel.errors import CompileError
from perfkit.kernel.tma import TensorMap


class _CType(NamedTuple):
    letter: str  # in perfkit_signature.cuh. Where `struct` has the type, this is its code.
    name: str


C_TYPES = {
    torch.float64: _CType("d", "double"),
    torch.float32: _CType("f", "float"),
    torch.float16: _CType("e", "__half"),
    torch.bfloat16: _CType("E", "__nv_bfloat16"),
    torch.float8_e4m3fn: _CType("4", "__nv_fp8_e4m3"),
    torch.float8_e5m2: _CType("5", "__nv_fp8_e5m2"),
    torch.int64: _CType("q", "long long"),
    torch.int32: _CType("i", "int"),
    torch.int16: _CType("h", "short"),
    torch.int8: _CType("b", "signed char"),
    torch.uint64: _CType("Q", "unsigned long long"),
    torch.uint32: _CType("I", "unsigned"),
    torch.uint16: _CType("H", "unsigned short"),
    torch.uint8: _CType("B", "unsigned char"),
    torch.bool: _CType("?", "bool"),
}
_DTYPES = {letter: dtype for dtype, (letter, _) in C_TYPES.items()}
_NOT_IN_STRUCT = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_MARKER = struct.pack("Q", 0x9D3C71E5B2A8F647)


@dataclass(frozen=True)
class Parameter:
    """A parameter of a kernel, or a `__constant__` variable."""

    label: str  # as a message names it
    dtype: torch.dtype | None  # of the value or of what it points at, or None for a struct or void
    pointer: bool
    writable: bool
    bytes: int

    def takes_tensor(self, tensor: torch.Tensor) -> bool:
        holds_float8 = tensor.is_floating_point() and tensor.itemsize == 1  # CUDA stores it as unsigned char
        return self.dtype in (None, tensor.dtype) or (self.dtype == torch.uint8 and holds_float8)

    @property
    def tensor_kind(self) -> str:
        return f"a {self.dtype} tensor" if self.dtype else "a tensor"


class Arguments:
    """The types of one call's arguments, once they are known to suit the kernel that was compiled into `binary`."""

    def __init__(
        self,
        name: str,
        declarations: Sequence[str],
        binary: bytes,
        args: Sequence[Any],
        constants: Sequence[str],
    ) -> None:
        start = binary.index(_MARKER) + 16
        count = int.from_bytes(binary[start - 8 : start], "little")
        takes = count - len(constants)
        if len(declarations) != takes:  # a macro or an #if hides some
            declarations = ()
        if len(args) != takes:
            listed = f" ({', '.join(declarations)})" if declarations else ""
            raise TypeError(f"{name} takes {takes} arguments{listed}, but got {len(args)}.")
        labels = [
            f"argument {n + 1}" + (f", `{declarations[n]}`," if declarations else "") for n in range(takes)
        ]
        labels += [f"the constant `{constant}`" for constant in constants]
        types = struct.iter_unpack("c??xi", binary[start : start + 8 * count])
        found = [
            Parameter(label, _DTYPES.get(letter.decode()), *more)
            for label, (letter, *more) in zip(labels, types, strict=True)
        ]
        self._name, self._declarations = name, declarations
        self.parameters, self._constants = found[:takes], found[takes:]
        # The `struct` code of each argument, which is "P" for a tensor.
        self.codes = tuple(map(self._code, self.parameters, args))
        self.to_convert = [
            position
            for position, (parameter, arg) in enumerate(zip(self.parameters, args, strict=True))
            if (isinstance(arg, TensorMap) if parameter.pointer else parameter.dtype in _NOT_IN_STRUCT)
        ]
        plain = not (self.to_convert or constants or any(isinstance(arg, TensorMap) for arg in args))
        self.raw_if_alike = _matcher(args) if plain else lambda args: None

    def converted(self, args: Sequence[Any]) -> list[Any]:
        """Return `args` with bytes for each number that `struct` cannot pack, and a tensor for each map's pointer."""
        args = list(args)
        for position in self.to_convert:
            if isinstance(arg := args[position], TensorMap):
                args[position] = arg.in_gpu_memory
            else:
                number = torch.tensor([float(arg)], device="cpu").to(self.parameters[position].dtype)
                args[position] = number.view(torch.uint8).numpy().tobytes()
        return args

    def checked_constants(self, constants: Mapping[str, Any]) -> list[torch.Tensor]:
        """Return a contiguous tensor for each `__constant__` variable. It may fill only the start of an array."""
        for variable, value in zip(self._constants, constants.values(), strict=True):
            if not (isinstance(value, torch.Tensor) and variable.takes_tensor(value)):
                raise self._type_error(variable, variable.tensor_kind, value)
            if value.nbytes > variable.bytes:
                raise ValueError(
                    f"{self._name}: {variable.label} holds {variable.bytes} bytes, and its tensor has {value.nbytes}."
                )
        return [value.detach().resolve_neg().contiguous() for value in constants.values()]

    def out_of_range(self, args: Sequence[Any]) -> OverflowError:
        """Return the error for the first number in `args` that its parameter cannot hold."""
        for n, (arg, code) in enumerate(zip(args, self.codes, strict=True)):
            try:
                struct.pack(code, 0 if code == "P" else arg)
            except (struct.error, OverflowError):
                where = f"`{self._declarations[n]}`" if self._declarations else self.parameters[n].label
                return OverflowError(f"{self._name}: {arg} does not fit {where}. Widen its type.")
        raise AssertionError("every argument fits")

    def _code(self, parameter: Parameter, arg: Any) -> str:
        dtype = parameter.dtype
        if not parameter.bytes:
            raise TypeError(
                f"{self._name}: {parameter.label} is a reference. Take it by value or by pointer."
            )
        if parameter.pointer:
            if arg is None or (isinstance(arg, torch.Tensor) and parameter.takes_tensor(arg)):
                return "P"
            if dtype is None and isinstance(arg, TensorMap):
                return "P"
            raise self._type_error(parameter, parameter.tensor_kind, arg)
        if dtype is None:
            if not isinstance(arg, bytes):
                raise self._type_error(parameter, "that struct's bytes (see struct.pack and tensor_map)", arg)
            if len(arg) != parameter.bytes:
                raise CompileError(
                    f"{self._name}: {parameter.label} has {parameter.bytes} bytes, but {len(arg)} bytes were passed."
                )
            return f"{len(arg)}s"
        if isinstance(arg, numbers.Real if dtype.is_floating_point else numbers.Integral):
            return f"{dtype.itemsize}s" if dtype in _NOT_IN_STRUCT else C_TYPES[dtype].letter
        raise self._type_error(parameter, "a number" if dtype.is_floating_point else "an integer", arg)

    def _type_error(self, parameter: Parameter, expected: str, arg: Any) -> TypeError:
        found = (
            f"a {arg.dtype} tensor" if isinstance(arg, torch.Tensor) else f"{type(arg).__name__} {arg!r:.40}"
        )
        return TypeError(f"{self._name}: {parameter.label} takes {expected}, not {found}.")


def raw(value: Any) -> Any:
    """Return an argument as the driver takes it, with an address for a pointer."""
    return value.data_ptr() if isinstance(value, torch.Tensor) else 0 if value is None else value


def _matcher(examples: Sequence[Any]) -> Callable[[Sequence[Any]], tuple[Any, ...] | None]:
    """Return a function that gives the `raw` form of arguments of the same types as these, and None for any others.

    Every launch calls it, so it is written out for these types, as one expression with no loop. For a tensor and an
    int, that is `(args[0].data_ptr(), args[1]) if len(args) == 2 and type(args[0]) is type_0 and ...`.
    """
    tests, values = [f"len(args) == {len(examples)}"], []
    names: dict[str, Any] = {}
    for n, example in enumerate(examples):
        arg, names[f"type_{n}"] = f"args[{n}]", type(example)
        tests.append(f"type({arg}) is type_{n}")
        if isinstance(example, torch.Tensor):
            names[f"dtype_{n}"] = example.dtype
            # Reading `.device` would make an object. The index is -1 for a CPU or meta tensor.
            tests += [f"{arg}.dtype is dtype_{n}", f"{arg}.get_device() == {example.get_device()}"]
            tests.append(f"not {arg}.is_neg()")
            values.append(f"{arg}.data_ptr()")
        else:
            if isinstance(example, bytes):
                tests.append(f"len({arg}) == {len(example)}")
            values.append("0" if example is None else arg)
    return eval(f"lambda args: ({', '.join(values)},) if {' and '.join(tests)} else None", names)
