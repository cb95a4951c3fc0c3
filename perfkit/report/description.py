"""report.md: a comparison as the description of a pull request."""

import math
from collections.abc import Iterator, Sequence

from perfkit.cases import describe
from perfkit.compare import Comparison, Pair
from perfkit.compare.conditions import conditions
from perfkit.compare.display import further_failures, notes, origins
from perfkit.compare.matching import by_key, key, ran, single_and_half
from perfkit.compare.noise import THRESHOLD, Change
from perfkit.compare.pairs import half_against_single
from perfkit.plumbing.words import budgets, number, plural, ratio
from perfkit.report.markdown import Section, bullets, code, page, table, text
from perfkit.report.rerun import rerun
from perfkit.results import Row

_BAR = 10
_MOST_KERNELS, _MOST_NOTES = 12, 10
Lines = list[list[str]]


def description(comparison: Comparison) -> str:
    verdict, _, details = comparison.headline.partition(": ")
    opening = [f"## {text(comparison.subject)}", f"**{verdict}:** {text(details, 800)}"]
    opening += [f"> **Warning:** {text(each, 500)}" for each in comparison.warnings]
    opening += [f"> **Note:** {text(each, 500)}" for each in notes(comparison)[:_MOST_NOTES]]
    opening += [text(each, 700) for each in origins(comparison)]
    writer = _Tables(comparison)
    sections = [
        bullets("What fails", further_failures(comparison), "comparison.csv"),
        writer.weighted(),
        writer.times(gated=True),
        writer.yardsticks(),
        writer.accuracy(),
        writer.float16(),
        writer.environment(),
        writer.kernels(),
        writer.variants() if comparison.variants else writer.times(gated=False),
    ]
    closing = f"### To run it again\n\n{rerun(comparison)}" if comparison.after.rows else ""
    return page("\n\n".join(opening), sections, closing)


