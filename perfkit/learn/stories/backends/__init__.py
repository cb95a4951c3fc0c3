"""What the notebook "one backend disagrees" needs beside the public API."""

from perfkit.learn.stories.backends.faults import engine
from perfkit.learn.stories.backends.subjects import device, exported, images, resnet50, result

__all__ = ["device", "engine", "exported", "images", "resnet50", "result"]
