"""The notebook "Why is it slow?": what stands in with no GPU, and that its prose agrees with its recordings."""

import itertools
import linecache
import shutil

import nbformat
import pytest
import torch

from perfkit.device import describe
from perfkit.explain import Explanation
from perfkit.kernel.magic import run_cell
from perfkit.learn.stories import why
from perfkit.results import recording
from perfkit.timing import Timing
from tools import tables
from tools.notebooks import NOTEBOOKS, execute

pytestmark = pytest.mark.slow

CELLS = [cell.source for cell in nbformat.read(NOTEBOOKS / "why.ipynb", as_version=4).cells]
SETUP = ("%load_ext", "def matrix(")
NAIVE, PADDED = (
    ("void transpose_naive", "def naive_transpose"),
    ("void transpose_padded", "def padded_transpose"),
)
# Each step's first finding, or else its bound, as the prose after it has it.
PROSE = {
    "transposes": {"naive": "uncoalesced", "tiled": "bank conflicts", "padded": "bound by DRAM"},
    "products": {
        "naive": "uncoalesced",
        "coalesced": "little reuse",
        "shared tiles": "little reuse",
        "register tiles": "bank conflicts",
        "vectorized": "bound by arithmetic",
        "cuBLAS in float32": "bound by arithmetic",
    },
    "half_products": {"tensor cores": "bound by L1", "cuBLAS in float16": "bound by tensor cores"},
    "scalings": {"row by row": "host", "all at once": ""},
}
_numbers = itertools.count()


def run_cells(cells, old="", new=""):
    """Run cells with one edit, and return their variables."""
    assert any(old in cell for cell in cells)
    names = {"__name__": "__main__"}
    for cell in (cell.replace(old, new) + "\n" for cell in cells):
        if cell.startswith("%%cuda\n"):
            run_cell("", cell.removeprefix("%%cuda\n"), names)
        else:  # A code hash reads a function's source, which IPython also leaves in linecache.
            source, file = cell.replace("%load_ext", "#"), f"why-cell-{next(_numbers)}.py"
            linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
            exec(compile(source, file, "exec"), names)
    return names


def transposes(old="", new=""):
    cells = [cell for cell in CELLS if any(words in cell for words in (*SETUP, *NAIVE, *PADDED))]
    return run_cells(cells, old, new)["transposes"]


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv(recording.RECORD_VARIABLE, raising=False)


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """Record the copy and two transposes in a scratch folder, with times that are made up."""

    def pretend(self, name, launch, explain, size, is_peer):
        us = 100.0 if is_peer else 125.0
        timing = Timing((us,), us, us, (), 0, "cupti", "cold")
        explanation = Explanation(environment=describe(torch.device("cpu")), timing=timing)
        status = "peer" if is_peer else "right"
        return why.Outcome(name=name, status=status, device_us=us, explanation=explanation)

    with monkeypatch.context() as patch:
        patch.setenv(recording.RECORD_VARIABLE, str(tmp_path))
        patch.setattr(why.Ladder, "_run", pretend)
        transposes()
    monkeypatch.setattr(recording, "shipped_folder", lambda _: tmp_path)
    return tmp_path


def test_it_runs_with_no_gpu_and_shows_the_emulators_counts():
    notebook = execute(NOTEBOOKS / "why.ipynb", {"CUDA_VISIBLE_DEVICES": ""})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "counted in the emulator. Found: bank conflicts" in text
    assert "wrong, so" not in text
    assert text.count("Right, but not yet fast.") == 2


