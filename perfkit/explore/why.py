"""What the "why" view shows of a sweep that explained one case."""

from perfkit.compare import compare
from perfkit.explore.messages import line
from perfkit.report.style import Plot
from perfkit.report.why import chosen_why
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
    why = chosen_why(compare(of_phase(results, phase)))
    if why and phase in (why.phase, "total"):
        return why.plot()
    return Plot(
        f"There is no explanation{'' if phase == 'total' else f' of a {phase} pass'}.",
        0.9,
        results.provenance,
    )


def why_words(results: Results, phase: str) -> str:
    """Return the findings as HTML, or else why there are none."""
    why = chosen_why(compare(of_phase(results, phase))) if results.rows else None
    if why and phase in (why.phase, "total"):
        return line(f"The {why.place}:") + "".join(line(words, "finding") for words in why.sentences)
    return "".join(line(why_unexplained(row, row.variant, phase), "notice") for row in results.rows)
