"""Profile a whole model: its time, FLOPs and speed of light by type of op."""

from perfkit.models.profile.result import Profile
from perfkit.models.profile.run import profile

__all__ = ["Profile", "profile"]
