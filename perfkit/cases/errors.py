"""Say where in a case file a fault lies."""

from collections.abc import Iterator
from contextlib import contextmanager

from perfkit.cases.case import MOST_CASES


class CaseFileError(ValueError):
    """Its message starts with the place."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Nested, these give a message such as `cases.json, case 3, field 'x': ...`."""
    try:
        yield
    except ValueError as error:
        raise CaseFileError(f"{place}{',' if isinstance(error, CaseFileError) else ':'} {error}") from None


def require_few(count: int) -> None:
    if count > MOST_CASES:
        raise ValueError(f"it has more than {MOST_CASES:,} cases, which is the limit. Split it.")
