"""What a notebook shows in place of a part that does not suit the reader's own model."""

from dataclasses import dataclass

from perfkit.plumbing.display import Result, View


@dataclass(frozen=True, repr=False)
class Skipped(Result):
    """Shows `reason`, and shows it again when a later cell asks for the result's figure or its profile."""

    reason: str

    def _view(self) -> View:
        return View(self.reason)

    def plot(self) -> "Skipped":
        return self

    @property
    def profile(self) -> "Skipped":
        return self
