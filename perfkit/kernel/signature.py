"""Find the `__global__` functions in a source's text, and choose a template's arguments for a call.

The text gives only names. The parameters' types come from the compiler, in `arguments`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from perfkit.kernel.arguments import C_TYPES

_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_FROM_MACRO = re.compile(r"#\s*define\b(?:\\\n|.)*?\b__global__\b")
_NAMESPACE = re.compile(r"\bnamespace\s+([\w:]+)\s*$")


@dataclass(frozen=True)
class Signature:
    name: str  # with its namespace
    template: dict[str, str]  # parameter -> default, or ""
    parameters: tuple[str, ...]  # the declarations, or none if a macro hides them
    overloaded: bool = False  # another function, often its launcher, has the same name

    def instantiate(self, args: Sequence[Any], defines: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        """Return the kernel as C++ names it, such as `scale<float>`, and the defines that are macros."""
        given = {name: spell(value) for name, value in defines.items()}
        macros = {name: value for name, value in given.items() if name not in self.template}
        for declaration, arg in zip(self.parameters, args, strict=False):
            pointee = re.match(r"(?:const |volatile )*(\w+)(?: const)? ?(?:\*|\w+ ?\[)", declaration)
            if pointee and pointee[1] in self.template and isinstance(arg, torch.Tensor):
                if pointee[1] not in given and arg.dtype not in C_TYPES:
                    raise TypeError(
                        f"{self.name}: `{declaration}` takes a tensor of real numbers, not a {arg.dtype} tensor."
                    )
                given[pointee[1]] = given.get(pointee[1]) or spell(arg.dtype)

        if self.overloaded and not self.template:
            types = re.sub(r"__grid_constant__|=[^,]*", "", ", ".join(self.parameters))
            return f"(*static_cast<void (*)({types})>({self.name}))", macros
        names = list(self.template)
        while names and names[-1] not in given and self.template[names[-1]]:
            names.pop()  # the compiler fills in the last defaults
        for name in names:
            default = re.sub(r"\w+", lambda word: given.get(word[0], word[0]), self.template[name])
            if not given.setdefault(name, default):
                raise TypeError(
                    f"{self.name} needs its template parameter {name}: pass defines={{{name!r}: ...}}."
                )
        return self.name + (f"<{', '.join(given[name] for name in names)}>" if self.template else ""), macros


def spell(value: Any) -> str:
    """Return a dtype, a number or a name as it is written in C++."""
    if isinstance(value, torch.dtype):
        return C_TYPES[value].name
    return str(int(value) if isinstance(value, bool) else value)


def kernel_names(text: str) -> list[str]:
    """Return the name of each kernel that `text` defines, with its namespace."""
    return list(dict.fromkeys(kernel.name for kernel in _kernels(text)))


def find(texts: Sequence[str], name: str, filename: str) -> Signature:
    """Return the kernel `name`, from a source or one of its headers. `name` may hold template arguments."""
    bare, bracket, arguments = name.partition("<")
    kernels = {kernel.name: kernel for text in reversed(texts) for kernel in _kernels(text)}
    ending = [full for full in kernels if f"::{full}".endswith(f"::{bare.strip()}")]
    if found := [bare] if bare in kernels else ending:
        if len(found) > 1:
            raise ValueError(
                f"{filename} has several kernels named {name!r}. Choose one: {', '.join(found)}."
            )
        kernel = kernels[found[0]]
        if bracket:
            return Signature(f"{kernel.name}<{arguments}", {}, kernel.parameters)
        return kernel
    if unqualified := kernels.get(bare.rpartition("::")[2]):  # a macro may have opened its namespace
        return Signature(name, {} if bracket else unqualified.template, unqualified.parameters)
    if any(map(_FROM_MACRO.search, texts)):
        return Signature(name, {}, ())
    defined = f"It defines: {', '.join(kernels)}." if kernels else "It defines none."
    raise ValueError(f"{filename} has no __global__ function named {name!r}. {defined}")


def _kernels(text: str) -> list[Signature]:
    if "__global__" not in text:
        return []
    code = _DIRECTIVE.sub("", _COMMENT_OR_LITERAL.sub(" ", text))
    scopes: list[str] = []  # for each open brace, the name of its namespace or ""
    kernels, others = [], set()
    for head, end in re.findall(r"([^;{}]*)([;{}]|\Z)", code):
        if end == "{":
            if function := _declared(head, list(filter(None, scopes))):
                if re.search(r"\b__global__\b", head):
                    kernels.append(function)
                else:
                    others.add(function.name)
            scopes.append(namespace[1] if (namespace := _NAMESPACE.search(head)) else "")
        elif end == "}":
            scopes = scopes[:-1]
    return [replace(kernel, overloaded=kernel.name in others) for kernel in kernels]


def _declared(head: str, namespaces: list[str]) -> Signature | None:
    """Read what stands before a function's body. Its parameters are in the last parentheses."""
    outline = _outline(head, "(", ")")
    if not (call := re.search(r"([\w:]+)\s*\((\s*)\)[\w\s]*$", outline)):
        return None
    parameters = _split(head[slice(*call.span(2))])
    template = {}
    if listed := re.search(r"\btemplate\s*<([^>]*)>", _outline(outline, "<", ">")):
        for declaration in _split(head[slice(*listed.span(1))]):
            declared, _, default = declaration.partition("=")
            template[re.findall(r"\w+", f"_ {declared}")[-1]] = default.strip()
    return Signature(
        "::".join([*namespaces, call[1]]), template, () if parameters == ("void",) else parameters
    )


def _outline(text: str, opening: str, closing: str) -> str:
    """Return `text` with spaces in place of all that is inside the outermost brackets."""
    kept, depth = [], 0
    for character in text:
        depth = max(0, depth - (character == closing))
        kept.append(" " if depth else character)
        depth += character == opening
    return "".join(kept)


def _split(declarations: str) -> tuple[str, ...]:
    """Split at the commas that are outside brackets."""
    spans = re.finditer(r"[^,]+", _outline(_outline(declarations, "(", ")"), "<", ">"))
    return tuple(filter(None, (" ".join(declarations[slice(*part.span())].split()) for part in spans)))
