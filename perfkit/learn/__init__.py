"""All of perfkit's teaching code: CUDA C exercises with instant feedback, and what the notebooks draw."""

from perfkit.learn.exercises.catalogue import exercise
from perfkit.learn.exercises.feedback import Feedback
from perfkit.learn.exercises.magic import answers, load_ipython_extension
from perfkit.learn.start.lessons import Work, against_the_limit, coalescing, occupancy, threads, tree
from perfkit.learn.start.traps import trap

__all__ = [
    "Feedback",
    "Work",
    "against_the_limit",
    "answers",
    "coalescing",
    "exercise",
    "load_ipython_extension",
    "occupancy",
    "threads",
    "trap",
    "tree",
]
