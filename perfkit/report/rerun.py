"""The command, or else the Python, that measures a report's results again."""

import shlex

from perfkit import shipped
from perfkit.cases import FLOAT_DTYPES, describe
from perfkit.cases.case import CALLS
from perfkit.checking.override import describe_override
from perfkit.compare import Comparison
from perfkit.op import Op
from perfkit.report.markdown import code, fenced
from perfkit.results import Results
from perfkit.results.private import PATH_TAG

_LONGEST = 3_000  # characters of cases, or of names, to spell out
_TOO_LONG = "Run `perfkit compare` with `--variants` and the two names, which are too long to give here."


def rerun(comparison: Comparison) -> str:
    before, after = comparison.before, comparison.after
    first, second = comparison.variants or (None, "")
    # `perfkit run` has no flag for a subject or a baseline, so a second command gives those.
    named = comparison.named or comparison.float16 or (after.command and _choices(after))
    flags = ["--variants", first, second] if named and first is not None else []
    if comparison.float16:
        flags.append("--float16")
    if before is after:
        steps, folders = [_sweep(after, "results.json", "rerun")], ["rerun"]
    else:
        steps = ["On the code as it was:", _sweep(before, "results-before.json", "before")]
        steps += ["On the code as it is:", _sweep(after, "results.json", "after")]
        folders = ["before", "after"]
    if flags or before is not after:
        command = shlex.join(["perfkit", "compare", *folders, *flags, "--out", "comparison"])
        steps += ["Then:", fenced(command, "sh") if len(command) <= _LONGEST else _TOO_LONG]
    return "\n\n".join(steps)


def _sweep(results: Results, file: str, folder: str) -> str:
    if results.command and len(command := shlex.join(["perfkit", "run", *results.command])) <= _LONGEST:
        advice = "\n\nThe paths were taken out of this export: put yours back first."
        return fenced(f"{command} --out {folder}", "sh") + (advice if PATH_TAG in command else "")
    op = _shipped(results)
    choices = _choices(results)
    if op and not choices and (flags := _flags(op, results)) is not None:
        return fenced(shlex.join(["perfkit", "run", op.name, *flags, "--out", folder]), "sh")

    cases = {
        (describe(row.case), row.dtype): row.case
        | ({"label": row.label} if row.label else {})
        | ({CALLS: row.calls} if row.calls else {})
        | {"dtype": row.dtype}
        for row in results.rows
    }
    listed = "[\n" + "".join(f"    {case!r},\n" for case in cases.values()) + "]"
    names = repr(list(dict.fromkeys(row.variant for row in results.rows)))
    lines = ["import perfkit as pk", *([f"from perfkit.ops.{op.name} import OP as op"] if op else []), ""]
    options = "".join(f", {field}={name!r}" for field, name in choices.items())
    if len(listed) + len(names) > _LONGEST:
        lines += [f"saved = pk.load({file!r})  # exported with this report", "rows = saved.rows"]
        options = ", subject=saved.subject_name, baseline=saved.baseline" if choices else ""
        listed = "[{**row.case, 'label': row.label, 'dtype': row.dtype} for row in rows]"
        if results.counted:  # once each, since a case that is listed twice has its calls added up
            calls = f"{CALLS!r}: row.calls or 1}} for row in rows if row.variant == rows[0].variant]"
            listed = "[{**row.case, 'label': row.label, 'dtype': row.dtype, " + calls
        names = "[row.variant for row in rows]"
    device = "" if results.environment.gpu else ", device='cpu'"
    call = (
        f"pk.sweep(op, cases, variants=variants, cache={results.cache!r}{device}).export({folder!r}{options})"
    )
    lines += [f"cases = {listed}", f"variants = {names}"]
    lines.append(f"with pk.emulate():\n    {call}" if results.emulated else call)
    steps = [] if op else [f"With `op` as your own `pk.Op`, the one named {code(results.op)}:"]
    steps.append(fenced("\n".join(lines), "python"))
    if any(PATH_TAG in case for case, _ in cases):
        steps.append("The cases' paths were taken out of this export: put yours back first.")
    if results.unfinished:
        steps.append("These are only the cases and variants that the unfinished sweep reached.")
    return "\n\n".join(steps)


def _choices(results: Results) -> dict[str, str]:
    """The subject and the baseline, where a new sweep of the same variants would not have them by itself."""
    ours = [row for row in results.rows if row.role == "variant"] or results.rows
    names = list(dict.fromkeys(row.variant for row in ours))
    choices = {}
    if names and (results.subject is not None or results.subject_name != names[-1]):
        choices["subject"] = results.subject_name
    if (
        names
        and results.baseline != names[0]
        and any(row.variant == results.baseline for row in results.rows)
    ):
        choices["baseline"] = results.baseline
    return choices


def _shipped(results: Results) -> Op | None:
    """The investigation that gave `results`, if it is one of perfkit's. It is found by name, as `perfkit run` does."""
    if results.op not in shipped.NAMES:
        return None
    op = shipped.load(results.op)
    try:
        op.points([row.case for row in results.rows])
    except ValueError:
        return None
    same_budget = results.budget_override == describe_override(op.budget)
    return op if same_budget and {row.variant for row in results.rows} <= set(op.functions) else None


def _flags(op: Op, results: Results) -> list[str] | None:
    """The flags with which `perfkit run` measures exactly these rows, or None if there are none."""
    names = list(dict.fromkeys(row.variant for row in results.rows))
    if (
        results.counted
        or results.cache != "cold"
        or not results.environment.gpu
        or names != list(op.functions)
    ):
        return None
    rows = {(describe(row.case), row.dtype, row.variant) for row in results.rows}
    for dtypes in ([], list(dict.fromkeys(row.dtype for row in results.rows if row.dtype in FLOAT_DTYPES))):
        points = op.points(op.cases, dtypes)
        if rows == {(describe(case), dtype, name) for case, dtype in points for name in names}:
            return ["--dtype", *dtypes] if dtypes else []
    return None
