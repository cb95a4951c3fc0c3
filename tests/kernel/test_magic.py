"""The cell magic `%%cuda`, in an IPython shell."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import perfkit as pk

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs a CUDA compiler")

IPYTHON = [sys.executable, "-m", "IPython", "--no-term-title"]  # IPython 7 would print a title even to a pipe
DOUBLE = """%%cuda
template <typename T> __global__ void twice(const T* x, T* out) { out[threadIdx.x] = x[threadIdx.x] * T(2); }
"""
OP = """
import torch, perfkit as pk

def variant(x):
    out = torch.empty_like(x)
    twice(x.contiguous(), out, grid=1, block=len(x))
    return out

def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)

op = pk.Op("twice", inputs, lambda x: 2 * x, {"cuda": variant}, [{"n": 32}], peers={})
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which IPython replaces
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), colors="nocolor")
    run(shell, "%load_ext perfkit")
    yield shell
    InteractiveShell.clear_instance()


def run(shell, *cells):
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()
    return shell.user_ns


def written_by(kernel, device, **keywords):
    out = torch.zeros(1, device=device)
    kernel(out, grid=1, block=1, **keywords)
    return out.item()


def writes(name, value):
    return f"__global__ void {name}(float* out) {{ *out = {value}; }}"


def test_import_registers_the_magic_and_loads_neither_torch_nor_ipython(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    program = "import sys, perfkit; print('torch' in sys.modules, 'IPython' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "False"]
    program += f"; get_ipython().run_cell({DOUBLE!r}); print(type(twice).__name__)"
    printed = subprocess.check_output([*IPYTHON, "-c", program], text=True)
    assert printed.split() == ["False", "True", "Kernel"]


def test_each_kernel_is_defined_and_nothing_is_printed(shell, device, capsys):
    helper = "__device__ float three() { return 3; }"
    names = run(shell, f"%%cuda\n{helper}\n{writes('a', 'three()')}\nnamespace ops {{ {writes('b', 4)} }}")
    assert [written_by(names[name], device) for name in "ab"] == [3, 4]
    assert "three" not in names
    assert capsys.readouterr() == ("", "")


def test_the_line_holds_options(shell, device, tmp_path):
    (tmp_path / "my include").mkdir()
    (tmp_path / "my include" / "base.cuh").write_text("constexpr int base = 40;")
    cell = (
        f'%%cuda --use_fast_math -I "my include" -DMORE=2\n#include "base.cuh"\n{writes("a", "base + MORE")}'
    )
    assert written_by(run(shell, cell)["a"], device) == 42


@needs_compiler
@pytest.mark.parametrize("head", ["", "template <typename T> "], ids=["plain", "template"])
@pytest.mark.parametrize("mistake", ["*out = missing;", "*out = 1 +;"])
def test_a_mistake_shows_at_once_by_the_cells_line(shell, capsys, head, mistake):
    with pytest.raises(pk.CompileError, match=r"^cell\.cu:4: error"):
        run(shell, f"%%cuda\n\n{head}__global__ void a(float* out) {{\n  {mistake}\n}}")
    shown = capsys.readouterr().out
    assert shown.startswith("cell.cu:4: error")
    assert ".py" not in shown


def test_a_fault_in_the_emulator_gives_the_cells_line(shell):
    names = run(shell, "%%cuda\n__global__ void a(float* out) {\n  out[1] = 0;\n}")
    with pk.emulate(), pytest.raises(pk.KernelError, match=r"cell\.cu:3"):
        written_by(names["a"], "cpu")


def test_with_no_cuda_compiler_the_kernels_are_there_for_the_emulator(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    program = (
        "import sys; sys.modules['cupy'] = None; import torch, perfkit as pk\n"
        f"get_ipython().run_cell({DOUBLE!r}); x = torch.ones(1)\n"
        "with pk.emulate(): twice(x, x, grid=1, block=1); print(x.item())"
    )
    assert subprocess.check_output([*IPYTHON, "-c", program], text=True) == "2.0\n"


def test_a_cell_that_fails_does_not_leave_its_old_kernel(shell, device):
    run(shell, f"%%cuda\n{writes('a', 1)}")
    shell.run_cell(f"%%cuda\n{writes('a', 'missing')}")
    with pytest.raises(pk.CompileError, match=r"cell\.cu:2"):
        written_by(shell.user_ns["a"], device)


@pytest.mark.parametrize("head", ["", "template <int VALUE> "], ids=["macro", "template"])
def test_a_kernel_can_wait_for_its_defines(shell, device, head):
    names = run(shell, f"%%cuda\n{head}{writes('a', 'VALUE')}")
    assert written_by(names["a"], device, defines={"VALUE": 7}) == 7


def test_a_template_that_suits_only_some_arguments_is_no_mistake(shell, device):
    body = "static_assert(N % 32 == 0); *out = T(N) << 1;"
    names = run(shell, f"%%cuda\ntemplate <typename T, int N> __global__ void a(float* out) {{ {body} }}")
    assert written_by(names["a"], device, defines={"T": "int", "N": 32}) == 64


@needs_compiler
def test_a_misspelt_member_of_a_namespace_in_a_template_is_an_error_at_once(shell):
    with pytest.raises(pk.CompileError, match=r"^cell\.cu:2: error.*thread_idx"):
        run(shell, "%%cuda\ntemplate <typename T> __global__ void a(T* out) { out[pk::thread_idx()] = 0; }")


@needs_compiler
def test_a_mistake_that_hides_the_kernel_is_still_a_compile_error(shell):
    with pytest.raises(pk.CompileError, match=r"(?s)^cell\.cu:2: error.*The cell does not compile"):
        run(shell, "%%cuda\n__global__ void a(float* out {\n}")


@needs_compiler
def test_a_misspelled_constant_is_a_warning(shell, capsys):
    run(shell, f"%%cuda\nconstexpr int TILE = 4;\n{writes('a', 'TIEL')}")
    assert 'cell.cu:3: error: identifier "TIEL"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%cuda\n__device__ int one() { return 1; }", "no __global__ function"),
        (f"%%cuda\n// {writes('a', 1)}", "no __global__ function"),
        (f'%%cuda -I "my include\n{writes("a", 1)}', "No closing quotation"),
        (f"%%cuda a\n{writes('a', 1)}", "are compiler options"),
    ],
)
def test_a_cell_that_cannot_be_used_says_why(shell, cell, message):
    with pytest.raises(UsageError, match=message):
        run(shell, cell)


