"""The cell magic `%%exercise NAME`, which checks the rest of the cell as an answer in CUDA C."""

from typing import Any

from perfkit.learn.exercises.catalogue import EXERCISES, exercise
from perfkit.learn.exercises.feedback import Feedback


class _Answers(dict[str, Feedback]):
    def __missing__(self, name: str) -> Feedback:
        return exercise(name).check(exercise(name).start)


answers = _Answers()  # the last feedback on each exercise, or else that on its starting point


def load_ipython_extension(shell: Any) -> None:
    """Register the magic. `%load_ext perfkit.learn` calls this, as does its first use in `perfkit lab`."""
    from IPython.core.error import UsageError

    def answer(line: str, cell: str) -> Feedback:
        if (name := line.strip()) not in EXERCISES:
            raise UsageError(
                f"The very first line of a cell of CUDA C must be %%exercise and one of: {', '.join(EXERCISES)}."
            )
        answers[name] = exercise(name).check(f"\n{cell}")  # so that its lines are numbered as the cell's are
        return answers[name]

    shell.register_magic_function(answer, "cell", "exercise")
    if _catch_bare_cuda not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(_catch_bare_cuda)


def _catch_bare_cuda(lines: list[str]) -> list[str]:
    """Send CUDA C that lacks its `%%exercise` line to the magic, whose error says more than a SyntaxError."""
    text = "".join(lines)
    bare = any(line.startswith("__global__ ") for line in lines) and '"""' not in text and "'''" not in text
    return ["%%exercise\n", *lines] if bare and not text.lstrip().startswith("%%") else lines
