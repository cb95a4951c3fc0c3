"""The limits on a case file, and errors that say where in the file they are."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

MAX_BYTES, MAX_CASES, MAX_NESTING = 8 * 2**20, 10_000, 16
TOO_DEEP = f"it nests more than {MAX_NESTING} deep, which is the limit."


class CaseFileError(ValueError):
    """An error in a case file. Its message starts with the place."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` before a ValueError's message. Nested, these give `cases.json, case 3, field 'x': ...`."""
    try:
        yield
    except ValueError as error:
        raise CaseFileError(f"{place}{',' if isinstance(error, CaseFileError) else ':'} {error}") from None


def at_field(name: str) -> AbstractContextManager[None]:
    return at(f"field {name!r:.80}")


def require_few(count: int) -> None:
    if count > MAX_CASES:
        raise ValueError(f"it has more than {MAX_CASES:,} cases, which is the limit. Split it.")
