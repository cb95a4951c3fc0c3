"""The panel: a form, the sweep that it asks for, and a figure of the results so far."""

import re
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets as widgets
import torch
from IPython.display import DisplayHandle, display

from perfkit.cases import Case
from perfkit.display import PLAIN_TEXT
from perfkit.explore.controls import button, row, show, text
from perfkit.explore.driver import Driver
from perfkit.explore.form import Form
from perfkit.explore.messages import account, failure, line
from perfkit.explore.presets import Request
from perfkit.op import Op
from perfkit.results import Results
from perfkit.results.private import publishable
from perfkit.sweep import Sweep, plan
from perfkit.sweep.engine import Known

if TYPE_CHECKING:
    from perfkit.report.style import Plot

# While a sweep runs, a figure is left up for this many times as long as it took to draw.
_REST_PER_DRAW = 15


def explore(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    variants: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
) -> "Explorer":
    """A panel that checks and times `op` on a case, or over a range of one or two of its sizes.

    `cases` are the presets, by default the Op's, and the first is run at once. `variants` are those that are
    switched on at the start. With no GPU the panel browses the Op's recorded results, if it has any;
    `device="cpu"` measures on the CPU all the same. `isolate` and `timeout_s` are as in `sweep`, and have
    controls in the panel.
    """
    return Explorer(op, cases, variants, device, isolate, timeout_s)


