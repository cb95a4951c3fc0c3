"""`%%exercise NAME`, by which the rest of a notebook's cell is an answer in CUDA C."""

from typing import Any

from perfkit.learn.catalogue import exercise
from perfkit.learn.feedback import Feedback

answers: dict[str, Feedback] = {}  # the last for each exercise


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext perfkit.learn` calls."""
    from IPython.core.error import UsageError

    def answer(line: str, cell: str) -> Feedback:
        try:
            chosen = exercise(line.strip())
        except ValueError as error:
            raise UsageError(str(error)) from None
        answers[chosen.name] = chosen.check(f"\n{cell}")  # so that its lines are numbered as the cell's are
        return answers[chosen.name]

    shell.register_magic_function(answer, "cell", "exercise")