def test_names_that_python_cannot_take_are_changed(shell, device, capsys):
    kernels = [writes("lambda", 1), writes("torch", 2), f"namespace ops {{ {writes('pk', 3)} }}"]
    kernels += [f"namespace naive {{ {writes('a', 4)} }}", f"namespace tiled {{ {writes('a', 5)} }}"]
    names = run(shell, "import torch, perfkit as pk", "\n".join(["%%cuda", *kernels]))
    variables = ["lambda_", "torch_", "pk_", "naive_a", "tiled_a"]
    assert [written_by(names[variable], device) for variable in variables] == [1, 2, 3, 4, 5]
    assert (names["torch"], names["pk"]) == (torch, pk)
    printed = capsys.readouterr().out
    assert all(variable in printed for variable in variables)


def test_the_code_hash_follows_the_code_and_the_options_but_not_the_run(shell):
    cells = [
        DOUBLE,
        DOUBLE,
        DOUBLE.replace("T(2)", "T(3)"),
        DOUBLE.replace("%%cuda", "%%cuda --use_fast_math"),
    ]
    first, again, *changed = (run(shell, cell, OP)["op"].source_hash() for cell in cells)
    assert first == again
    assert first not in changed


def test_a_cells_kernel_runs_in_a_worker(shell, device):
    assert pk.sweep(run(shell, DOUBLE, OP)["op"], device=device, isolate=True, progress=False).passed
