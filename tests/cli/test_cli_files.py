"""perfkit run file.py:NAME, with --cases and --resume."""

import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import perfkit as pk
from tests.cli.test_cli import commands, perfkit

OP = """
import ctypes, os, pathlib, threading, torch, perfkit as pk
from my_sibling import FACTOR

lock = threading.Lock()  # which cannot be pickled
kernel = pk.Kernel("__global__ void k(const float* x, float* y, int f) { y[threadIdx.x] = f * x[threadIdx.x]; }", "k")

def inputs(n, dtype, device):
    if n == 3 and os.path.exists("hang"):
        pathlib.Path("pid").write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)  # holding the GIL
    return (torch.randn(n, dtype=dtype, device=device),)

def plain(x):
    with lock:
        return FACTOR * x

def cuda(x, factor=2):
    y = torch.empty(x.shape, device=x.device)
    kernel(x.contiguous(), y, factor, grid=1, block=len(x))
    return y

PLAIN = pk.Op("double", inputs, lambda x: 2 * x, {"plain": plain}, [{"n": n} for n in (1, 2, 3)], peers={})
CUDA = pk.Op("double", inputs, lambda x: 2 * x, {"cuda": cuda}, [{"n": 8}])
OFF = pk.Op("double", inputs, lambda x: 2 * x, {"off": lambda x: 3 * x}, [{"n": 8}], peers={})
SLOW = pk.Op("double", inputs, lambda x: 2 * x, {"slow": lambda x: 2 * x.repeat(1 << 18, 1).amax(0)}, [{"n": 8}])
WRONG = pk.Op("double", inputs, lambda x: 2 * x, {"cuda": lambda x: cuda(x, 3)}, [{"n": 8}])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my ops").mkdir()
    (tmp_path / "my ops" / "random.py.py").write_text(OP)
    (tmp_path / "my ops" / "my_sibling.py").write_text("FACTOR = 2")
    (tmp_path / "broken.py").write_text("\nimport no_such_module")
    (tmp_path / "cases.csv").write_text("n;dtype\n5;fp32\n7;float32\n")
    (tmp_path / "absurd.json").write_text('[{"n": 1000000000000000}]')


FILE = "my ops/random.py.py"


@pytest.mark.slow
def test_a_killed_or_interrupted_run_keeps_its_rows_and_leaves_no_worker(tmp_path):
    def stopped_by(number, *flags):
        command = [sys.executable, "-m", "perfkit", "run", f"{FILE}:PLAIN", "--out", "out", *flags]
        pid = tmp_path / "pid"
        with subprocess.Popen(command) as process:
            while not (pid.exists() and pid.read_text()):
                assert process.poll() is None
                time.sleep(0.1)
            worker = psutil.Process(int(pid.read_text()))
            process.send_signal(number)
        pid.unlink()
        _, alive = psutil.wait_procs([worker], timeout=3)
        assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
        return process.returncode

    (tmp_path / "hang").touch()
    assert stopped_by(signal.SIGKILL) == -signal.SIGKILL
    kept = pk.load("out").rows
    assert [row.case["n"] for row in kept] == [1, 2]
    assert stopped_by(signal.SIGINT, "--resume") == 130

    (tmp_path / "hang").unlink()
    result = perfkit("run", f"{FILE}:PLAIN", "--out", "out", "--resume", "--no-isolate")
    assert result.exit_code == 0, result.output
    assert pk.load("out").rows[:2] == kept
    assert len(pk.load("out").rows) == 3
    assert [path.name for path in (tmp_path / "out").glob("*.json")] == ["results.json"]


def test_an_interrupted_run_leaves_finished_results_as_they_were(tmp_path):
    finished = pk.Op("x", lambda dtype, device: torch.ones(1), torch.neg, {"a": torch.neg}, [{}])
    before = pk.sweep(finished, progress=False).save("out/results.json").read_bytes()
    (tmp_path / FILE).write_text(
        OP.replace('n == 3 and os.path.exists("hang"):', "n == 3:\n        raise KeyboardInterrupt")
    )
    for _ in range(2):
        assert perfkit("run", f"{FILE}:PLAIN", "--out", "out", "--no-isolate").exit_code == 130
    assert (tmp_path / "out" / "results.json").read_bytes() == before
    assert [len(pk.load(f"out/unfinished{suffix}.json").rows) for suffix in ("", ".old-1")] == [2, 2]

    (tmp_path / FILE).write_text(OP.replace("FACTOR * x", "x + x"))
    result = perfkit("run", f"{FILE}:PLAIN", "--out", "out", "--resume")
    assert result.exit_code == 2
    assert "have changed" in result.output


@pytest.mark.slow
def test_a_users_kernel_is_checked_with_or_without_a_gpu_and_its_report_runs_it_again(tmp_path):
    arguments = [f"{FILE}:CUDA", "--cases", "cases.csv", "--no-isolate"]
    result = perfkit("run", *arguments, "--out", "out")
    assert result.exit_code == 0, result.output
    assert pk.load("out").emulated != torch.cuda.is_available()
    (command,) = commands(tmp_path / "out")
    assert command == ["run", *arguments, "--out", "rerun"]
    assert perfkit(*command).exit_code == 0
    assert [(row.case, row.status) for row in pk.load("rerun").rows if row.role == "variant"] == [
        ({"n": 5}, "ok"),
        ({"n": 7}, "ok"),
    ]
    assert perfkit("run", f"{FILE}:WRONG", "--no-isolate").exit_code == 1


@pytest.mark.parametrize(("name", "status"), [("PLAIN", 2), ("OFF", 1)])
def test_a_case_that_cannot_be_made_is_bad_input_unless_a_variant_fails_on_another(tmp_path, name, status):
    (tmp_path / "cases.csv").write_text("n\n4\n-4\n")
    assert perfkit("run", f"{FILE}:{name}", "--cases", "cases.csv", "--no-isolate").exit_code == status


@pytest.mark.slow
def test_a_run_that_passes_says_so_if_its_report_does_not(tmp_path):
    result = perfkit("run", f"{FILE}:SLOW", "--no-isolate", "--out", "out")
    assert result.exit_code == 0
    assert "Failed: of 1 case, 1 slower. That does not set the exit status." in result.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("absent.py:OP", "No such file"),
        ("broken.py:OP", "failed at line 2. ModuleNotFoundError"),
        (f"'{FILE}:OP'", "has no 'OP'. Its Ops are: PLAIN, CUDA, OFF, SLOW, WRONG"),
        (f"'{FILE}'", "Name an Op"),
        (f"'{FILE}:plain'", "is a function, not a pk.Op"),
        (f"'{FILE}:PLAIN' --timeout 0", "positive number"),
        (f"'{FILE}:PLAIN' --cases absent.csv", "absent.csv"),
        (f"'{FILE}:PLAIN' --cases absurd.json --no-isolate", "Refused before anything was allocated"),
        ("lerp --cases cases.csv", "does not fit inputs"),
    ],
)
def test_bad_input_is_status_2(args, message):
    result = perfkit("run", *shlex.split(args))
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.slow
def test_stress_fails_a_kernel_that_the_sweep_passes_and_prints_a_test_that_runs(tmp_path):
    (tmp_path / "capped.py").write_text(
        "import threading, torch, perfkit as pk\n"
        "lock = threading.Lock()  # which cannot be pickled\n"
        "def inputs(dtype, device): return (torch.randn(8, dtype=dtype, device=device),)\n"
        "def mine(x):\n"
        "    with lock: return -x.clamp(max=1e4)\n"
        "CAPPED = pk.Op('neg', inputs, torch.neg, {'mine': mine}, [{}], peers={})\n"
        "RIGHT = pk.Op('neg', inputs, torch.neg, {'mine': torch.neg}, [{}], peers={})\n"
    )
    assert perfkit("run", "capped.py:RIGHT", "--stress", "--no-isolate").exit_code == 0
    result = perfkit("run", "capped.py:CAPPED", "--stress", "--stress-seconds", 600)
    assert result.exit_code == 1
    assert result.stdout.startswith("Passed")
    assert "FAILED: 1 finding (large)" in result.stdout
    test = result.stdout[result.stdout.index("import torch") : result.stdout.rindex("\n\n")]
    with pytest.raises(AssertionError, match="FAILED"):
        exec(f"{test}\ntest_neg_mine_large()", {})
    assert perfkit("run", "capped.py:RIGHT", "--stress-seconds", 5).exit_code == 2


@pytest.mark.slow
def test_no_check_gives_times_and_no_pass(tmp_path):
    (tmp_path / "off.py").write_text(
        "import torch, perfkit as pk\n"
        "def inputs(dtype, device): return (torch.randn(8, dtype=dtype, device=device),)\n"
        "OP = pk.Op('neg', inputs, torch.neg, {'off': torch.abs}, [{}], peers={})\n"
    )
    result = perfkit("run", "off.py", "--no-check", "--no-isolate", "--out", "out")
    assert result.exit_code == 1
    saved = pk.load("out")
    assert [(row.status, bool(row.timings)) for row in saved.rows] == [("unchecked", True)]
    assert "--no-check" in saved.command