class Explorer:
    """`results` holds the rows of the latest sweep, as far as it got, and `figure` is what is shown of them."""

    figure: "Plot"

    def __init__(
        self,
        op: Op,
        cases: Sequence[Case] | None,
        variants: Sequence[str] | None,
        device: torch.device | str | None = None,
        isolate: bool = False,
        timeout_s: float | None = None,
    ) -> None:
        from perfkit.explore.views import Views  # which imports matplotlib

        self._sweep = start = plan(
            op, cases, variants=variants, device=device, isolate=isolate, timeout_s=timeout_s
        )
        if not start.points:
            raise ValueError(f"{op.name} has no cases to make controls from. Pass at least one.")
        # By its index, since the current GPU is each thread's own setting.
        self._op, self._device = op, start.device if start.device.type == "cuda" else device
        self._driver, self._source_hash = Driver(), op.source_hash()
        self._known: Known = {}
        self._finished: Sweep | None = None
        self._output: DisplayHandle | None = None
        self._notice = self._account = ""
        self._next_draw, self._displays = 0.0, 0
        self._mirror = widgets.Image(layout={"display": "none"})

        self.form = Form(start, lambda: self._start(asked=False))
        self.preset, self.fields, self.dtype = self.form.preset, self.form.fields, self.form.dtype
        self.isolate = self.form.isolate
        self.views = Views(op.variants, lambda: self._driver.call(self._draw))
        self.run, self.cancel = button("Run", button_style="primary"), button("Cancel", disabled=True)
        self.again = button(
            "Measure again", tooltip="Forget what was measured, and run", disabled=start.recorded is not None
        )
        self.progress, self.count = widgets.IntProgress(layout={"width": "9em"}), widgets.Label()
        self.folder = text(
            "", 13, value=re.sub(r"\W+", "-", f"{op.name} report").strip("-"), tooltip="A folder"
        )
        self.export = button("Export", tooltip="Write report.md, the figures, a CSV and results.json")
        self.status = widgets.HTML()
        actions = [self.run, self.cancel, self.again, self.progress, self.count]
        style = Path(__file__).with_name("panel.css").read_text(encoding="utf-8")
        self.panel = widgets.VBox(
            [
                widgets.HTML(f"<style>{style}</style>", layout={"display": "none"}),
                *self.form.rows,
                row("", *actions, self.folder.add_class("pk-right"), self.export).add_class("pk-rule"),
                self.status,
                widgets.VBox(self.views.rows).add_class("pk-rule"),
                self._mirror,
            ],
            _view_count=0,
            _dom_classes=["pk-explorer", *PLAIN_TEXT.split()],
        )
        self.panel.observe(self._on_view, "_view_count")
        self.run.on_click(lambda _: self._start(asked=True))
        self.cancel.on_click(lambda _: self._sweep.cancel())
        self.again.on_click(self._on_again)
        self.export.on_click(lambda _: self._driver.call(self._export))

        self._shown = self.form.read()
        self._sweep = self._plan(self._shown)
        self.results: Results = self._sweep.results()
        # Blocking, so that "Run All" leaves a figure in the notebook.
        for _ in self._steps(self._sweep, self._shown):
            pass

    def __repr__(self) -> str:
        return repr(self.results)

    @property
    def running(self) -> bool:
        return self._finished is not self._sweep

    def _ipython_display_(self) -> None:
        self._displays += 1
        display(self.panel)
        # Apart from the widgets, because their output is gone when a notebook is reopened.
        self._output = self._output or DisplayHandle()
        self._output.display(self.figure)

    def _plan(self, request: Request) -> Sweep:
        if self._source_hash != (now := self._op.source_hash()):
            self._source_hash, self._known = now, {}
        return plan(
            self._op,
            request.cases,
            dtypes=request.dtypes,
            variants=request.variants,
            cache=request.cache or "cold",
            device=self._device,
            isolate=self.form.isolate.value,
            timeout_s=self.form.timeout_s(),
            known=self._known,
        )

    def _on_again(self, _: object) -> None:
        self._known = {}
        self._start(asked=True)

    def _start(self, asked: bool) -> None:
        """Run what the form says. Unless `asked`, only if that leaves a single case to measure."""
        try:
            request = self.form.read()
            sweep = self._plan(request)
        except Exception as error:  # one that leaves a widget's callback is seen nowhere
            self._say(failure(error))
            return
        missing = sweep.to_measure()
        if not asked and len(missing) > (1 if request.axes else len(request.dtypes)):
            rows = sum(map(len, missing.values()))
            self._say(
                line(f"Press Run to measure {rows:,} of the {len(sweep):,} rows of this {request}.", "notice")
            )
            return
        superseded, self._sweep = self._sweep, sweep
        superseded.cancel()
        self.cancel.disabled = False
        self._say("")
        self._driver.drive(self._steps(sweep, request))

    def _steps(self, sweep: Sweep, request: Request) -> Iterator[None]:
        """Yields whenever the panel may be left for a moment. Once superseded, it touches nothing."""
        to_measure = sum(map(len, sweep.to_measure().values()))
        notice, done = "", 0
        if sweep is not self._sweep:
            return
        try:
            self.progress.max, self._next_draw, self.cancel.disabled = len(sweep), 0.0, False
            warm = sweep.cache == "warm" and sweep.device.type == "cuda"
            self._count(len(sweep) - to_measure, "starting (20 s at first)…" if warm else "starting…")
            yield
            for done, _ in enumerate(sweep.steps(), 1):
                if sweep is not self._sweep:
                    return
                if done >= len(sweep) - to_measure:  # those that were known come at once
                    self.results, self._shown = sweep.results(), request
                    self._account = account(self.results)
                    self._count(done, "running…")
                    self._say()
                    if done < len(sweep):
                        if time.monotonic() >= self._next_draw:
                            self._draw()
                        yield
            if done < len(sweep):
                kept = (
                    f"after {done:,} of {len(sweep):,} rows, which are kept"
                    if done
                    else "before the first row"
                )
                notice = line(f"Cancelled {kept}. Run goes on from there.", "notice")
        except Exception as error:
            notice = failure(error)
        if sweep is self._sweep:
            self._count(done, "")
            self._say(notice or None)
            self._draw()
            self.cancel.disabled, self._finished = True, sweep

    def _count(self, done: int, state: str) -> None:
        self.progress.value, self.count.value = done, f"{done:,} / {self.progress.max:,} {state}".strip()

    def _say(self, notice: str | None = None) -> None:
        """A notice stays above the account of the results until the next one."""
        if notice is not None:
            self._notice = notice
        self.status.value = self._notice + self._account

    def _figure_of(self, results: Results) -> "Plot":
        return self.views.draw(results, self._shown.axes, self._shown.variants or (), self._shown.dtypes)

    def _draw(self) -> None:
        began = time.monotonic()
        try:
            figure = self._figure_of(self.results)
            if self._mirror.layout.display != "none":
                self._mirror.value = figure._repr_png_()
            if self._output:
                self._output.update(figure)
            self.figure = figure  # only now, since two threads cannot render one figure
        except Exception as error:
            self._say(failure(error))
        self._next_draw = time.monotonic() + _REST_PER_DRAW * (time.monotonic() - began)

    def _on_view(self, change: dict[str, int]) -> None:
        """A page that was reloaded gets the widgets back, but no longer takes updates of the figure below them."""
        if change["new"] > self._displays:
            show(self._mirror, True)
            self.panel.add_class("pk-mirrored")
            self._driver.call(self._draw)

    def _export(self) -> None:
        try:
            if not self.folder.value.strip():
                raise ValueError("Name a folder to export to.")
            figure = self._figure_of(publishable(self.results))
            with warnings.catch_warnings(record=True) as caught:  # that a file of the user's was set aside
                warnings.simplefilter("always", UserWarning)
                folder = self.results.export(self.folder.value.strip())
                figure.export(folder, "view")
            done = f"Exported {len(self.results.rows):,} rows and this figure to {self.folder.value}."
            self._say(
                "".join(
                    line(each, "notice") for each in dict.fromkeys([done, *(str(w.message) for w in caught)])
                )
            )
        except Exception as error:
            self._say(failure(error))
