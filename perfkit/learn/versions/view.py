"""A ladder of rungs, each with its kernels, its diff and its source, for a notebook and for a terminal."""

import html
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from perfkit.learn.versions.launches import GLOSSARY, readable_launches
from perfkit.learn.versions.listing import Change, Code, change_html, code_html
from perfkit.plumbing.display import PLAIN_TEXT, prose_html
from perfkit.plumbing.words import number, ratio
from perfkit.results import Results

_NO_GAIN = 0.02  # a smaller change is within what two runs of one kernel differ by
_WIDTH = 110


def rung_times(results: Results, rungs: Sequence[str] = ()) -> pd.DataFrame:
    """By rung, for results that hold one case: its times, and its `gain` over the rung before, if it is right."""
    table = results.df[lambda rows: rows.role == "variant"]
    times = table.pivot(index="variant", columns="phase", values="device_us").add_suffix("_us")
    index = pd.Index(rungs or table.variant.unique(), name="variant")
    times = times.reindex(index=index, columns=["forward_us", "backward_us", "total_us"])
    right = table.groupby("variant").status.first().reindex(index) == "ok"
    return times.assign(gain=(times.total_us.shift() / times.total_us).where(right))


@dataclass(frozen=True, eq=False, repr=False)
class Rung:
    """One rung, opened. `df` has a line for each launch. Print `diff` or `source` for them as plain text."""

    name: str
    idea: str
    before: str | None  # the name of the rung before
    status: str
    message: str  # why the status is not "ok"
    times: Mapping[str, float]  # its line of `rung_times`
    df: pd.DataFrame
    changes: Sequence[Change]
    code: Sequence[Code]
    provenance: str

    @property
    def diff(self) -> str:
        return "\n\n".join(map(str, self.changes))

    @property
    def source(self) -> str:
        return "\n\n".join(f"==> {each.place} <==\n{each.text}" for each in self.code)

    def __repr__(self) -> str:
        parts = [_wrapped(f"{self.name}: {_outcome(self)}\n{self.idea}\n{self.message}")]
        if len(self.df):
            table = readable_launches(self.df).rename(columns=lambda heading: textwrap.fill(heading, 10))
            parts.append(table.to_markdown(index=False, tablefmt="simple", disable_numparse=True))
        parts += [self.diff] if self.changes else []
        parts += ["\n  ".join(["Its .source has:", *(each.place for each in self.code)])]
        return "\n\n".join([*parts, _wrapped(self.provenance)])

    def _repr_html_(self) -> str:
        return _page(_rung_html(self, {}, opened=True), self.provenance)


@dataclass(frozen=True, eq=False, repr=False)
class Ladder:
    """Every rung on one case, folded. `ladder["v2"]` is one of them, opened."""

    title: str
    rungs: Sequence[Rung]
    provenance: str

    @property
    def df(self) -> pd.DataFrame:
        """A line for each launch of each rung, beside that rung's status, total time and gain."""
        lines = [
            {"rung": rung.name, "status": rung.status}
            | {name: rung.times[name] for name in ("total_us", "gain")}
            | launch
            for rung in self.rungs
            for launch in rung.df.to_dict("records") or [{}]
        ]
        launches = self.rungs[0].df
        table = pd.DataFrame(lines, columns=["rung", "status", "total_us", "gain", *launches])
        return table.astype(launches.select_dtypes("number").dtypes.to_dict())

    def __getitem__(self, key: str | int) -> Rung:
        """By its name, the start of its name, or its position."""
        if not isinstance(key, str):
            return self.rungs[key]
        found = [rung for rung in self.rungs if rung.name.startswith(key)]
        if len(found) != 1:
            names = ", ".join(rung.name for rung in self.rungs)
            raise KeyError(f"{key!r} starts the names of {len(found)} rungs. Give one of: {names}.")
        return found[0]

    def __iter__(self) -> Iterator[Rung]:
        return iter(self.rungs)

    def __len__(self) -> int:
        return len(self.rungs)

    def __repr__(self) -> str:
        lines = [f"{rung.name}: {_outcome(rung)}\n{_wrapped(rung.idea, '    ')}" for rung in self.rungs]
        hint = f'Index it, as in ladder["{_short(self.rungs[-1].name)}"], for a rung\'s kernels and its diff.'
        return "\n\n".join([self.title, "\n".join(lines), _wrapped(f"{hint}\n{self.provenance}")])

    def _repr_html_(self) -> str:
        shown: dict[Code, str] = {}
        parts = [f"<p><b>{html.escape(self.title)}</b>. Click a rung to open it.</p>"]
        for rung in self.rungs:
            parts.append(_rung_html(rung, shown, opened=False))
            shown = dict.fromkeys(rung.code, _short(rung.name)) | shown
        return _page("".join(parts), self.provenance)


