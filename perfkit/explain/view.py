"""How an explanation prints."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from perfkit.explain import metrics as m
from perfkit.explain.diagnosis import remark
from perfkit.explain.finding import Finding
from perfkit.explain.tables import main_stalls
from perfkit.plumbing.display import Table, View
from perfkit.plumbing.tables import with_literal_headings
from perfkit.plumbing.words import cell, clipped, first_few, number, plural

if TYPE_CHECKING:
    from perfkit.explain.result import Explanation

_MOST_ROWS, _MOST_FINDINGS = 8, 5
_LEAST_IDLE = 0.01  # the share of idle lanes that is worth a mention
_UNSEEN = {
    "launches": "Without counters, uncoalesced accesses, bank conflicts, divergence and atomics cannot be seen.",
    "emulator": "The emulator counts the source as it is written, before a compiler merges any loads. It cannot see "
    "occupancy, local memory, caches or the host, nor what any of this costs.",
}


def view(explanation: "Explanation") -> View:
    findings, table = explanation.findings, explanation.df
    notes = [str(finding) for finding in findings[:_MOST_FINDINGS]]
    if more := len(findings[_MOST_FINDINGS:]):
        notes.append(f"{more} more are in .findings.")
    if not findings and explanation.kernels and explanation.capacity:
        slowest = max(explanation.kernels, key=lambda kernel: kernel.device_us)
        notes += filter(None, [remark(slowest, explanation.capacity)])
    notes += explanation.notes
    notes += [f"Warning: {warning}" for warning in explanation.timing.warnings] if explanation.timing else []
    if table.empty:
        return View(_nothing(explanation), notes, provenance=[explanation.provenance])

    body = [_lines(table) if explanation.emulated else _kernels(explanation, table)]
    if asked := [name for name in explanation.asked if name in explanation.counters.index]:
        values = explanation.counters.loc[asked].T.map(
            lambda value: f"{value:,.6g}" if value < 1e6 else f"{value:,.0f}"
        )
        body.append(Table(with_literal_headings(values.rename_axis("kernel").reset_index()[:_MOST_ROWS])))
    names = dict.fromkeys(name for finding in findings[:_MOST_FINDINGS] for name in finding.metrics)
    basis = f"The findings rest on {', '.join(names)}." if names else _UNSEEN.get(explanation.level, "")
    return View(_headline(explanation, findings, table), notes, body, [basis, explanation.provenance])


def _nothing(explanation: "Explanation") -> str:
    if explanation.level == "emulator":
        return "Nothing was explained: the call launched no pk.Kernel, and only those can be counted without a GPU."
    if explanation.timing and explanation.trace and explanation.trace.launches:
        return f"{number(explanation.timing.device_us)} µs on the GPU, in copies or memsets, which have no counters."
    if explanation.timing and not explanation.trace:
        took = f"{number(explanation.timing.device_us)} µs"
        return f"Nothing was explained: the call takes {took}, but CUPTI gave no trace of its kernels."
    return "Nothing was explained: the call launched nothing on the GPU."


def _headline(explanation: "Explanation", findings: list[Finding], table: pd.DataFrame) -> str:
    kinds = dict.fromkeys(finding.kind for finding in findings)
    none = "No findings" if explanation.level == "counters" else "No findings at this level"
    found = f"Found: {', '.join(kinds)}" if kinds else none
    if explanation.timing is None:
        counted = f"{plural(table.name.nunique(), 'kernel')} counted in the emulator. {found}."
        return counted if kinds else f"{counted} {_slight_waste(table)}".strip()
    slowest = table.loc[table.device_us.idxmax()]
    bound = ""
    if isinstance(slowest.get("bound"), str):
        bound = f", {'' if len(table) == 1 else 'and its slowest kernel is '}bound by {slowest.bound}"
    return f"{number(explanation.timing.device_us)} µs on the GPU{bound}. {found}."


def _slight_waste(table: pd.DataFrame) -> str:
    """Return a sentence on the waste that the table of lines shows, where none of it is enough for a finding."""
    counts = {
        "bank conflict": table.bank_conflicts.sum(),
        "extra sector": (table.sectors - table.fewest_sectors).sum(),
    }
    wastes = [plural(count, noun) for noun, count in counts.items() if count > 0]
    possible = table.possible_lane_steps.sum()
    if (idle := (possible - table.lane_steps.sum()) / (possible or 1)) >= _LEAST_IDLE:
        wastes.append(f"{idle:.0%} of lanes idle")
    return f"The waste is probably too little to matter: {first_few(wastes)}." if wastes else ""


def _kernels(explanation: "Explanation", table: pd.DataFrame) -> Table:
    shown = table.nlargest(_MOST_ROWS, "device_us").sort_index()
    rows = [
        _kernel_row(row.dropna().to_dict(), explanation.level == "counters") for _, row in shown.iterrows()
    ]
    reasons = {
        reason: None for i in shown.index for reason, _ in main_stalls(explanation.kernels[i].counters)
    }
    notes = (
        [f"Stalls: {'; '.join(f'{reason} is {m.STALLS[reason]}' for reason in reasons)}."] if reasons else []
    )
    if len(shown) < len(table):
        notes.append(f"These are the {len(shown)} slowest of {len(table)} kernels. All are in .df.")
    return Table(pd.DataFrame(rows), notes=notes)


def _kernel_row(facts: dict[str, Any], has_counters: bool) -> dict[str, Any]:
    times = f" × {facts['calls']}" if facts["calls"] > 1 else ""
    row = {"kernel": clipped(facts["name"], 32) + times, "device_us": facts["device_us"]}
    if "bound" in facts:
        row["bound by"] = facts["bound"] + (
            "" if facts["bound"] == "latency" else f" {facts['share_of_peak']:.0%}"
        )
    if "dram_read_bytes" in facts and "dram_written_bytes" in facts:
        row["DRAM MB in, out"] = ", ".join(
            cell(round(facts[f"dram_{way}_bytes"] / 1e6, 2)) for way in ("read", "written")
        )
    if not has_counters:
        row |= {
            name: "×".join(map(str, facts[name])).removesuffix("×1").removesuffix("×1")
            for name in ("grid", "block")
        }
        row |= {
            name: int(facts[name]) for name in ("registers", "shared_bytes", "local_bytes") if name in facts
        }
    achieved = f"{min(facts['occupancy'], 1):.0%} of " if "occupancy" in facts else "up to "
    limit = f" ({facts['occupancy_limited_by']})" if facts["occupancy_limited_by"] else ""
    row["occupancy"] = f"{achieved}{facts['theoretical_occupancy']:.0%}{limit}"
    return row | ({"stalls": facts["stalls"]} if "stalls" in facts else {})


def _lines(table: pd.DataFrame) -> Table:
    idle_steps = table.warp_steps * (1 - table.lane_steps / table.possible_lane_steps.clip(lower=1))
    work = table.sectors + table.wavefronts + table.atomics + idle_steps
    shown = table.loc[work[work > 0].nlargest(_MOST_ROWS).index].sort_index()
    columns = ["sectors", "fewest_sectors", "wavefronts", "bank_conflicts", "atomics", "active_lanes"]
    counts = shown[columns].rename(columns={"wavefronts": "shared_passes"})
    words = {"kernel": shown.name} if table.name.nunique() > 1 else {}
    words |= {"where": shown.place, "code": [clipped(text, 44) for text in shown.text]}
    return Table(pd.DataFrame(words, index=shown.index).join(counts.loc[:, counts.any()]))
