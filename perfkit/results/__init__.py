"""What a sweep found, and its file."""

from perfkit.results.file import load
from perfkit.results.recording import recording_if_any
from perfkit.results.results import Results
from perfkit.results.rows import Row

__all__ = ["Results", "Row", "load", "recording_if_any"]
