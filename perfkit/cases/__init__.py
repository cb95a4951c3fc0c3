"""Cases, which are the shapes and settings to run an op on, and the readers of JSON and CSV case files."""

from perfkit.cases.case import FLOAT_DTYPES, Case, arguments, as_text, describe, dtype_name, renamed, stored
from perfkit.cases.collection import Cases
from perfkit.cases.file import read_cases
from perfkit.cases.typed import parse_shape, parse_value

__all__ = [
    "FLOAT_DTYPES",
    "Case",
    "Cases",
    "arguments",
    "as_text",
    "describe",
    "dtype_name",
    "parse_shape",
    "parse_value",
    "read_cases",
    "renamed",
    "stored",
]
