"""Write a comparison as the description of a pull request, which an export saves as report.md."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from perfkit.cases import describe
from perfkit.compare import Comparison, Pair, costs
from perfkit.compare.conditions import conditions
from perfkit.compare.display import further_failures, notes, provenance_lines
from perfkit.compare.matching import by_key, float32_and_float16, ran
from perfkit.compare.noise import THRESHOLD, Change
from perfkit.compare.pairs import float16_change
from perfkit.plumbing.words import budgets, number, plural
from perfkit.report.markdown import Line, Section, bullets, code, page, table, text
from perfkit.report.rerun import rerun
from perfkit.report.why import Why, why_section
from perfkit.results import Results, Row
from perfkit.results.limit import for_reading, limit_caveats
from perfkit.results.rows import RowKey, status_labels

_BAR_WIDTH = 10
_MOST_KERNELS, _MOST_NOTES = 12, 10
_COSTS_NOTE = (
    "Speed-ups are in GPU time. Wall time runs from the call until the GPU is idle, and is much noisier. "
    "Peak memory is the most that a pass added to torch's GPU memory. Bold marks the pass in which either grew most."
)


def description(comparison: Comparison, why: Why | None = None) -> str:
    """Return the Markdown: the verdict, the tables behind it, and how to measure again."""
    verdict, _, details = comparison.headline.partition(": ")
    opening = [f"## {text(comparison.subject)}", f"**{verdict}:** {text(details, 800)}"]
    opening += [f"> **Warning:** {text(warning, 500)}" for warning in comparison.warnings]
    opening += [f"> **Note:** {text(note, 500)}" for note in notes(comparison)[:_MOST_NOTES]]
    opening += [text(line, 700) for line in provenance_lines(comparison)]
    tables = Tables(comparison)
    sections = [
        bullets("What fails", further_failures(comparison), "comparison.csv"),
        tables.weighted(),
        tables.times(gated=True),
        why_section(why) if why else None,
        tables.peer_and_limit(),
        tables.accuracy(),
        tables.throughput(),
        tables.float16(),
        tables.environment(),
        tables.kernels(),
        tables.variants() if comparison.variants else tables.times(gated=False),
    ]
    closing = f"### To run it again\n\n{rerun(comparison)}" if comparison.after.rows else ""
    return page("\n\n".join(opening), filter(None, sections), closing)


class Tables:
    """Each method returns one section, or None if it would be empty. All list the worst case first."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.before, self.after = comparison, comparison.before, comparison.after
        self.pairs = [pair for pair in comparison.pairs if pair.gated]
        self.ran = [pair for pair in self.pairs if ran(pair.after)]
        self.several_variants = len({comparison.variant_of(pair) for pair in self.pairs}) > 1

    @functools.cached_property
    def _after_lines(self) -> dict[tuple[RowKey, str], Any]:
        return _lines_by_phase(self.after)

    def _name(self, row: Row, *, dtype: bool = True, variant: bool = True) -> str:
        parts = [
            text(row.label, 80) or code(describe(row.case), 160),
            text(row.dtype, 30) if dtype else "",
            code(row.variant, 80) if variant and self.several_variants else "",
            plural(row.calls, "call") if row.calls else "",
        ]
        return ", ".join(filter(None, parts))

    def weighted(self) -> Section | None:
        if not (self.after.counted and any(pair.row.timings for pair in self.ran)):
            return None
        # The earlier times are weighted by the later counts, so that both sums are of the same calls.
        old_rows = {} if self.before is self.after else by_key(self.before)
        reweighted = [
            row.model_copy(update={"timings": old_rows[key].timings if key in old_rows else {}})
            for key, row in by_key(self.after).items()
        ]
        sums = for_reading(self.after.weighted, self.after.limits is not None)
        sums["before_us"] = self.after.model_copy(update={"rows": reweighted}).weighted.total_us
        sums["vs_before"] = sums.before_us / sums.total_us.where((sums.status == "ok") & (sums.total_us > 0))
        peers = sums[sums.role == "peer"].dropna(subset="total_us").sort_values("total_us")
        best_peers = peers.groupby("dtype").variant.first()
        sums["best_peer"] = [code(best_peers.get(dtype, ""), 80) for dtype in sums["dtype"]]
        sums["variant"] = [code(name, 80) for name in sums.variant]
        sums["dtype"] = [text(dtype, 80) for dtype in sums["dtype"]]
        sums["calls"] = sums.calls.map("{:,}".format)
        sums["check"] = status_labels(sums).map(_bold_unless_ok)
        columns = ["variant", "dtype", "calls", "check", "before_us", "total_us", "vs_before", "speedup"]
        columns += ["vs_best_peer", "best_peer", "share_of_limit"]
        note = "Each case's time, times how often it is called, summed. A variant that lacks a case's time has no sum."
        lines = sums[columns].to_numpy().tolist()
        return table("Time, weighted by calls", columns, ([line] for line in lines), "results.csv", note)

    def times(self, gated: bool) -> Section | None:
        def lines(pair: Pair) -> Iterator[Line]:
            names = [self._name(pair.row, variant=False)]
            if pair.row.label and (sizes := code(describe(pair.row.case), 160)):
                names.append(sizes)
            if self.several_variants or not gated:
                names.append(code(self.comparison.variant_of(pair), 80))
            passes = {phase: change for phase, change in pair.changes.items() if phase != "total"}
            shown = passes if len(passes) == 1 else pair.changes
            # The parts of the name are spread over the case's lines, so that no line grows tall.
            names[len(shown) - 1 :] = ["<br>".join(names[len(shown) - 1 :])]
            for name, (phase, change) in zip([*names, "", ""], shown.items(), strict=False):
                verdict = pair.shown(change.verdict)
                verdict = f"**{verdict}**" if change.verdict in pair.faults else verdict
                yield [name, text(phase, 30), *_change_cells(change), verdict, *_cost_cells(pair, phase)]

        pairs = [pair for pair in self.comparison.pairs if pair.gated == gated]
        if not any(pair.after and pair.after.timings for pair in pairs):
            return None
        timed_before = any(pair.before and pair.before.timings for pair in pairs)
        title, note = "Time, before and after" if timed_before else "Time", ""
        if not gated:
            title = "Peers, before and after (they cannot fail the regression check)"
        elif any(_time_bar(pair.changes["total"]) for pair in pairs):
            note = (
                "A bar shows time: █ on both sides, ░ saved, + added. "
                f"A pass is faster or slower when it moved by more than {THRESHOLD:.0%} and more than its noise."
            )
        if gated and any(costs.peak_bytes(pair.after, "total") is not None for pair in pairs):
            note = f"{note} {_COSTS_NOTE}".strip()
        after_column = "after_us" if timed_before else "device_us"
        columns = [
            "case",
            "pass",
            "before_us",
            after_column,
            "gain",
            "time",
            "verdict",
            "wall_us",
            "peak_mib",
        ]
        return table(title, columns, map(lines, pairs), "comparison.csv", note, folded=not gated)

    def peer_and_limit(self) -> Section | None:
        """The numbers come from `Results.summary`, as a figure's title does, so both name the same best peer."""
        rows = {row.key(): row for row in self.after.rows}
        summaries: dict[RowKey, Any] = {}
        for variant in {pair.row.variant for pair in self.ran}:
            keys = [key for key in rows if key.variant == variant]
            summaries.update(zip(keys, self.after.summary(variant).itertuples(), strict=True))

        def lines(row: Row) -> Iterator[Line]:
            summary = summaries[row.key()]
            peer = rows.get(row.key()._replace(variant=summary.best_peer))
            share = _share_cell(self._after_lines[row.key(), "total"].share_of_limit)
            if row.timings and (peer or share or summary.limit_us > 0):
                yield [
                    self._name(row),
                    _with_status(number(row.total_us), row),
                    _with_status(code(peer.variant, 80), peer) if peer else "",
                    summary.peer_us,
                    summary.vs_best_peer,
                    summary.limit_us,
                    share,
                ]

        note = "The limit is the least time in which this GPU was measured to move the bytes and do the arithmetic."
        caveats = limit_caveats(self.after.rows, self.after.limits is not None)
        return table(
            "Against the best peer and the limit",
            ["case", "total_us", "best_peer", "its_us", "gain", "limit_us", "share_of_limit"],
            (lines(pair.row) for pair in self.ran),
            "results.csv",
            " ".join(
                [
                    note if self.after.limits else "No limit was measured.",
                    *(text(words, 400) for words in caveats),
                ]
            ),
        )

    def throughput(self) -> Section | None:
        def lines(pair: Pair) -> Iterator[Line]:
            case = self._name(pair.row)
            for phase in pair.row.timings:
                line = self._after_lines[pair.row.key(), phase]
                if line.gb_per_s > 0 or line.tflop_per_s > 0:
                    yield [case, text(phase, 30), line.gb_per_s, line.tflop_per_s]
                    case = ""

        note = "The rates are of the least work that the op needs, and not of all that a kernel does."
        columns = ["case", "pass", "gb_per_s", "tflop_per_s"]
        return table("Throughput", columns, map(lines, self.ran), "results.csv", note)

    def accuracy(self) -> Section | None:
        def lines(pair: Pair) -> Iterator[Line]:
            old, new = pair.before, pair.row
            check: str = "less accurate" if "less accurate" in pair.faults else new.shown_status
            check = _bold_unless_ok(check if new.tested or check == "unchecked" else "nothing tested")
            if new.checked_case is not None:
                check += f" on a smaller case, {code(describe(new.checked_case), 160)}"
            if new.weaker:
                check += ", by a weaker check"
            if old and old.status != new.status:
                check += " (did not compile before)" if old.compile_error else f" (was {old.status})"
            yield [self._name(new), check, *map(_budget_used, (old, new)), *map(_largest_error, (old, new))]

        note = (
            "Outputs and gradients are checked against float64, and pass with up to 1 of their error budget."
        )
        if weaker := next((pair.row.weaker for pair in self.ran if pair.row.weaker), None):
            note = f"Outputs and gradients pass with up to 1 of their error budget. {text(weaker, 500)}"
        if all(pair.row.status == "unchecked" for pair in self.ran):
            note = "No output or gradient was checked."
        if any(pair.row.errors for pair in self.ran):
            note += " Errors are relative, in the L2 norm."
        columns = ["budget used before", "budget used after", "largest error before", "largest error after"]
        if not any(ran(pair.before) for pair in self.ran):
            columns = [column.removesuffix(" after") for column in columns]
        return table("Accuracy", ["case", "check", *columns], map(lines, self.ran), "results.json", note)

    def float16(self) -> Section | None:
        rows, lines = by_key(self.after), []
        for row in (pair.row for pair in self.ran if pair.row.dtype == "float16"):
            if change := float16_change(*float32_and_float16(rows, row)):
                verdict = "faster" if change.after_us < change.before_us else "**slower**"
                if abs(change.before_us - change.after_us) <= change.noise_us:
                    verdict = "within noise"
                lines.append([self._name(row, dtype=False), *_change_cells(change), verdict])
        lines.sort(key=lambda line: line[-1] == "faster")
        columns = ["case", "float32_us", "float16_us", "gain", "time", "float16 is"]
        return table("float16 against float32", columns, ([line] for line in lines), "results.csv")

    def kernels(self) -> Section | None:
        def lines(pair: Pair) -> Iterator[Line]:
            case = self._name(pair.row)
            for side, row in (("before", pair.before), ("after", pair.after)):
                for phase, timing in row.timings.items() if row else ():
                    where = f"{side}, {text(phase, 30)}"
                    for kernel in timing.kernels[:_MOST_KERNELS]:
                        name = code(kernel.short_name, 80) or code(kernel.name, 80)
                        yield [case, where, name, kernel.calls, kernel.device_us]
                        case = ""
                    if others := timing.kernels[_MOST_KERNELS:]:
                        others_us = sum(kernel.device_us for kernel in others)
                        yield ["", where, f"{len(others):,} more, in results.json", "", others_us]

        columns = ["case", "pass", "kernel, copy or memset", "calls", "device_us"]
        return table("Kernel lists", columns, map(lines, self.ran), "results.json", folded=True)

    def variants(self) -> Section | None:
        def lines(rows: list[Row]) -> Iterator[Line]:
            for row in rows:
                case = self._name(row, variant=False) if row is rows[0] else ""
                times_us = {phase: timing.device_us for phase, timing in row.timings.items()}
                forward_us, backward_us = times_us.get("forward"), times_us.get("backward")
                yield [case, code(row.variant, 80), _with_caveat(row), forward_us, backward_us, row.total_us]

        by_point = defaultdict(list)
        for row in self.after.rows:
            if row.status != "not recorded":
                by_point[row.key().point].append(row)
        groups = [by_point[point] for point in dict.fromkeys(pair.row.key().point for pair in self.ran)]
        if all(len(rows) == 1 for rows in groups):
            return None
        columns = ["case", "variant", "check", "forward_us", "backward_us", "total_us"]
        return table("Every variant and peer", columns, map(lines, groups), "results.csv", folded=True)

    def environment(self) -> Section | None:
        title, sides = "Environment", {"value": conditions(self.after)}
        differing = list(self.comparison.differences.what)
        if self.before is not self.after:
            title += f": {plural(len(differing), 'difference')}"
            sides = {"before": conditions(self.before), "after": conditions(self.after)}

        def lines(name: str) -> Iterator[Line]:
            what = f"**{text(name)}**" if name in differing else text(name)
            yield [what, *(text(side.get(name, "")) for side in sides.values())]

        names = dict.fromkeys([*differing, *conditions(self.after)])
        return table(title, ["what", *sides], map(lines, names), "results.json", folded=True)


