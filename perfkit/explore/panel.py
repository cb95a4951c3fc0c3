"""The panel: a form, the sweep that it asks for, and a figure of the results so far."""

import contextlib
import dataclasses
import itertools
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence

import ipywidgets as widgets
import torch

from perfkit.cases import Case, describe
from perfkit.explore.colab import in_colab
from perfkit.explore.controls import button, row, show, text
from perfkit.explore.driver import Driver
from perfkit.explore.form import Form
from perfkit.explore.messages import failure, line, results_status
from perfkit.explore.output import Output
from perfkit.explore.presets import Request
from perfkit.explore.views import Views
from perfkit.explore.why import of_phase, why_words
from perfkit.kernel import emulate
from perfkit.kernel.emulator import current as current_emulator
from perfkit.op import Op
from perfkit.plumbing.words import plural
from perfkit.report.folder import holds_export
from perfkit.report.style import Plot
from perfkit.results import Results
from perfkit.results.private import publishable
from perfkit.sweep import Sweep, no_gpu, plan
from perfkit.sweep.engine import Known

# While a sweep runs, a figure is left up for this many times as long as it took to draw.
_REST_PER_DRAW = 15


@dataclasses.dataclass(eq=False)
class _Run:
    asked: bool  # by a button
    dragged: bool  # by the slider


def explore(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    variants: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
) -> "Explorer":
    """Return a panel that checks and times `op` on a case, or over a range of one or two of its sizes.

    `cases` are the presets, by default the Op's, and the first is run at once. `variants` are those that are
    switched on at the start. With no GPU the panel browses the Op's recorded results, and checks any other CUDA
    code in the emulator, beside them; `device="cpu"` measures on the CPU all the same. A panel that is opened inside
    `emulate()` keeps those settings. `isolate` and `timeout_s` are as in `sweep`, and have controls in the panel.
    """
    return Explorer(op, cases, variants, device, isolate, timeout_s)


