"""Load the kernels of a version's file, with any of the user's own in their place."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

from perfkit.kernel import Kernel
from perfkit.kernel.signature import kernel_names

_Recipe = TypeVar("_Recipe")


def recipe_for(name: str, recipes: Mapping[str, _Recipe]) -> _Recipe:
    if name not in recipes:
        raise ValueError(f"build_version takes one of {list(recipes)}, not {name!r}.")
    return recipes[name]


def kernels_in(path: Path, replacements: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """Return each `__global__` function of the file by its name, or the replacement that has that key."""
    own = _load(path)
    for name, kernel in replacements.items():
        if name not in own:
            raise ValueError(f"{path.name} has no kernel named {name}. Replace one of: {', '.join(own)}.")
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"{name} must be a pk.Kernel, as a %%cuda cell defines, but is a {type(kernel).__name__}."
            )
    return {**own, **replacements}


@cache
def _load(path: Path) -> dict[str, Kernel]:
    return {name: Kernel(path, name) for name in kernel_names(path.read_text(encoding="utf-8"))}
