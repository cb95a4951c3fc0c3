"""What the "why" view shows of a sweep that explained one case."""

from perfkit.compare import compare
from perfkit.explore.messages import line
from perfkit.plumbing.display import prose_html
from perfkit.report.style import Plot
from perfkit.report.why import Why, chosen_why
from perfkit.results import Results
from perfkit.results.explained import why_unexplained


def of_phase(results: Results, phase: str) -> Results:
    """Keep only the explanations of `phase`, so that a report chooses the pass that is on screen."""
    if phase == "total":
        return results
    rows = [
        row.model_copy(update={"explanations": {phase: row.explanations[phase]}})
        if phase in row.explanations
        else row
        for row in results.rows
    ]
    return results.model_copy(update={"rows": rows})


def why_figure(results: Results, phase: str) -> Plot:
    if why := _on_screen(results, phase):
        return why.plot()
    which = "" if phase == "total" else f" of a {phase} pass"
    return Plot(f"There is no explanation{which}.", 0.9, results.provenance)


def why_words(results: Results, phase: str) -> str:
    """Return the findings as HTML, or else why there are none."""
    if why := _on_screen(results, phase):
        findings = [f'<div class="pk-finding">{prose_html(words)}</div>' for words in why.sentences]
        return line(f"The {why.place}:") + "".join(findings)
    return "".join(line(why_unexplained(row, row.variant, phase), "notice") for row in results.rows)


def _on_screen(results: Results, phase: str) -> Why | None:
    why = chosen_why(compare(of_phase(results, phase))) if results.rows else None
    return why if why and phase in (why.phase, "total") else None
