"""Cut a translation unit down to what one kernel can reach, so that the rest need not compile.

Reach goes by name alone. A name keeps every declaration of it in every namespace, so that the compiler chooses
among the same overloads and specializations as it would in the whole file.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from perfkit.kernel.emulator.declarations import Declaration, split
from perfkit.kernel.emulator.tokens import Token, erase, texts, walk
from perfkit.kernel.emulator.unsupported import Unsupported

# What the program calls or reads, and what range-for, structured bindings and the standard library call unnamed.
_ROOTS = ("emulator", "pk_signature", "begin", "end", "get", "swap", "std")


def prune(tokens: Sequence[Token]) -> dict[str, str]:
    """Erase what the kernel cannot reach. Return `Unsupported.refusals` for the rest."""
    declarations = list(split(tokens))
    waiting: dict[str, list[Declaration]] = defaultdict(list)
    for declaration in filter(_may_be_needed, declarations):
        always = not declaration.names or "std" in declaration.namespaces
        for name in ["std"] if always else declaration.names:
            waiting[name].append(declaration)

    unsupported = Unsupported({name for found in declarations for name in (*found.names, *found.namespaces)})
    reached: set[Declaration] = set()
    names = list(_ROOTS)
    while names:
        for declaration in waiting.pop(names.pop(), []):
            if declaration not in reached:
                reached.add(declaration)
                unsupported.cut_out(declaration)
                names.extend(_mentions(declaration))
    for declaration in declarations:
        if declaration not in reached:
            erase(declaration.tokens)
    return unsupported.refusals


def _may_be_needed(declaration: Declaration) -> bool:
    """Return False for `main` and for explicit instantiations. A template that is used instantiates itself."""
    words = [word for word in texts(declaration.tokens[:3]) if word != "extern"]
    if words[0] == "template" and words[1] != "<":
        return False
    return declaration.names != {"main"} or bool(declaration.namespaces)


def _mentions(declaration: Declaration) -> Iterator[str]:
    words = ["", *texts(walk(declaration.tokens))]
    return (word for previous, word in pairwise(words) if previous != "." and word.isidentifier())
