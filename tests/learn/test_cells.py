"""The exercises as a notebook has them."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from perfkit.learn.exercises.catalogue import EXERCISES
from tools.notebooks import NOTEBOOKS, run


def test_each_exercise_is_in_one_notebook_at_its_starting_point():
    cells = [
        cell.source for path in NOTEBOOKS.glob("*.ipynb") for cell in nbformat.read(path, as_version=4).cells
    ]
    assert sorted(cell for cell in cells if cell.startswith("%%exercise")) == sorted(
        f"%%exercise {name}\n{exercise.start.rstrip()}" for name, exercise in EXERCISES.items()
    )


@pytest.mark.slow
def test_a_notebook_survives_faulty_answers_and_folds_the_help_away():
    solution = EXERCISES["bounds"].solution
    answers = [
        solution.replace("y[i]", "*(float*)64"),
        solution.replace("i += threads", "i += 0"),
        solution.replace("y[i];", 'y[i] + missing; // <img src="x"> $a$'),
        solution.replace("a * x", "x"),
        solution,
    ]
    sources = [f"%%exercise bounds\n{answer}" for answer in answers]
    sources += [
        f"# my answer\n%%exercise bounds\n{solution}",
        "print(perfkit.learn.answers['bounds'].status)",
    ]
    cells = [new_code_cell(source) for source in ["%load_ext perfkit.learn\nimport perfkit", *sources]]
    _, crash, endless, refused, wrong, solved, misplaced, last = run(
        new_notebook(cells=cells), allow_errors=True
    ).cells

    def shown(cell):
        assert {output.output_type for output in cell.outputs} <= {"display_data"}
        return "".join(output.data.get("text/html", "[figure]") for output in cell.outputs)

    assert "far out of range, at line 5" in shown(crash)  # of the cell, whose first line is the magic
    assert "endless loop" in shown(endless)
    assert "&lt;img" in shown(refused)
    assert "<img" not in shown(refused)
    assert "[figure]" in shown(wrong)
    assert "<details><summary>Hint 1" in shown(wrong)
    assert "<details><summary>A solution" in shown(solved)
    assert "very first line" in misplaced.outputs[0].text
    assert last.outputs[0].text == "solved\n"