def _lines_by_phase(results: Results) -> dict[tuple[RowKey, str], Any]:
    keys = [(row.key(), phase) for row in results.rows for phase in (*row.timings, "total")]
    return dict(zip(keys, for_reading(results.df, results.limits is not None).itertuples(), strict=True))


def _share_cell(share: float | str) -> str:
    if isinstance(share, str):  # the reason that there is none
        return share
    return f"{_bar(share, '░')}&nbsp;{share:.0%}" if share > 0 else ""


def _bold_unless_ok(status: str) -> str:
    return status if status == "ok" else f"**{status}**"


def _with_caveat(row: Row) -> str:
    return f"{row.shown_status} ({row.caveat})" if row.caveat else row.shown_status


def _with_status(cell: str, row: Row) -> str:
    return cell if row.status == "ok" else f"{cell} (**{row.status}**)"


def _budget_used(row: Row | None) -> str:
    return budgets(row.error_over_budget) if row and row.error_over_budget is not None else ""


def _largest_error(row: Row | None) -> str:
    errors = {name: error for name, error in row.errors.items() if not math.isnan(error)} if row else {}
    worst = max(errors, key=errors.__getitem__, default=None)
    return f"{errors[worst]:.1e} ({text(worst, 40)})" if worst else ""


def _change_cells(change: Change) -> Line:
    return [change.before_us, change.after_us, change.speedup, _time_bar(change)]


