"""The sweeps behind the times that exercises show where there is no GPU."""

from perfkit.learn.catalogue import EXERCISES
from perfkit.sweep import sweep


def record() -> None:
    for exercise in EXERCISES.values():
        sweep(exercise.op(), progress=False)