class _Tables:
    """Each method is one section. All list the cases in one order, the worst first."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.gated = [pair for pair in comparison.pairs if pair.gated]
        self.afters = [(pair, pair.after) for pair in self.gated if pair.after and ran(pair.after)]
        self.rows = by_key(comparison.after)
        self.rivals: dict[tuple[str, str], list[Row]] = {}
        for each, row in self.rows.items():
            self.rivals.setdefault(each[:2], []).append(row)
        self.several = len({comparison.variant_of(pair) for pair in self.gated}) > 1

    def name(self, row: Row, *, dtype: bool = True, variant: bool = True) -> str:
        parts = [text(row.label, 80) or code(describe(row.case), 160)]
        parts += [text(row.dtype, 30)] if dtype else []
        parts += [code(row.variant, 80)] if variant and self.several else []
        parts += [plural(row.calls, "call")] if row.calls else []
        return ", ".join(filter(None, parts))

    def weighted(self) -> Section:
        before, after = self.comparison.before, self.comparison.after

        def lines() -> Iterator[Lines]:
            # The earlier times are weighted by today's counts, so that both sums are of the same calls.
            olds = by_key(before)
            untimed = {"timings": {}, "status": "not recorded"}
            rows = [
                olds.get(each, row.model_copy(update=untimed)).model_copy(update={"calls": row.calls})
                for each, row in self.rows.items()
            ]
            earlier_us = after.model_copy(update={"rows": rows}).weighted.total_us
            sums = after.weighted
            peers = sums[sums.role == "peer"].dropna(subset="total_us").sort_values("total_us")
            best_peers = peers.groupby("dtype").variant.first()
            for line, old_us in zip(sums.itertuples(), earlier_us, strict=True):
                old_us = math.nan if before is after else old_us
                gain = old_us / line.total_us if line.status == "ok" and line.total_us else math.nan
                check = "ok" if line.status == "ok" else f"**{line.status}**"
                cells = [code(line.variant, 80), text(line.dtype, 80), f"{line.calls:,}", check, _us(old_us)]
                cells += [_us(line.total_us), *map(_ratio, (gain, line.speedup, line.vs_best_peer))]
                cells.append(code(best_peers.get(line.dtype, ""), 80))
                yield [[*cells, f"{line.share_of_limit:.0%}" if line.share_of_limit >= 0 else ""]]

        columns = [
            "variant",
            "dtype",
            ">calls",
            "check",
            ">before µs",
            ">total µs",
            ">vs before",
            ">vs baseline",
        ]
        return table(
            "Time, weighted by calls",
            [*columns, ">vs best peer", "best peer", ">share of the limit"],
            lines() if after.counted and any(row.timings for _, row in self.afters) else (),
            "results.csv",
            "Each case's time, times how often it is called, summed. A variant that lacks a case's time has no sum.",
        )

    def times(self, gated: bool) -> Section:
        def lines(pair: Pair) -> Iterator[list[str]]:
            row = pair.row
            names = [self.name(row, variant=False), code(describe(row.case), 160) if row.label else ""]
            names += [code(self.comparison.variant_of(pair), 80)] if self.several or not gated else []
            names = list(filter(None, names))
            shown = {phase: each for phase, each in pair.changes.items() if phase != "total"}
            shown = pair.changes if len(shown) != 1 else shown
            # The name is spread over the case's lines, to keep them low.
            names[len(shown) - 1 :] = ["<br>".join(names[len(shown) - 1 :])]
            for name, (phase, each) in zip([*names, "", ""], shown.items(), strict=False):
                verdict = f"**{each.verdict}**" if each.verdict in pair.faults else each.verdict
                times = [_us(each.before_us), _us(each.after_us)]
                yield [name, text(phase, 30), *times, _ratio(each.speedup), _time_bar(each), verdict]

        note = (
            "A bar shows time: █ on both sides, ░ saved, + added. "
            f"A pass is faster or slower when it moved by more than {THRESHOLD:.0%} and more than its noise."
        )
        pairs = [pair for pair in self.comparison.pairs if pair.gated == gated]
        if not any(pair.after and pair.after.timings for pair in pairs):
            pairs = []
        title = "Time, before and after" if gated else "Peers, before and after (they cannot fail the gate)"
        alone = not any(pair.before and pair.before.timings for pair in pairs)
        return table(
            "Time" if gated and alone else title,
            ["case", "pass", ">before µs", ">µs" if alone else ">after µs", ">speed-up", "time", "verdict"],
            (list(lines(pair)) for pair in pairs),
            "comparison.csv",
            note if gated and any(_time_bar(pair.changes["total"]) for pair in pairs) else "",
            folded=not gated,
        )

    def yardsticks(self) -> Section:
        def line(row: Row) -> list[str]:
            peers = [each for each in self.rivals[key(row)[:2]] if each.role == "peer" and each.timings]
            peer = min(
                (each for each in peers if each is not row), key=lambda each: each.total_us, default=None
            )
            peer_us = peer.total_us if peer else math.nan
            credited_us = row.total_us if row.status == "ok" and row.total_us else math.nan
            limit_us = sum(row.limit_us.values()) or math.nan
            share = limit_us / credited_us
            return [
                self.name(row),
                _marked(_us(row.total_us), row),
                _marked(code(peer.variant, 80), peer) if peer else "",
                _us(peer_us),
                _ratio(peer_us / credited_us),
                _us(limit_us),
                f"{_bar(share, '░')} {share:.0%}".replace(" ", "&nbsp;") if share >= 0 else "",
            ]

        lines = [line(row) for _, row in self.afters if row.timings]
        return table(
            "Against the best peer and the limit",
            ["case", ">total µs", "best peer", ">its µs", ">speed-up", ">limit µs", "share of the limit"],
            ([each] for each in lines if any(each[2:])),
            "results.csv",
            "The limit is the least time in which this GPU was measured to move the bytes and do the arithmetic."
            if self.comparison.after.limits
            else "No limit was measured.",
        )

    def accuracy(self) -> Section:
        def cells(row: Row | None) -> list[str]:
            if row is None:
                return ["", ""]
            errors = {name: error for name, error in row.errors.items() if not math.isnan(error)}
            worst = max(errors, key=errors.__getitem__, default=None)
            share = "" if row.error_over_budget is None else budgets(row.error_over_budget)
            return [share, f"{errors[worst]:.1e} ({text(worst, 40)})" if worst else ""]

        def line(pair: Pair, row: Row) -> list[str]:
            (old_share, old_error), (new_share, new_error) = cells(pair.before), cells(row)
            check: str = "less accurate" if "less accurate" in pair.faults else row.status
            check = check if row.tested else "nothing tested"
            check = check if check == "ok" else f"**{check}**"
            if pair.before and pair.before.status != row.status:
                check += f" (was {pair.before.status})"
            return [self.name(row), check, old_share, new_share, old_error, new_error]

        note = (
            "Outputs and gradients are checked against float64, and pass with up to 1 of their error budget."
        )
        if any(row.errors for _, row in self.afters):
            note += " Errors are relative, in the L2 norm."
        columns = [">budget used before", ">budget used after", "largest error before", "largest error after"]
        if not any(ran(pair.before) for pair, _ in self.afters):
            columns = [column.removesuffix(" after") for column in columns]
        lines = ([line(pair, row)] for pair, row in self.afters)
        return table("Accuracy", ["case", "check", *columns], lines, "results.json", note)

    def float16(self) -> Section:
        def lines() -> Iterator[Lines]:
            for _, row in self.afters:
                each = row.dtype == "float16" and half_against_single(*single_and_half(self.rows, row))
                if each:
                    gain_us = each.before_us - each.after_us
                    verdict = (
                        "within noise"
                        if abs(gain_us) <= each.noise_us
                        else "faster"
                        if gain_us > 0
                        else "**slower**"
                    )
                    times = [_us(each.before_us), _us(each.after_us), _ratio(each.speedup)]
                    yield [[self.name(row, dtype=False), *times, _time_bar(each), verdict]]

        return table(
            "float16 against float32",
            ["case", ">float32 µs", ">float16 µs", ">speed-up", "time", "float16 is"],
            sorted(lines(), key=lambda item: item[0][-1] == "faster"),
            "results.csv",
        )

    def kernels(self) -> Section:
        def lines(pair: Pair) -> Lines:
            found: Lines = []
            if not ran(pair.after):
                return found
            for side, row in (("before", pair.before), ("after", pair.after)):
                for phase, timing in row.timings.items() if row else ():
                    where = f"{side}, {text(phase, 30)}"
                    for each in timing.kernels[:_MOST_KERNELS]:
                        found.append(
                            [
                                "",
                                where,
                                code(each.short_name, 80) or code(each.name, 80),
                                f"{each.calls:g}",
                                _us(each.device_us),
                            ]
                        )
                    if more := timing.kernels[_MOST_KERNELS:]:
                        rest_us = sum(each.device_us for each in more)
                        found.append(["", where, f"{len(more):,} more, in results.json", "", _us(rest_us)])
            if found:
                found[0][0] = self.name(pair.row)
            return found

        columns = ["case", "pass", "kernel, copy or memset", ">calls", ">µs"]
        return table(
            "Kernel lists", columns, filter(None, map(lines, self.gated)), "results.json", folded=True
        )

    def variants(self) -> Section:
        def lines(rows: Sequence[Row]) -> Iterator[list[str]]:
            for row in rows:
                passes = [
                    row.timings[phase].device_us if phase in row.timings else math.nan
                    for phase in ("forward", "backward")
                ]
                name = self.name(row, variant=False) if row is rows[0] else ""
                yield [name, code(row.variant, 80), row.status, *map(_us, [*passes, row.total_us])]

        points = dict.fromkeys(key(row)[:2] for _, row in self.afters)
        groups = [[row for row in self.rivals[point] if row.status != "not recorded"] for point in points]
        return table(
            "Every variant and peer",
            ["case", "variant", "check", ">forward µs", ">backward µs", ">total µs"],
            (list(lines(rows)) for rows in groups) if any(rows[1:] for rows in groups) else (),
            "results.csv",
            folded=True,
        )

    def environment(self) -> Section:
        before, after = self.comparison.before, self.comparison.after
        old, new = conditions(before), conditions(after)
        if before is after:
            lines = [[text(name), text(value)] for name, value in new.items()]
            return table(
                "Environment", ["what", "value"], ([line] for line in lines), "results.json", folded=True
            )
        differing = list(self.comparison.differences.what)
        lines = [
            [
                f"**{text(name)}**" if name in differing else text(name),
                text(old.get(name, "")),
                text(new.get(name, "")),
            ]
            for name in dict.fromkeys([*differing, *new])
        ]
        title = f"Environment: {plural(len(differing), 'difference')}"
        return table(
            title, ["what", "before", "after"], ([line] for line in lines), "results.json", folded=True
        )


def _marked(cell: str, row: Row) -> str:
    return cell if row.status == "ok" else f"{cell} (**{row.status}**)"


def _us(value: float) -> str:
    return number(value) if math.isfinite(value) else ""


def _ratio(value: float) -> str:
    return ratio(value) if math.isfinite(value) else ""


def _time_bar(change: Change) -> str:
    if math.isnan(change.noise_us) or not (longer_us := max(change.before_us, change.after_us)):
        return ""
    rest = "+" if change.after_us > change.before_us else "░"
    share = min(change.before_us, change.after_us) / longer_us
    return _bar(min(share, 1 - 1 / _BAR) if change.verdict in ("slower", "faster") else share, rest)


def _bar(share: float, rest: str) -> str:
    return f"`{('█' * round(_BAR * min(share, 1))).ljust(_BAR, rest)}`"
