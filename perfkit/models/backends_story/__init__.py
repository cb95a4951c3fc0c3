"""What the notebook "one backend disagrees" needs beside the public API."""

from perfkit.models.backends_story.faults import engine
from perfkit.models.backends_story.subjects import device, exported, images, resnet50, result

__all__ = ["device", "engine", "exported", "images", "resnet50", "result"]
