"""Find the `__global__` functions in a source's text, and choose a template's arguments for a call.

The text gives only names, since it is read with no preprocessor. The parameters' types come from the compiler.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from perfkit.kernel.arguments import C_TYPES

_COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_KERNEL_MACRO = re.compile(r"#\s*define\s+(\w+)(\(?)(?:\\\n|.)*?\b__global__\b")
_NAMESPACE = re.compile(r"\bnamespace\s+([\w:]+)\s*$")
_Template = dict[str, str]  # each parameter's default, or "" if it has none
_UNKNOWN = "?"  # a default that only the compiler knows, since it depends on an #if or is an empty pack


@dataclass(frozen=True)
class Signature:
    name: str  # with its namespace
    parameters: tuple[str, ...] = ()  # the declarations, or none if a macro hides them
    templates: tuple[_Template, ...] = ()  # from each declaration of it
    overloaded: bool = False  # another function, often its launcher, has the same name
    fixed: tuple[str, ...] = ()  # the template arguments that were given with its name

    @property
    def template(self) -> _Template:
        """The template parameters that a call must fill in, or leave to their defaults."""
        if not self.templates or any(list(other) != list(self.templates[0]) for other in self.templates):
            return {}
        defaults = {name: {each[name] for each in self.templates} - {""} for name in self.templates[0]}
        merged = [(name, _UNKNOWN if len(found) > 1 else "".join(found)) for name, found in defaults.items()]
        return dict(merged[len(self.fixed) :])

    def instantiate(self, args: Sequence[Any], defines: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        """Return the kernel as C++ names it, such as `scale<float>`, and the defines that are macros."""
        if self.templates and not (self.template or self.fixed):
            raise TypeError(
                f'{self.name} has several lists of template parameters. Name it with its arguments: "{self.name}<...>".'
            )
        template, given = self.template, {name: spell(value) for name, value in defines.items()}
        macros = {name: value for name, value in given.items() if name not in template}
        given |= dict(zip(self.templates[0] if self.templates else (), self.fixed, strict=False))
        for declaration, arg in zip(self.parameters, args, strict=False):
            pointee = re.match(r"(?:const |volatile )*(\w+)(?: const)? ?(?:\*|\w+ ?\[)", declaration)
            if pointee and pointee[1] in template.keys() - given and isinstance(arg, torch.Tensor):
                if arg.dtype not in C_TYPES:
                    raise TypeError(
                        f"{self.name}: `{declaration}` takes a tensor of real numbers, not a {arg.dtype} tensor."
                    )
                given[pointee[1]] = spell(arg.dtype)

        def substituted(code: str) -> str:
            return re.sub(r"\w+", lambda word: given.get(word[0], word[0]), code)

        names = list(template)
        while names and names[-1] not in given and template[names[-1]]:
            names.pop()  # the compiler fills in the last defaults
        for name in names:
            if given.setdefault(name, substituted(template[name])) in ("", _UNKNOWN):
                raise TypeError(
                    f"{self.name} needs its template parameter {name}: pass defines={{{name!r}: ...}}."
                )
        instance = self.name
        if template or self.fixed:
            instance += f"<{', '.join([*self.fixed, *map(given.__getitem__, names)])}>"
        if self.overloaded:
            types = substituted(re.sub(r"__grid_constant__|=[^,]*", "", ", ".join(self.parameters)))
            instance = f"(*static_cast<void (*)({types})>({instance}))"
        return instance, macros


def spell(value: Any) -> str:
    """Return a dtype, a number or a name as it is written in C++."""
    if isinstance(value, torch.dtype):
        return C_TYPES[value].name
    return str(int(value) if isinstance(value, bool) else value)


def kernel_names(text: str) -> list[str]:
    """Return the name of each kernel that `text` defines, with its namespace."""
    return list(_kernels([text]))


def may_hide_kernels(text: str) -> bool:
    """Return whether `text` has a macro with arguments that can define kernels, whose names are then unknown."""
    return any(bracket for _, bracket in _KERNEL_MACRO.findall(text))


def find(texts: Sequence[str], name: str, filename: str) -> Signature:
    """Return the kernel `name`, from a source or one of its headers. `name` may hold template arguments."""
    bare, _, listed = name.partition("<")
    bare, fixed, kernels = bare.strip(), _split(listed.rpartition(">")[0]), _kernels(texts)
    found = [bare] if bare in kernels else [full for full in kernels if f"::{full}".endswith(f"::{bare}")]
    if len(found) > 1:
        raise ValueError(f"{filename} has several kernels named {name!r}. Choose one: {', '.join(found)}.")
    if found:
        return replace(kernels[found[0]], fixed=fixed)
    for full, kernel in kernels.items():  # a macro or an #if can hide where a namespace starts or ends
        if full.rpartition("::")[2] == bare.rpartition("::")[2]:
            return replace(kernel, name=bare, fixed=fixed)
    if any(map(_KERNEL_MACRO.search, texts)):
        return Signature(bare, fixed=fixed)
    defined = f"It defines: {', '.join(kernels)}." if kernels else "It defines none."
    raise ValueError(f"{filename} has no __global__ function named {name!r}. {defined}")


def _kernels(texts: Sequence[str]) -> dict[str, Signature]:
    macros = (name for text in texts for name, bracket in _KERNEL_MACRO.findall(text) if not bracket)
    marker = re.compile(rf"\b(?:{'|'.join(['__global__', *macros])})\b")
    parameters: dict[str, tuple[str, ...]] = {}
    templates: dict[str, list[_Template]] = defaultdict(list)
    others = set()
    for text in filter(marker.search, texts):
        scopes: list[str] = []  # for each open brace, the name of its namespace or ""
        for head, end in re.findall(
            r"([^;{}]*)([;{}]|\Z)", _DIRECTIVE.sub("", _COMMENT_OR_LITERAL.sub(" ", text))
        ):
            is_kernel = marker.search(head)
            if (is_kernel or end == "{") and (function := _declared(head)):
                name = "::".join([*filter(None, scopes), function.name])
                if is_kernel:
                    templates[name] += function.templates
                    if end == "{":
                        parameters.setdefault(name, function.parameters)
                else:
                    others.add(name)
            if end == "{":
                scopes.append(namespace[1] if (namespace := _NAMESPACE.search(head)) else "")
            elif end == "}":
                scopes = scopes[:-1]
    return {
        name: Signature(name, declared, tuple(templates[name]), name in others)
        for name, declared in parameters.items()
    }


def _declared(head: str) -> Signature | None:
    """Read what stands before a function's body. Its parameters are in the last parentheses."""
    outline = _outline(head, "(", ")")
    if not (call := re.search(r"([\w:]+)\s*\((\s*)\)[\w\s>-]*$", outline)):
        return None
    templates = []
    for listed in re.finditer(r"\btemplate\s*<([^>]+)>", _outline(outline, "<", ">")):
        parts = (declaration.partition("=") for declaration in _split(head[slice(*listed.span(1))]))
        templates.append(
            {
                re.findall(r"\w+", f"_ {declared}")[-1]: _UNKNOWN if "..." in declared else default.strip()
                for declared, _, default in parts
            }
        )
    parameters = _split(head[slice(*call.span(2))])
    return Signature(call[1], () if parameters == ("void",) else parameters, tuple(filter(None, templates)))


def _outline(text: str, opening: str, closing: str) -> str:
    """Return `text` with spaces in place of all that is inside the outermost brackets."""
    kept, depth = [], 0
    for character in text.replace("<<", "  "):
        depth = max(0, depth - (character == closing))
        kept.append(" " if depth else character)
        depth += character == opening
    return "".join(kept)


def _split(declarations: str) -> tuple[str, ...]:
    """Split at the commas that are outside brackets."""
    spans = re.finditer(r"[^,]+", _outline(_outline(declarations, "(", ")"), "<", ">"))
    return tuple(filter(None, (" ".join(declarations[slice(*part.span())].split()) for part in spans)))