class Explorer:
    """`results` holds the rows of the latest sweep, as far as it got, and `figure` is what is shown of them.

    The "why" view shows `explained` instead: the baseline's and the subject's rows on one case.
    """

    figure: Plot

    def __init__(
        self,
        op: Op,
        cases: Sequence[Case] | None,
        variants: Sequence[str] | None,
        device: torch.device | str | None = None,
        isolate: bool = False,
        timeout_s: float | None = None,
    ) -> None:
        self._sweep = start = plan(
            op, cases, variants=variants, device=device, isolate=isolate, timeout_s=timeout_s, mixed=True
        )
        if not start.points:
            raise ValueError(f"{op.name} has no cases to make controls from. Pass at least one.")
        # A GPU is named by its index, because the worker thread has its own current device.
        self._op, self._device = op, start.device if start.device.type == "cuda" else device
        self._driver, self._emulator = Driver(), current_emulator()
        self._known: Known = {}
        self._runs: list[_Run] = []  # those that have not ended, the latest last
        self._export_status = self._notice = self._results_status = ""  # as HTML, in the order shown
        self._next_draw = 0.0

        self.form = Form(start, lambda dragged: self._start(asked=False, dragged=dragged))
        self.preset, self.fields, self.dtype = self.form.preset, self.form.fields, self.form.dtype
        self.isolate, self.slider = self.form.isolate, self.form.drag.slider
        self.views = Views(op.variants, self._on_view)
        self.run, self.cancel = button("Run", button_style="primary"), button("Cancel", disabled=True)
        show(self.cancel, not in_colab())  # where a click is not heard until the sweep has ended
        self.again = button("Measure again", tooltip="Forget what was measured, and run")
        self.progress, self.count = widgets.IntProgress(layout={"width": "9em"}), widgets.Label()
        self._offered_folder = _unused_folder(op.name)
        self.folder = text("", 13, value=self._offered_folder, tooltip="A folder")
        self.export = button("Export", tooltip="Write report.md, the figures, a CSV and results.json")
        self.status, self.findings = widgets.HTML(), widgets.HTML()
        actions = [self.run, self.cancel, self.again, self.progress, self.count]
        rows = [
            *self.form.rows,
            row("", *actions, self.folder.add_class("pk-right"), self.export).add_class("pk-rule"),
            self.status,
            widgets.VBox([*self.views.rows, self.findings]).add_class("pk-rule"),
        ]
        self._output = Output(rows, self._redraw)
        self.panel = self._output.panel
        self.run.on_click(lambda _: self._start(asked=True))
        self.cancel.on_click(lambda _: self._sweep.cancel())
        self.again.on_click(self._on_again)
        self.export.on_click(lambda _: self._driver.call(self._export))

        self._shown = self.form.read()
        self._sweep = self._plan(self._shown)
        self.results: Results = self._sweep.results()
        self.explained: Results | None = None
        self._in_view = self.results  # one of those two
        # Blocking, so that "Run All" leaves a figure in the notebook.
        for _ in self._steps(self._sweep, self._shown):
            pass

    def __repr__(self) -> str:
        return repr(self.results)

    @property
    def running(self) -> bool:
        return bool(self._runs)

    def _ipython_display_(self) -> None:
        self._output.display(self.figure)

    def _plan_why(self, request: Request) -> Sweep:
        """Plan to explain the case that is on screen, or a small one if the emulator cannot take that."""
        request = self.views.to_explain(request)
        sweep = self._plan(request, explain=True)
        if sweep.too_large:
            case, dtype = sweep.points[0]
            small = no_gpu.stand_in(self._op, case, dtype)
            sweep = self._plan(dataclasses.replace(request, case=small), explain=True)
            sweep.notes.append(
                f"{describe(case)} is too large for the emulator, so a small case stands in, whose findings may differ."
            )
        return sweep

    def _plan(self, request: Request, explain: bool = False) -> Sweep:
        # The sweep keeps the emulator's settings, and applies them only while it runs a row.
        with emulate(**dataclasses.asdict(self._emulator)) if self._emulator else contextlib.nullcontext():
            return plan(
                self._op,
                request.cases,
                dtypes=request.dtypes,
                variants=request.variants,
                cache=request.cache or "cold",
                device=self._device,
                isolate=self.form.isolate.value,
                timeout_s=self.form.timeout_s(),
                explain=explain,
                known=self._known,
                stand_ins=False,  # the rows are always of the case that the form shows
                mixed=True,
            )

    def _on_view(self) -> None:
        """The "why" view has a sweep of its own. Going back to another finds its rows among the known ones."""
        if self.views.explaining or self._sweep.job.explain:
            self._start(asked=False)
        else:
            self._redraw()

    def _on_again(self, _: object) -> None:
        self._known = {}
        self._start(asked=True)

    def _start(self, asked: bool, dragged: bool = False) -> None:
        """Run what the form says. If no button `asked` for it, run only when at most one case is left to measure."""
        self._export_status, run = "", _Run(asked, dragged)
        self._runs.append(run)
        if asked:
            self._sweep.cancel()
        self._driver.drive(self._run(run))

    def _run(self, run: _Run) -> Iterator[None]:
        """Plan the sweep and run it. Planning is a step too, or it could see another panel's emulator settings."""
        try:
            # A drag lets the size before it finish, or nothing would be drawn until the slider stood still.
            while (
                run.dragged and run is self._runs[-1] and self._runs[0] is not run and self._runs[0].dragged
            ):
                yield
            if not run.asked and run is not self._runs[-1]:
                return
            request = self.form.read()
            sweep = self._plan_why(request) if self.views.explaining else self._plan(request)
            missing, notice = sweep.to_measure(), ""
            if not run.asked and len(missing) > (1 if request.axes else len(request.dtypes)):
                rows = f"{sum(map(len, missing.values())):,} of the {len(sweep):,} rows"
                verb = "check" if sweep.emulated else "measure"
                notice = line(f"Press Run to {verb} {rows} of this {request}.", "notice")
                if not self._sweep.job.explain:
                    self._say(notice)
                    return
                sweep.cancel()  # so that it only puts its known rows in the place of those that were explained
            superseded, self._sweep = self._sweep, sweep
            superseded.cancel()
            self._say(notice)
            yield from self._steps(sweep, request)
        except Exception as error:  # Jupyter does not show an exception from a widget's callback
            self._say(failure(error))
        finally:
            self._runs.remove(run)

    def _steps(self, sweep: Sweep, request: Request) -> Iterator[None]:
        """Run `sweep`, and yield after each new row. Once a newer sweep has started, change nothing in the panel."""
        known, notice, done = sweep.at_hand(), "", 0
        try:
            self.form.adapt_to(sweep)
            if not sweep.job.explain:
                self.views.untimed = sweep.unrecorded.names if sweep.unrecorded else []
            self.again.disabled = sweep.recorded is not None and not sweep.unrecorded
            self.progress.max, self._next_draw, self.cancel.disabled = len(sweep), 0.0, False
            warm = sweep.cache == "warm" and sweep.device.type == "cuda"
            self._count(known, "starting (20 s at first)…" if warm else "starting…")
            yield
            for done, _ in enumerate(sweep.steps(), 1):
                if sweep is not self._sweep:
                    return
                if known <= done < len(sweep):  # the rows that were measured before come first, and at once
                    self._take(sweep, request)
                    self._count(done, "running…")
                    if time.monotonic() >= self._next_draw:
                        self._draw()
                    yield
            if sweep is self._sweep:
                self._take(sweep, request)
                if done < len(sweep):
                    kept = f"after {done:,} of {len(sweep):,} rows, which are kept"
                    cancelled = (
                        f"Cancelled {kept if done else 'before the first row'}. Run goes on from there."
                    )
                    self._results_status = line(cancelled, "notice") + self._results_status
        except Exception as error:
            notice = failure(error)
        if sweep is self._sweep:
            self._count(done, "")
            self._say(notice or None)
            self._draw()
            self.cancel.disabled = True

    def _take(self, sweep: Sweep, request: Request) -> None:
        self._shown = request
        self._keep(sweep.results(), sweep.job.explain)
        self._results_status, self._export_status = results_status(self._in_view), ""
        self._say()

    def _keep(self, results: Results, explained: bool) -> None:
        """Put `results` in view, with the chosen subject and baseline."""
        self._in_view = self.views.adapt_to(results, self._shown)
        if explained:
            self.explained = self._in_view
        else:
            self.results = self._in_view

    def _count(self, done: int, state: str) -> None:
        self.progress.value, self.count.value = done, f"{done:,} / {self.progress.max:,} {state}".strip()

    def _say(self, notice: str | None = None) -> None:
        """Update the status text. A notice stays until the next one replaces it."""
        if notice is not None:
            self._notice = notice
        self.status.value = self._export_status + self._notice + self._results_status

    def _redraw(self) -> None:
        self._driver.call(self._draw)

    def _draw(self) -> None:
        began, self._export_status = time.monotonic(), ""
        try:
            self._keep(self._in_view, self._in_view is self.explained)
            figure = self.views.draw(self._in_view, self._shown)
            self._output.update(figure)
            show(self.findings, self.views.explaining)
            self.findings.value = (
                why_words(self._in_view, self.views.phase.value) if self.views.explaining else ""
            )
            self.figure = figure  # only now, since two threads cannot render one figure
            self._say()
        except Exception as error:
            self._say(failure(error))
        self._next_draw = time.monotonic() + _REST_PER_DRAW * (time.monotonic() - began)

    def _export(self) -> None:
        try:
            self._require_exportable()
            folder = self.folder.value.strip()
            if is_offered := folder == self._offered_folder:
                folder = _unused_folder(self._op.name)  # another panel may have taken it since
            replaces = holds_export(folder, "report")
            if self.running:  # the figure may lag behind the rows
                self._draw()
            figure = self.views.draw(publishable(self._in_view), self._shown)
            results = (
                of_phase(self._in_view, self.views.phase.value) if self.views.explaining else self._in_view
            )
            with warnings.catch_warnings(record=True) as caught:  # they say if a user's file was renamed
                warnings.simplefilter("always", UserWarning)
                figure.export(results.export(folder), "view")
            what = plural(len(self._in_view.rows), "row")
            if self._in_view.unfinished:
                what += " of an unfinished sweep"
            notices = [f"Exported {what} and this figure to {folder}."]
            if replaces:
                notices.append("It takes the place of the report that an earlier export left there.")
            if is_offered:
                self.folder.value = self._offered_folder = _unused_folder(self._op.name)
            notices += dict.fromkeys(str(warning.message) for warning in caught)
            self._export_status = "".join(line(notice, "notice") for notice in notices)
        except Exception as error:
            self._export_status = failure(error)
        self._say()

    def _require_exportable(self) -> None:
        if not self.folder.value.strip():
            raise ValueError("Name a folder to export to.")
        try:
            request = self.form.read()
        except ValueError:
            raise ValueError(
                "Nothing was exported, because the form has an error and the figure is of earlier settings."
            ) from None
        # They are compared as text, because == does not work on a case that holds NaN or a tensor.
        if repr(request) != repr(self._shown) or not self._in_view.rows:
            raise ValueError("Nothing was exported, because these settings have not been run yet.")


def _unused_folder(op_name: str) -> str:
    """Return the first free name such as "lerp-explorer-1", so that an export there replaces nothing."""
    stem = re.sub(r"\W+", "-", f"{op_name} explorer").strip("-")
    return next(name for number in itertools.count(1) if not os.path.lexists(name := f"{stem}-{number}"))
