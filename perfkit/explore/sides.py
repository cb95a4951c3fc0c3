"""The controls that say which variant the figures and the report are about, and what it is held against."""

from collections.abc import Collection, Sequence

import ipywidgets as widgets

from perfkit.explore.controls import dropdown, offer
from perfkit.results import Results


class Sides:
    """Each follows the variants that are on, until the user chooses it."""

    def __init__(self, own: Collection[str]) -> None:
        self._own = own  # the variants that are no peers
        self.subject, self.baseline = dropdown("subject"), dropdown("baseline")
        self._defaults: dict[widgets.Dropdown, str] = {}

    def arrange(self, names: Sequence[str]) -> None:
        """Offer `names`. By default the last variant is held against the first, or a lone one against a peer."""
        own = [name for name in names if name in self._own]
        self._offer(self.subject, names, (own or names)[-1])
        others = [name for name in names if name != self.subject.value] or names
        first_and_peers = [name for name in others if name not in own[1:]]
        self._offer(self.baseline, others, (first_and_peers or others)[0])

    def apply(self, results: Results) -> Results:
        """Unlike `Results.about`, this takes a sweep that has not yet reached either variant."""
        return results.model_copy(update={"subject": self.subject.value, "baseline": self.baseline.value})

    def _offer(self, control: widgets.Dropdown, names: Sequence[str], default: str) -> None:
        chosen = control.value != self._defaults.get(control)
        offer(control, names, default)
        if not chosen:
            control.value = default
        self._defaults[control] = default