def test_unedited_steps_show_their_recordings(made_up):
    ladder = transposes()
    assert "80% of the speed of a copy" in repr(ladder.steps["padded"])
    assert "Recorded on" in repr(ladder.steps["padded"])
    assert "80% of the speed of a copy" in why.plot(ladder).get_suptitle()
    assert "80%" in tables.why(made_up)


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("TILE + 1]", "TILE + 32]", ["bank conflicts"]),
        ("transpose_padded(x, y,", "transpose_padded(x.clone(), y,", []),
        (
            "padded_transpose, lambda call: pk.explain(call",
            "padded_transpose, lambda call: pk.explain(call, cache='warm'",
            [],
        ),
    ],
    ids=["kernel", "launch", "explain"],
)
def test_an_edited_step_is_counted_with_no_time_and_the_others_keep_theirs(made_up, old, new, found):
    steps = transposes(old, new).steps
    edited = steps["padded"]
    assert (edited.outcome.status, edited.outcome.device_us, edited.share) == ("right", None, None)
    assert [finding.kind for finding in edited.explanation.findings] == found
    assert "Recorded on" not in repr(edited)
    assert "µs" not in repr(edited)
    assert steps["naive"].outcome.device_us


def test_an_edited_size_has_no_times(made_up):
    ladder = transposes("size=(8192, 8192)", "size=(4096, 8192)")
    assert not any(step.outcome.device_us for step in (ladder.peer, *ladder.steps.values()))
    assert why.plot(ladder).get_suptitle() == "There are no times to draw"


def test_it_works_before_anything_is_recorded(made_up):
    shutil.rmtree(made_up / "why")
    assert transposes().steps["naive"].outcome.verdict == "uncoalesced"
    assert tables.why(made_up) == "No run is recorded yet."


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("__syncthreads();", ""),
        ("*y = value;", "{}"),  # it writes nothing, where the step before may have left the right answer
        ("tile[across][down + i]", "tile[across + 1][down + i]"),  # out of range
    ],
)
def test_a_wrong_step_is_credited_with_nothing(made_up, old, new):
    ladder = transposes(old, new)
    wrong = ladder.steps["padded"]
    assert (wrong.outcome.status, wrong.outcome.device_us, wrong.share) == ("wrong", None, None)
    assert "padded" not in why.plot(ladder).get_suptitle()
    assert why.plot(ladder)._repr_png_()
    assert ladder.steps["naive"].beside(wrong).plot()._repr_png_()


def test_a_fault_that_shows_only_at_the_full_size_is_caught():
    def first_rows(a, b):
        c = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
        c[:16] = a[:16].float() @ b.float()
        return c

    def halves(m, device):
        return torch.randn(m, 64, device=device).half(), torch.randn(64, 8, device=device).half()

    ladder = why.Ladder("product", halves, torch.mm, size=(32,), small=(16,))
    assert ladder._check(lambda a, b: a.float() @ b.float(), on_gpu=True)[0]
    assert ladder._check(first_rows, on_gpu=True) == (
        False,
        "It is right on 16, but differs from torch on 32.",
    )


def test_edited_tensor_cores_say_that_they_need_a_gpu():
    wanted = ("%load_ext", "def matrices", "matmul_tensor_cores(")
    cells = [cell for cell in CELLS if any(words in cell for words in wanted)]
    step = run_cells(cells, "BK = 64;", "BK = 32;")["half_products"].steps["tensor cores"]
    assert step.outcome.status == "not run"
    assert "the emulator cannot run tensor cores" in repr(step)


@pytest.mark.recorded
def test_each_recorded_step_finds_what_the_prose_says():
    names = run_cells(
        [cell for cell in CELLS if cell.startswith(("%load_ext", "%%cuda", "def ", "whole = "))]
    )
    steps = {
        ladder: list(filter(None, [*names[ladder].steps.values(), names[ladder].peer])) for ladder in PROSE
    }
    if stale := [step.outcome.name for step in itertools.chain(*steps.values()) if step.no_recording]:
        pytest.skip(f"data/why is stale for {', '.join(stale)}. On a GPU: python -m tools.record why")
    found = {
        ladder: {
            step.outcome.name: step.outcome.verdict for step in steps[ladder] if step.outcome.name != "a copy"
        }
        for ladder in PROSE
    }
    assert found == PROSE
