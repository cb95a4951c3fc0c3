"""Read a `__global__` function's parameters from its source, and match a call's arguments to them.

The driver takes a launch's arguments as raw bytes, so a wrong count or type would run and give garbage.
"""

import json
import numbers
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# For each dtype: its `struct` code, then the ways to spell it in CUDA C, the usual one first.
_TYPES = {
    torch.float64: ("d", "double"),
    torch.float32: ("f", "float"),
    torch.float16: ("e", "__half", "half"),
    torch.bfloat16: ("", "__nv_bfloat16", "nv_bfloat16"),
    torch.int64: ("q", "long long", "long long int", "long", "long int", "int64_t", "ptrdiff_t"),
    torch.int32: ("i", "int", "signed", "int32_t"),
    torch.int16: ("h", "short", "int16_t"),
    torch.int8: ("b", "signed char", "char", "int8_t"),
    torch.uint64: ("Q", "unsigned long long", "unsigned long", "size_t", "uint64_t"),
    torch.uint32: ("I", "unsigned", "unsigned int", "uint32_t", "uint"),
    torch.uint16: ("H", "unsigned short", "uint16_t"),
    torch.uint8: ("B", "unsigned char", "uint8_t"),
    torch.bool: ("?", "bool"),
}
_DTYPES = {spelling: dtype for dtype, (_, *spellings) in _TYPES.items() for spelling in spellings}
_MISREAD = (
    "The compiler disagrees, perhaps through an #if. Spell the type out, or make it a template parameter."
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_QUALIFIER = re.compile(r"\b(const|volatile|__restrict__|__restrict|__grid_constant__|struct)\b")
_ALIAS = re.compile(
    r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;|\busing\s+(\w+)\s*=\s*([\w\s]+?)\s*;|#\s*define[ \t]+(\w+)[ \t]+(\w[\w ]*)"
)


@dataclass(frozen=True)
class Parameter:
    declaration: str
    type: str  # without qualifiers or the star
    pointer: bool
    writable: bool


@dataclass(frozen=True)
class Binding:
    """A kernel instantiated for the types of one call."""

    instance: str  # as C++ names it, such as `scale<float>`
    macros: dict[str, str]
    codes: tuple[str, ...]  # the `struct` code of each argument; "P" for a tensor
    checks: str  # C++ that fails to compile if an argument is not what the compiled kernel takes


@dataclass(frozen=True)
class Signature:
    name: str
    template: dict[str, str]  # parameter -> default, or ""
    parameters: tuple[Parameter, ...]
    aliases: dict[str, str]  # from typedef, using and #define

    @property
    def declarations(self) -> str:
        return ", ".join(parameter.declaration for parameter in self.parameters)

    def bind(self, args: Sequence[Any], defines: Mapping[str, Any]) -> Binding:
        """Check `args` against the parameters, and deduce template types from the tensors."""
        if len(args) != len(self.parameters):
            raise TypeError(
                f"{self.name} takes {len(self.parameters)} arguments ({self.declarations}), but got {len(args)}."
            )
        given = {name: spell(value) for name, value in defines.items()}
        names = self.aliases | given
        pairs = list(zip(self.parameters, args, strict=True))
        for parameter, arg in pairs:
            if parameter.pointer and parameter.type in self.template and isinstance(arg, torch.Tensor):
                if arg.dtype not in _TYPES:
                    raise self._type_error(parameter, "a tensor of real numbers", arg)
                names.setdefault(parameter.type, spell(arg.dtype))
        for name, default in self.template.items():
            if not names.setdefault(name, names.get(default, default)):
                raise TypeError(
                    f"{self.name} needs its template parameter {name}: pass defines={{{name!r}: ...}}."
                )

        instance = self.name
        if self.template:
            instance += f"<{', '.join(names[name] for name in self.template)}>"
        return Binding(
            instance,
            macros={name: value for name, value in given.items() if name not in self.template},
            codes=tuple(self._struct_code(parameter, arg, names) for parameter, arg in pairs),
            checks=self._checks(instance, args, names),
        )

    def _checks(self, instance: str, args: Sequence[Any], names: Mapping[str, str]) -> str:
        """Return a static_assert for each parameter's type, since the source was parsed without a preprocessor."""
        claims = []
        for parameter, arg in zip(self.parameters, args, strict=True):
            dtype, declared = _resolve(parameter.type, names, vectors=False), f"`{parameter.declaration}`"
            if isinstance(arg, bytes):
                claims.append(
                    (f"== {len(arg)}", f"{declared} has another size: {len(arg)} bytes were passed")
                )
            elif dtype is None:
                claims.append(("> POINTER", f"perfkit read {declared} as a pointer. {_MISREAD}"))
            else:
                spelled = f"{spell(dtype)}*" if parameter.pointer else spell(dtype)
                claims.append((f"== kind<{spelled}>", f"perfkit read {declared} as {spelled}. {_MISREAD}"))
        claims.append(("== 0", f"perfkit read only {len(args)} parameters. {_MISREAD}"))
        lines = (
            f"static_assert(parameter<{position}, pk_checked_kernel> {test}, {json.dumps(message)});\n"
            for position, (test, message) in enumerate(claims)
        )
        return f"using pk_checked_kernel = decltype({instance});\nnamespace pk::signature {{\n{''.join(lines)}}}\n"

    def out_of_range(self, args: Sequence[Any], codes: Sequence[str]) -> OverflowError:
        """Return the error for the first number in `args` that its parameter cannot hold."""
        for parameter, arg, code in zip(self.parameters, args, codes, strict=True):
            try:
                struct.pack(code, 0 if code == "P" else arg)
            except (struct.error, OverflowError):
                return OverflowError(
                    f"{self.name}: {arg} does not fit `{parameter.declaration}`. Widen its type."
                )
        raise AssertionError("every argument fits")

    def _type_error(self, parameter: Parameter, expected: str, arg: Any) -> TypeError:
        found = (
            f"a {arg.dtype} tensor" if isinstance(arg, torch.Tensor) else f"{type(arg).__name__} {arg!r:.40}"
        )
        position = self.parameters.index(parameter) + 1
        return TypeError(
            f"{self.name}: argument {position}, `{parameter.declaration}`, takes {expected}, not {found}."
        )

    def _struct_code(self, parameter: Parameter, arg: Any, names: Mapping[str, str]) -> str:
        dtype = _resolve(parameter.type, names, vectors=parameter.pointer)
        if parameter.pointer:
            if dtype is None and parameter.type != "void":
                raise self._type_error(parameter, "nothing that perfkit can check (declare it `void*`)", arg)
            if arg is None or (isinstance(arg, torch.Tensor) and dtype in (None, arg.dtype)):
                return "P"
            raise self._type_error(parameter, f"a {dtype} tensor" if dtype else "a tensor", arg)
        if dtype is None:
            if isinstance(arg, bytes):
                return f"{len(arg)}s"
            raise self._type_error(parameter, "the bytes of that struct (see struct.pack)", arg)
        if dtype == torch.bfloat16:
            raise self._type_error(parameter, "no Python number (declare it `pk::Acc<T>` or `float`)", arg)
        if isinstance(arg, numbers.Real if dtype.is_floating_point else numbers.Integral):
            return _TYPES[dtype][0]
        raise self._type_error(parameter, "a number" if dtype.is_floating_point else "an integer", arg)


def parse(texts: Sequence[str], name: str, filename: str) -> Signature:
    """Return the signature of the kernel `name`, which is in a source or one of its headers."""
    text = _COMMENT.sub(" ", "\n".join(texts))
    kernels = {
        match["name"]: match
        for match in re.finditer(
            r"(?:\btemplate\s*<(?P<template>[^;{}]*?)>[\w\s()\",*+/-]*?)?\b__global__\b[^;{}]*?"
            r"\b(?!__|PK_)(?P<name>\w+)\s*\((?P<parameters>[^;{}()]*)\)\s*\{",
            text,
        )
    }
    match = kernels.get(name.rpartition("::")[2])
    if match is None:
        found = f"It defines: {', '.join(kernels)}." if kernels else "It defines none."
        if "<" in name:
            found += " Template arguments come from the tensors and from defines=."
        raise ValueError(f"{filename} has no __global__ function named {name!r}. {found}")
    template = {}
    for declaration in _split(match["template"] or ""):
        head, _, default = declaration.partition("=")
        template[head.split()[-1]] = default.strip()
    aliases = {b or c or e: (a or d or f).strip() for a, b, c, d, e, f in _ALIAS.findall(text)}
    parameters = tuple(_parameter(part) for part in _split(match["parameters"]) if part != "void")
    return Signature(name, template, parameters, {k: v for k, v in aliases.items() if k not in template})


def _split(declarations: str) -> list[str]:
    """Split at the commas that are outside angle brackets."""
    return [" ".join(part.split()) for part in re.findall(r"(?:<[^>]*>|[^,])+", declarations) if part.strip()]


def _parameter(declaration: str) -> Parameter:
    bare = re.sub(r"(\w+)\s*\[\w*\]", r"* \1", _QUALIFIER.sub(" ", declaration.partition("=")[0]))
    base, star, _ = bare.rpartition("*")
    words = base.split() if star else bare.split()[:-1] or bare.split()
    constant = re.search(r"\bconst\b", declaration.partition("*")[0])
    return Parameter(declaration, " ".join(words), pointer=bool(star), writable=bool(star and not constant))


def _resolve(spelling: str, names: Mapping[str, str], vectors: bool) -> torch.dtype | None:
    """Return the dtype that a C++ type stands for. With `vectors`, `float4` stands for float32."""
    if accumulator := re.fullmatch(r"(?:pk::)?Acc<\s*(\w+)\s*>", spelling):
        wide = _resolve(accumulator[1], names, False) == torch.float64
        return torch.float64 if wide else torch.float32
    if vectors and (vector := re.fullmatch(r"(?:pk::)?Vec<\s*(\w+)\s*,.*>", spelling)):
        return _resolve(vector[1], names, False)
    if spelling in names:
        return _resolve(names[spelling], {k: v for k, v in names.items() if k != spelling}, vectors)
    spelling = spelling.removeprefix("std::")
    return _DTYPES.get(spelling) or (_DTYPES.get(re.sub(r"[234]$", "", spelling)) if vectors else None)


def spell(value: Any) -> str:
    """Return a dtype, a number or a name as it is written in C++."""
    if isinstance(value, torch.dtype):
        return _TYPES[value][1]
    return str(int(value) if isinstance(value, bool) else value)
