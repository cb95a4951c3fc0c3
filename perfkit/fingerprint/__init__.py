"""Hashes of code, by which a result is shown or reused only for the code that gave it."""

from perfkit.fingerprint.walk import code_hash, digest, reachable

__all__ = ["code_hash", "digest", "reachable"]
