"""An outcome is the fields of a row, beyond those that say which row it is. These functions make the usual ones."""

from typing import Any

from perfkit.cases.case import encodable
from perfkit.checking import Check
from perfkit.device.memory import ADVICE, NOT_ENOUGH
from perfkit.kernel import CompileError
from perfkit.results.rows import Cause
from perfkit.sweep import faults

Outcome = dict[str, Any]


def checked(check: Check) -> Outcome:
    outcome: Outcome = {
        "status": "ok" if check else "wrong",
        "error_over_budget": check.worst,
        "errors": dict(zip(check.df.tensor, check.df.error, strict=True)),
        "message": " ".join(filter(None, [*check.failures, check.weaker, *check.warnings])),
        "weaker": check.weaker,
    }
    if not check.tested:
        outcome["cause"] = "nothing tested"
        if not check.passed:
            outcome |= {"status": "skipped", "error_over_budget": None}
    return outcome


def unchecked(cause: Cause | None = None, message: str = "") -> Outcome:
    """Return the outcome of a row that has no verdict. It replaces every field that a check fills in."""
    no_verdict: Outcome = {"error_over_budget": None, "errors": {}, "checked_case": None, "weaker": None}
    return no_verdict | {"status": "unchecked", "cause": cause, "message": message}


def crashed(cause: Cause, message: str) -> Outcome:
    return {"status": "crashed", "cause": cause, "message": message}


def raised(error: BaseException) -> Outcome:
    """Return the outcome of a function that raised `error`. A compiler's message opens with its file and line."""
    if isinstance(error, CompileError):
        return crashed("compile error", str(error)[:2000])
    return crashed("exception", faults.explain(error))


def left_out(error: BaseException) -> Outcome:
    """Return the outcome of a row for which memory ran out. It is no evidence for or against the function."""
    # torch goes on for several more sentences about its allocator's settings.
    found = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")[:500]
    message = f"{NOT_ENOUGH} {type(error).__name__}{': ' if found else ''}{found}. {ADVICE}"
    return unchecked("out of memory", message) | {"status": "skipped", "timings": {}}


def with_explanations(outcome: Outcome, explained: Outcome) -> Outcome:
    """Add what `Runner.explain_row` gave to a row's outcome. If that crashed, the verdict and the times stand."""
    if explained.get("status") in ("crashed", "skipped"):
        explained = {"unexplained": explained["message"]}
    if error := explained.get("unexplained"):
        explained = explained | {"unexplained": encodable(error)}
    return outcome | explained


def not_set_up(failure: Outcome) -> Outcome:
    """Return the outcome for every row of a case whose inputs or reference failed."""
    if failure["status"] != "crashed" or failure["cause"] == "too large":
        return failure
    lead = "The inputs, or the reference (which is also run in float64), failed."
    return crashed("setup", f"{lead} {failure['message']}")