def _outcome(rung: Rung) -> str:
    total_us, gain = rung.times["total_us"], rung.times["gain"]
    parts = ["not timed" if pd.isna(total_us) else f"{number(total_us)} µs"]
    if rung.status in ("wrong", "crashed"):
        parts.append(f"{rung.status.upper()}, so credited with nothing")
    elif rung.before and pd.notna(gain):
        before = _short(rung.before)
        if abs(gain - 1) < _NO_GAIN:
            parts.append(f"about the same as {before}")
        else:
            parts.append(f"{ratio(max(gain, 1 / gain))} {'faster' if gain > 1 else 'slower'} than {before}")
    return ", ".join(parts)


def _rung_html(rung: Rung, shown: Mapping[Code, str], opened: bool) -> str:
    """Source that is `shown` under an earlier rung is only named."""
    parts = [
        f"<summary><b>{html.escape(rung.name)}: {_outcome(rung)}.</b> {prose_html(rung.idea)}</summary>",
        f"<p>{html.escape(rung.message)}</p>" if rung.message else "",
    ]
    if len(rung.df):
        times = {phase: rung.times[f"{phase}_us"] for phase in ("forward", "backward")}
        passes = ", ".join(f"{phase} {number(us)} µs" for phase, us in times.items() if pd.notna(us))
        parts.append(f"<p><b>What it launched</b>{passes and f' ({passes})'}</p>")
        parts.append(readable_launches(rung.df).to_html(index=False, border=0).replace("\n      ", ""))
    if rung.before:
        parts.append(f"<p><b>What changed from {_short(rung.before)}</b> (- lines go, + lines come)</p>")
        parts += map(change_html, rung.changes)
    parts.append("<p><b>Its source</b></p>")
    for place, code in enumerate(each for each in rung.code if each not in shown):
        first = " open" if place == 0 and not rung.before else ""  # the first rung has no diff to show
        parts.append(
            f"<details{first}><summary>{html.escape(code.place)}</summary>{code_html(code)}</details>"
        )
    if again := [f"{code.place} (under {shown[code]})" for code in rung.code if code in shown]:
        parts.append(f"<p><small>Shown above: {html.escape(', '.join(again))}.</small></p>")
    failed = " failed" * (rung.status in ("wrong", "crashed"))
    return f'<details class="rung{failed}"{" open" * opened}>{"".join(parts)}<hr></details>'


def _page(body: str, provenance: str) -> str:
    style = Path(__file__).with_name("view.css").read_text(encoding="utf-8")
    terms = "".join(f"<li><b>{term}</b>: {meaning}</li>" for term, meaning in GLOSSARY.items())
    return (
        f'<div class="pk-ladder {PLAIN_TEXT}"><style>{style}</style>{body}'
        f"<details><summary>What are a grid, a block, registers and shared memory?</summary><ul>{terms}</ul>"
        f"</details><p><small>{html.escape(provenance)}</small></p></div>"
    )


def _short(name: str) -> str:
    return name.split()[0]


def _wrapped(text: str, indent: str = "") -> str:
    lines = (textwrap.fill(line, _WIDTH - len(indent)) for line in text.strip().splitlines())
    return textwrap.indent("\n".join(lines), indent)
