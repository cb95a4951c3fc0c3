"""The explanations that rows hold: find one, or say why there is none."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from perfkit.cases import describe
from perfkit.explain import Explanation
from perfkit.plumbing.words import first_few
from perfkit.results.rows import COMPLETED, Row

if TYPE_CHECKING:
    from perfkit.results.results import Results


def explanation_of(results: "Results", variant: str, phase: str) -> Explanation:
    """Return one pass's explanation, from results that have `variant` on one case."""
    if phase not in ("forward", "backward"):
        raise ValueError(f'phase is "forward" or "backward", not {phase!r}.')
    rows = [row for row in results.rows if row.variant == variant]
    if not rows:
        raise ValueError(f"{variant} has no row for that case.")
    if len(rows) > 1:
        points = [f"{row.label or describe(row.case)!r} in {row.dtype}" for row in rows]
        raise ValueError(
            f"{variant} has {len(rows):,} rows. Choose one with case= and dtype=: {first_few(points)}."
        )
    if phase not in rows[0].explanations:
        raise ValueError(why_unexplained(rows[0], variant, phase))
    return rows[0].explanations[phase]


def why_unexplained(row: Row, name: str, phase: str) -> str:
    """Say why `row`, which is called `name`, has no explanation of a pass."""
    if row.unexplained:
        return f"{name} could not be explained. {row.unexplained}"
    if row.explanations:
        return f"{name} has no {phase} pass, since no output has a gradient."
    if row.compile_error:
        return f"{name} has no explanation, since it does not compile: {row.compile_error}"
    if row.status not in COMPLETED:
        return f"{name} has no explanation, since its row is {row.status!r}. {row.message}".strip()
    return f"{name} has no explanation. A sweep with explain=True gives one, and for torch's kernels that needs a GPU."


def explanation_lines(row: Row) -> Iterator[str]:
    """Yield a line on each pass that was explained, with the evidence of its costliest finding."""
    if row.unexplained:
        yield why_unexplained(row, row.variant, "")
    for phase, explanation in row.explanations.items():
        evidence = [finding.evidence for finding in explanation.findings[:1]]
        yield " ".join([f"{row.variant}, {phase}: {explanation.headline}", *evidence])
