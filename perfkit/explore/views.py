"""The controls that say how to look at results, and the figure that they ask for."""

from collections.abc import Callable, Collection, Sequence

from perfkit.explore.controls import choice, dropdown, offer, row, show
from perfkit.explore.presets import Request
from perfkit.explore.sides import Sides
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
        self._on_change, self._adjusting = on_change, False
        self._kind = (0, False)  # of the last sweep: how many axes it had, and whether it was emulated
        self.view, self.phase = choice(VIEWS), choice(["total", "forward", "backward"])
        self.sides = Sides(own)
        self.variant, self.baseline = self.sides.subject, self.sides.baseline
        self.quantity, self.dtype = dropdown(""), dropdown("in")
        self.at = [dropdown(""), dropdown("")]
        details = [self.variant, self.baseline, self.quantity, self.dtype, *self.at]
        self.rows = [row("view", self.view, self.phase), row("", *details)]
        for control in (self.view, self.phase, *details):
            control.observe(self._changed, "value")

    def suit(self, results: Results, request: Request) -> Results:
        """Offer what `request` has, and return its `results` with the chosen subject and baseline."""
        self._adjusting = True
        try:
            self.sides.arrange(request.variants or ())
            self._arrange(request.axes, request.dtypes, results.emulated)
        finally:
            self._adjusting = False
        return self.sides.apply(results)

    def draw(self, results: Results, request: Request) -> Plot:
        """`results` come from `suit`, and may be only the start of what `request` asks for."""
        if not results.rows:
            return Plot("Nothing has been measured yet.", 0.6)
        axes = request.axes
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
            and (view != "kernels" or each.variant == results.subject)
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
            return plot_heat_map(chart, quantity, str(results.subject))
        if axes:
            return plot_curves(chart, quantity)
        if quantity is TIME and phase == "total" and len(request.dtypes) == 1 and not results.emulated:
            return plot_results(results)
        return plot_bars(chart, quantity)

    def _changed(self, _: object) -> None:
        if not self._adjusting:
            self._on_change()

    def _free(self, axes: Sequence[Axis]) -> int:
        """How many axes the view shows. The others are held at a chosen value."""
        return min(len(axes), {"kernels": 0, "heat map": 2, "roofline": 2}.get(self.view.value, 1))

    def _arrange(self, axes: Sequence[Axis], dtypes: Sequence[str], emulated: bool) -> None:
        """Move to a view that this kind of sweep can fill, and show the controls that the view needs."""
        (axis_count, was_emulated), self._kind = self._kind, (len(axes), emulated)
        if len(axes) == 2 != axis_count:
            self.view.value = "heat map"
        elif len(axes) < 2 and (
            emulated != was_emulated or (axis_count == 2 and self.view.value == "heat map")
        ):
            self.view.value = "error" if emulated else "time"
        view = self.view.value
        quantities = [each.name for each in VIEWS["error" if emulated and view == "heat map" else view]]
        offer(self.quantity, quantities, quantities[0] if quantities else None)
        offer(self.dtype, dtypes, dtypes[0])
        show(self.quantity, len(quantities) > 1)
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