def _cost_cells(pair: Pair, phase: str) -> Line:
    """Return a pass's wall time and peak memory, each as "before → after". On a CPU there is neither to add."""
    rows = [row for row in (pair.before, pair.after) if row and row.timings]
    if all(timing.method == "wall" for row in rows for timing in row.timings.values()):
        return ["", ""]
    cells: Line = []
    for cost, read, unit in (("wall", costs.wall_us, 1), ("memory", costs.peak_bytes, 2**20)):
        values = (read(row, phase) for row in rows)
        words = "&nbsp;→&nbsp;".join(
            "none" if value is None else number(value / unit) if value else "0" for value in values
        )
        grew = cost in pair.growth and pair.growth[cost].phase == phase
        cells.append(f"**{words}**" if grew else words)
    return cells


def _time_bar(change: Change) -> str:
    if math.isnan(change.noise_us) or not (longer_us := max(change.before_us, change.after_us)):
        return ""
    share = min(change.before_us, change.after_us) / longer_us
    if change.verdict in ("slower", "faster"):  # so that a real change is never rounded to a full bar
        share = min(share, 1 - 1 / _BAR_WIDTH)
    return _bar(share, "+" if change.after_us > change.before_us else "░")


def _bar(share: float, padding: str) -> str:
    return f"`{('█' * round(_BAR_WIDTH * min(share, 1))).ljust(_BAR_WIDTH, padding)}`"
