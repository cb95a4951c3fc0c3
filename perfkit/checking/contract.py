"""What a user declares about a kernel, so that the check does not hold it against the kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

Ignore = Callable[..., Tensor | Mapping[str, Tensor]]


@dataclass(frozen=True)
class Contract:
    """Holds the keywords of the same names in `check` and `Op`."""

    contiguous_only: bool = False
    overwrites_upstream: bool = False
    ignore: Ignore | None = None

    def __post_init__(self) -> None:
        for name in ("contiguous_only", "overwrites_upstream"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.ignore is not None and not callable(self.ignore):
            raise TypeError(
                "ignore must be a function that takes the arguments and returns a bool mask, "
                f"not a {type(self.ignore).__name__}: write ignore=lambda *args: mask"
            )

    def describe(self) -> tuple[str, ...]:
        """Return each declaration in words, for a report."""
        declarations = {
            "the inputs are always contiguous": self.contiguous_only,
            "the backward may overwrite its upstream gradient": self.overwrites_upstream,
            "some elements do not matter": self.ignore is not None,
        }
        return tuple(text for text, declared in declarations.items() if declared)
