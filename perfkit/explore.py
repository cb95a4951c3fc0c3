"""Widgets over a sweep: change a shape or the dtype, and see it checked and timed."""

import asyncio
import html
from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from perfkit.cases import FLOAT_DTYPES, Case, arguments, as_text, describe, parse_value
from perfkit.checking.result import PLAIN_TEXT
from perfkit.op import Op
from perfkit.results import Results
from perfkit.sweep import Sweep, plan

# Long enough for the kernel to take a click on Cancel between two steps.
_PAUSE_S = 0.02


def explore(
    op: Op, cases: Sequence[Case] | None = None, *, variants: Sequence[str] | None = None
) -> "Explorer":
    """A panel with a control for each key of the Op's cases, and one for the dtype.

    `cases` are the presets, by default the Op's, and the first is run at once. With no GPU the panel
    browses the Op's recorded results.
    """
    return Explorer(op, cases, variants)


class Explorer:
    """`results` holds the rows of the latest run, as far as it got."""

    def __init__(self, op: Op, cases: Sequence[Case] | None, variants: Sequence[str] | None) -> None:
        start = plan(op, cases, variants=variants)
        if not start.points:
            raise ValueError(f"{op.name} has no cases to make controls from. Pass at least one.")
        self._op, self._variants = op, start.names
        self._presets = _presets(start)
        self._examples: dict[str, list[Any]] = {}
        for case, _ in self._presets.values():
            for key, value in arguments(case).items():
                self._examples.setdefault(key, []).append(value)

        wide = widgets.Layout(width="auto", max_width="46em")
        self.preset = widgets.Dropdown(description="preset", options=list(self._presets), layout=wide)
        self.fields = {key: widgets.Text(description=key, continuous_update=False) for key in self._examples}
        dtypes = dict.fromkeys([*FLOAT_DTYPES, *(dtype for _, dtype in self._presets.values())])
        self.dtype = widgets.Dropdown(description="dtype", options=list(dtypes))
        self.run = widgets.Button(description="Run", button_style="primary")
        self.cancel = widgets.Button(description="Cancel", disabled=True)
        self.progress = widgets.IntProgress(max=len(start.names))
        self.status = widgets.HTML()
        fields = widgets.Box([*self.fields.values(), self.dtype], layout=widgets.Layout(flex_flow="row wrap"))
        self.panel = widgets.VBox(
            [self.preset, fields, widgets.HBox([self.run, self.cancel, self.progress]), self.status]
        )

        self.results: Results = start.results()
        self._figure: DisplayHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._filling = False
        self._fill()
        # Blocking, so that "Run All" leaves a figure in the notebook.
        for _ in self._steps():
            pass

        self.preset.observe(self._on_preset, "value")
        for control in (*self.fields.values(), self.dtype):
            control.observe(self._start, "value")
        self.run.on_click(self._start)
        self.cancel.on_click(self._on_cancel)

    def __repr__(self) -> str:
        return repr(self.results)

    def _ipython_display_(self) -> None:
        display(self.panel)
        # Apart from the widgets, because their output is gone when a notebook is reopened.
        self._figure = display(self.results.plot(), display_id=True)

    def _fill(self) -> None:
        case, dtype = self._presets[self.preset.value]
        self._filling = True
        for key, field in self.fields.items():
            field.value = _field_text(case, key)
        self.dtype.value = dtype
        self._filling = False

    def _on_preset(self, _: object) -> None:
        self._fill()
        self._start(None)

    def _on_cancel(self, _: object) -> None:
        if self._task and self._task.cancel():
            self.cancel.disabled = True
            self._say("Cancelled. The figure shows what had been measured.")

    def _start(self, _: object) -> None:
        if self._filling:
            return
        if self._task:
            self._task.cancel()
        try:
            self._task = asyncio.get_running_loop().create_task(self._drive())
        except RuntimeError:  # outside a notebook there is no event loop, and no click to wait for
            for _ in self._steps():
                pass

    async def _drive(self) -> None:
        for _ in self._steps():
            await asyncio.sleep(_PAUSE_S)

    def _steps(self) -> Iterator[None]:
        """Run the case in the controls. An exception in a widget's callback is seen nowhere, so it is shown."""
        try:
            run = plan(self._op, [self._case()], dtypes=[self.dtype.value], variants=self._variants)
            self.progress.value, self.cancel.disabled = 0, False
            self._say("Running…")
            yield
            for _ in run.steps():
                self.progress.value, self.results = len(run.rows), run.results()
                if self._figure and (not run.recorded or len(run.rows) == len(run)):
                    self._figure.update(self.results.plot())
                yield
            problems = {f"{row.status}: {row.message}" for row in run.rows if row.status != "ok"}
            self._say(self.results.provenance, *sorted(problems))
        except Exception as error:
            self._say(f"{type(error).__name__}: {error}")
        self.cancel.disabled = True

    def _case(self) -> Case:
        case = arguments(self._presets[self.preset.value][0])
        for key, field in self.fields.items():
            # An untouched field keeps the preset's own value, which may be of a kind that cannot be typed.
            if field.value != _field_text(case, key):
                try:
                    case[key] = parse_value(field.value, self._examples[key])
                except ValueError as error:
                    raise ValueError(f"{key}: {error}") from None
        return case

    def _say(self, *lines: str) -> None:
        self.status.value = f'<div class="{PLAIN_TEXT}">{"<br>".join(map(html.escape, lines))}</div>'


def _field_text(case: Case, key: str) -> str:
    return as_text(case[key]) if key in case else ""


def _presets(start: Sweep) -> dict[str, tuple[Case, str]]:
    """The given cases by their text, and then every other one that was recorded with all of these variants."""
    points = list(start.points)
    if start.recorded:
        table = start.recorded.rows
        complete = [
            row
            for row in table
            if row.variant == start.names[0]
            and set(start.names)
            <= {other.variant for other in table if (other.case, other.dtype) == (row.case, row.dtype)}
        ]
        points += [(row.case | {"label": row.label}, row.dtype) for row in complete]
    presets = {}
    for case, dtype in start.op.points([{**case, "dtype": dtype} for case, dtype in points]):
        label = f"{case['label']}: " if case.get("label") else ""
        presets[f"{label}{describe(case)}, {dtype}"] = (case, dtype)
    return presets
