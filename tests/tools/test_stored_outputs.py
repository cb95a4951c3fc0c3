"""What `tools.notebooks` keeps of a notebook's outputs."""

import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tools.notebooks import run

CELL = """
from IPython.display import display

display({"text/plain": " 50%|█████     | 1/2 [00:00<00:00]"}, raw=True, display_id=True).update({}, raw=True)
display({"text/plain": "100%|██████████| 2/2 [00:01<00:00,  1.9row/s]"}, raw=True)
display({"application/vnd.jupyter.widget-view+json": {"model_id": "0"}, "text/plain": "Button()"}, raw=True)
display({"text/plain": "100% of the limit"}, raw=True)
42
"""


@pytest.mark.slow
def test_progress_bars_and_widgets_are_not_stored():
    (cell,) = run(new_notebook(cells=[new_code_cell(CELL)])).cells
    assert [output.data["text/plain"] for output in cell.outputs] == ["100% of the limit", "42"]
