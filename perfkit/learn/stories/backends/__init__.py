"""What the notebook "one backend disagrees" needs beside the public API."""

from perfkit.learn.stories.backends.faults import engine, has_both_faults, planted
from perfkit.learn.stories.backends.subjects import (
    device,
    exportable,
    exported,
    images,
    is_shipped,
    prepared,
    resnet50,
    result,
)
from perfkit.learn.stories.skipped import Skipped

__all__ = [
    "Skipped",
    "device",
    "engine",
    "exportable",
    "exported",
    "has_both_faults",
    "images",
    "is_shipped",
    "planted",
    "prepared",
    "resnet50",
    "result",
]
