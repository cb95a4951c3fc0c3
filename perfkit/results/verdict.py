"""Whether a sweep passed, and the line that says so."""

from collections.abc import Sequence

from perfkit.plumbing.words import first_few, plural
from perfkit.results.rows import NOT_COMPILED, Row, compiler_line


def verdict(rows: Sequence[Row], unfinished: bool, stale: bool, subject: str) -> tuple[bool, str]:
    """Return whether the rows pass, and a headline. Peers are judged only in a sweep that has no variant."""
    if stale:
        return False, "Not run: this is a recording of code that has changed since."
    judged = [row for row in rows if row.role == "variant"] or rows
    passed, headline = _verdict(judged, len(rows) if unfinished else None, subject)
    return passed, " ".join([headline, *caveats(judged)])


def caveats(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each way in which the checks of these rows prove less than usual."""
    found = []
    partial = [row for row in rows if row.checked_case is not None and row.status in ("ok", "wrong")]
    if emulated := dict.fromkeys(row.variant for row in partial if row.cause == "needs gpu"):
        found.append(f"The check of {first_few(list(emulated))} ran in the emulator, on a small case.")
    if smaller := [row for row in partial if row.cause != "needs gpu"]:
        found.append(
            f"The check ran at a smaller size in {plural(_cases(smaller), 'case')}, for lack of memory."
        )
    if weaker := [row for row in rows if row.weaker]:
        found.append(
            f"The verdict is weaker in {plural(_cases(weaker), 'case')}, for lack of a float64 reference."
        )
    return found


def left_out(rows: Sequence[Row]) -> list[str]:
    """Return a sentence on the variants that were left out for lack of memory, and another on such peers."""
    found = []
    for role in ("variant", "peer"):
        own = [row for row in rows if row.role == role]
        lacking = [row for row in own if row.lacked_memory]
        found += _sentence(
            lacking, own, "was left out for lack of memory", "were left out for lack of memory"
        )
    return found


def _verdict(judged: Sequence[Row], stopped_after: int | None, subject: str) -> tuple[bool, str]:
    def sentence(chosen: Sequence[Row], one: str, several: str) -> list[str]:
        return _sentence(chosen, judged, one, several)

    def having(status: str) -> list[Row]:
        return [row for row in judged if row.shown_status == status]

    unreached = [row for row in having("crashed") if row.cause in ("setup", "too large")]
    crashed = [row for row in having("crashed") if row.cause not in ("setup", "too large")]
    failures = sentence(having("wrong"), "is wrong", "are wrong") + sentence(crashed, "crashed", "crashed")
    if uncompiled := having(NOT_COMPILED):
        (said,) = sentence(uncompiled, "does not compile", "do not compile")
        failures.append(f"{said[:-1]} ({compiler_line(uncompiled).rstrip('.')}).")
    gaps = sentence(having("unchecked"), "was timed without a check", "were timed without a check")
    gaps += sentence(unreached, "could not be set up", "could not be set up")
    skipped = [row for row in having("skipped") if not row.lacked_memory]
    gaps += left_out(judged)
    gaps += sentence(skipped, "was skipped", "were skipped")
    gaps += sentence(having("not recorded"), "is not recorded", "are not recorded")

    if stopped_after is not None:
        return False, " ".join(
            [f"Unfinished: it stopped after {plural(stopped_after, 'row')}.", *failures, *gaps]
        )
    if failures:
        own = [row for row in judged if row.variant == subject]
        cleared = [] if any(row.status != "ok" for row in own) else [row for row in own if row.tested]
        return False, " ".join(["Failed:", *failures, *gaps, *sentence(cleared, "is right", "are right")])
    right = [row for row in having("ok") if row.tested]
    if not right and having("unchecked"):
        return False, " ".join(["Not checked:", *gaps])
    if not right:
        why = gaps or ["no result has a value to compare." if judged else "there are no cases."]
        return False, " ".join(["Nothing was tested:", *why])
    if gaps:
        return False, " ".join(
            [
                "Not run in full:",
                *gaps,
                "What was checked is right." if having("unchecked") else "What ran is right.",
            ]
        )
    valueless = [row for row in judged if not row.tested]
    remarks = sentence(valueless, "has no value to compare", "have no value to compare")
    return True, " ".join(["Passed:", *sentence(right, "is right", "are right"), *remarks])


def _sentence(chosen: Sequence[Row], among: Sequence[Row], one: str, several: str) -> list[str]:
    """Return a sentence such as "a and b are wrong on 1 of 2 cases.", or none if no row is chosen."""
    names = list(dict.fromkeys(row.variant for row in chosen))
    if not names:
        return []
    verb = one if len(names) == 1 else several
    return [f"{first_few(names)} {verb} on {_cases(chosen):,} of {plural(_cases(among), 'case')}."]


def _cases(rows: Sequence[Row]) -> int:
    return len({row.key().point for row in rows})
