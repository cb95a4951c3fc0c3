"""The controls that say how to look at results, and the figure that they ask for."""

from collections.abc import Callable, Collection, Sequence

from perfkit.explore.controls import choice, dropdown, offer, row, show
from perfkit.report.chart import ERROR, OVER_BUDGET, SHARE, SPEEDUP, TIME, VS_PEER, Chart
from perfkit.report.curves import plot_bars, plot_curves
from perfkit.report.heatmap import plot_heat_map
from perfkit.report.roofline import plot_roofline
from perfkit.report.style import Plot
from perfkit.report.times import plot_kernels, plot_results
from perfkit.results import Results
from perfkit.sweep.axes import Axis, numbers

# The quantities that each view can show. The first is its default.
VIEWS = {
    "time": [TIME],
    "speed-up": [SPEEDUP, VS_PEER],
    "share of limit": [SHARE],
    "roofline": [],
    "heat map": [TIME, SPEEDUP, VS_PEER, SHARE, OVER_BUDGET, ERROR],
    "error": [OVER_BUDGET, ERROR],
    "kernels": [],
}


class Views:
    def __init__(self, own: Collection[str], on_change: Callable[[], None]) -> None:
        self._own = own  # the variants that are no peers
        self._on_change, self._adjusting, self._axis_count = on_change, False, 0
        self.view, self.phase = choice(VIEWS), choice(["total", "forward", "backward"])
        self.quantity, self.variant, self.dtype = dropdown(""), dropdown("of"), dropdown("in")
        self.at = [dropdown(""), dropdown("")]
        details = [self.quantity, self.variant, self.dtype, *self.at]
        self.rows = [row("view", self.view), row("", self.phase, *details)]
        for control in (self.view, self.phase, *details):
            control.observe(self._changed, "value")

    def draw(
        self, results: Results, axes: Sequence[Axis], names: Sequence[str], dtypes: Sequence[str]
    ) -> Plot:
        """`names` and `dtypes` are those of the whole sweep, of which `results` may be the start."""
        if not results.rows:
            return Plot("Nothing has been measured yet.", 0.6)
        self._adjusting = True
        try:
            self._arrange(axes, names, dtypes)
        finally:
            self._adjusting = False

        view, phase = self.view.value, self.phase.value
        if view == "heat map" and len(axes) < 2:
            return Plot("A heat map needs two axes. Choose them under “sweep”, or choose another view.", 0.6)
        free = self._free(axes)
        rows = [
            each
            for each in results.rows
            if all(
                numbers(each.case)[axis.slots[0]] == at.value
                for axis, at in zip(axes[free:], self.at[free:], strict=False)
            )
            and (view not in ("heat map", "kernels") or each.dtype == self.dtype.value)
            and (view != "kernels" or each.variant == self.variant.value)
        ]
        if not rows:
            return Plot("That part of the sweep has not been measured.", 0.9, results.provenance)
        chart = Chart(results.model_copy(update={"rows": rows}), axes[:free], phase)
        if view == "roofline":
            return plot_roofline(chart)
        if view == "kernels":
            return _kernels(chart)
        quantity = next(each for each in VIEWS[view] if each.name == self.quantity.value)
        if view == "heat map":
            return plot_heat_map(chart, quantity, self.variant.value)
        if axes:
            return plot_curves(chart, quantity)
        if quantity is TIME and phase == "total" and len(dtypes) == 1:
            return plot_results(results)
        return plot_bars(chart, quantity)

    def _changed(self, _: object) -> None:
        if not self._adjusting:
            self._on_change()

    def _free(self, axes: Sequence[Axis]) -> int:
        """How many axes the view shows. The others are held at a chosen value."""
        return min(len(axes), {"kernels": 0, "heat map": 2, "roofline": 2}.get(self.view.value, 1))

    def _arrange(self, axes: Sequence[Axis], names: Sequence[str], dtypes: Sequence[str]) -> None:
        """Offer what this sweep has, and show the controls that this view needs."""
        if len(axes) != self._axis_count:
            self._axis_count = len(axes)
            if len(axes) == 2 or self.view.value == "heat map":
                self.view.value = "heat map" if len(axes) == 2 else "time"
        view = self.view.value
        quantities = [each.name for each in VIEWS[view]]
        offer(self.quantity, quantities, quantities[0] if quantities else None)
        offer(self.variant, names, ([name for name in names if name in self._own] or names)[-1])
        offer(self.dtype, dtypes, dtypes[0])
        show(self.quantity, len(quantities) > 1)
        show(self.variant, view in ("heat map", "kernels"))
        show(self.dtype, view in ("heat map", "kernels") and len(dtypes) > 1)
        for place, at in enumerate(self.at):
            if place < len(axes):
                at.description = f"at {axes[place].name} ="
                offer(at, axes[place].values, axes[place].values[0])
            show(at, self._free(axes) <= place < len(axes))


def _kernels(chart: Chart) -> Plot:
    (chosen,) = chart.results.rows
    timings = {phase: timing for phase, timing in chosen.timings.items() if chart.phase in (phase, "total")}
    if not any(timing.kernels for timing in timings.values()):
        return chart.empty("kernel list", "a pass that ran on a GPU, timed by CUPTI")
    rows = [chosen.model_copy(update={"timings": timings})]
    return plot_kernels(chart.results.model_copy(update={"rows": rows}), chosen.variant)
