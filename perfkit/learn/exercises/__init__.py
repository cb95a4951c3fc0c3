"""Exercises in CUDA C, and the feedback on an answer."""
