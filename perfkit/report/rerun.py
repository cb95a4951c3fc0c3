"""The command, or else the Python, that measures a report's results again."""

import shlex
from collections.abc import Iterable

from perfkit import shipped
from perfkit.cases import FLOAT_DTYPES, describe
from perfkit.cases.case import CALLS, identity
from perfkit.checking.override import describe_override
from perfkit.compare import Comparison
from perfkit.op import Op
from perfkit.report.markdown import code, fenced
from perfkit.results import Results, Row
from perfkit.results.private import PATH_TAG
from perfkit.results.rows import RowKey

_LONGEST = 3_000  # characters of cases, or of names, to spell out
_TOO_LONG = "Run `perfkit compare` with `--variants` and the two names, which are too long to give here."


def rerun(comparison: Comparison) -> str:
    """Return the steps that repeat `comparison`, as Markdown."""
    before, after = comparison.before, comparison.after
    first, second = comparison.variants or (None, "")
    # `perfkit run` has no flag for a subject or a baseline, so a second command gives those.
    named = (
        comparison.named or comparison.float16 or comparison.fail_on or (after.command and _choices(after))
    )
    flags = ["--variants", first, second] if named and first is not None else []
    if comparison.float16:
        flags.append("--float16")
    flags += [word for cost in comparison.fail_on for word in ("--fail-on", cost)]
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
    """Return the step that measures `results` again into `folder`. They were exported as `file`."""
    if results.command and len(command := shlex.join(["perfkit", "run", *results.command])) <= _LONGEST:
        advice = "\n\nThe paths were taken out of this export: put yours back first."
        return fenced(f"{command} --out {folder}", "sh") + (advice if PATH_TAG in command else "")
    op = _shipped(results)
    if op and not _choices(results) and (flags := _flags(op, results)) is not None:
        flags += [] if results.checked else ["--no-check"]
        flags += ["--explain"] if results.explained else []
        return fenced(shlex.join(["perfkit", "run", op.name, *flags, "--out", folder]), "sh")

    steps = [] if op else [f"With `op` as your own `pk.Op`, the one named {code(results.op)}:"]
    steps.append(fenced(_python(results, op, file, folder), "python"))
    if any(PATH_TAG in describe(row.case) for row in results.rows):
        steps.append("The cases' paths were taken out of this export: put yours back first.")
    if results.unfinished:
        steps.append("These are only the cases and variants that the unfinished sweep reached.")
    return "\n\n".join(steps)


def listed_cases(results: Results) -> str:
    """Return the cases of `results` as a list in Python."""
    cases = {
        row.key().point: row.case
        | ({"label": row.label} if row.label else {})
        | ({CALLS: row.calls} if row.calls else {})
        | {"dtype": row.dtype}
        for row in results.rows
    }
    return "[\n" + "".join(f"    {case!r},\n" for case in cases.values()) + "]"


def _python(results: Results, op: Op | None, file: str, folder: str) -> str:
    choices = _choices(results)
    listed = listed_cases(results)
    names = repr(_names(results.rows))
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
    check = "" if results.checked else ", check=False"
    explain = ", explain=True" if results.explained else ""
    call = f"pk.sweep(op, cases, variants=variants, cache={results.cache!r}{device}{check}{explain})"
    call += f".export({folder!r}{options})"
    lines += [f"cases = {listed}", f"variants = {names}"]
    lines.append(f"with pk.emulate():\n    {call}" if results.emulated else call)
    return "\n".join(lines)


def _names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row.variant for row in rows))


def _choices(results: Results) -> dict[str, str]:
    """Return the subject and the baseline, where a new sweep of the same variants would have others."""
    names = _names(row for row in results.rows if row.role == "variant") or _names(results.rows)
    choices = {}
    if names and (results.subject is not None or results.subject_name != names[-1]):
        choices["subject"] = results.subject_name
    if results.baseline in _names(results.rows) and results.baseline != names[0]:
        choices["baseline"] = results.baseline
    return choices


def _shipped(results: Results) -> Op | None:
    """Return perfkit's own Op of that name, if it could have given `results`."""
    if results.op not in shipped.NAMES:
        return None
    op = shipped.load(results.op)
    try:
        op.points([row.case for row in results.rows])
    except ValueError:
        return None
    same_rules = results.budget_override == describe_override(op.budget) and not results.declared
    return op if same_rules and {row.variant for row in results.rows} <= set(op.functions) else None


def _flags(op: Op, results: Results) -> list[str] | None:
    """Return the flags with which `perfkit run` measures exactly these rows, or None if there are none."""
    names = _names(results.rows)
    is_default = results.cache == "cold" and names == list(op.functions) and not results.counted
    if not (is_default and results.environment.gpu):
        return None
    keys = {row.key() for row in results.rows}
    for dtypes in ([], list(dict.fromkeys(row.dtype for row in results.rows if row.dtype in FLOAT_DTYPES))):
        points = op.points(op.cases, dtypes)
        if keys == {RowKey(identity(case), dtype, name) for case, dtype in points for name in names}:
            return ["--dtype", *dtypes] if dtypes else []
    return None
