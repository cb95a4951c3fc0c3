"""An edit changes an Op's hash, so that its old rows are neither shown nor reused. Nothing else does."""

import itertools
import runpy

import pytest
import torch
from torch.utils.flop_counter import flop_registry

import perfkit as pk
from perfkit.fingerprint import code_hash
from perfkit.sweep import plan

FILE = """
import dataclasses, functools, types
import torch
import perfkit as pk

FACTOR = 2.0
SETTINGS = {"shift": 0.0, "calls": 0}
TILES = [16, 32]
NAMED = types.SimpleNamespace(power=1)
cache, seen, count = {}, [], 0
device = "cuda"
kernel = pk.Kernel("__global__ void k(float* x) { x[0] = 1; }", "k")

@dataclasses.dataclass
class Config:
    block: int = 128

config = Config()

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.act, self.runs = 1, torch.nn.LeakyReLU(1.0), 0

    def forward(self, x):
        self.runs += 1
        return self.act(x) * self.gain

scale = Scale()

class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 1

@functools.cache
def helper(n):
    return n - n

def compute(x, extra, spare=0):
    \"\"\"Twice x.\"\"\"
    global count
    count += 1
    SETTINGS["calls"] += 1
    seen.append(len(x))
    cache[len(x)] = (kernel, TILES, config.block, device)  # a comment
    return Identity.apply(scale(x)) ** NAMED.power * FACTOR + SETTINGS["shift"] + extra + helper(3) + spare

def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)

variants = {"mine": functools.partial(compute, extra=0), "other": lambda x: x + x, "third": lambda x: x * 2}
OP = pk.Op("double", inputs, lambda x: 2 * x, variants, [{"n": 8}], peers={})
"""

TRITON = """
import triton, triton.language as tl
import torch, perfkit as pk

SHIFT = tl.constexpr(0)

@triton.jit
def twice(x):
    return 2 * x + SHIFT

@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=4), triton.Config({"BLOCK": 128}, num_warps=8)], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, twice(tl.load(x + at, mask=at < n)), mask=at < n)

def mine(x):
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.contiguous(), y, len(x))
    return y

OP = pk.Op("double", lambda dtype, device: torch.ones(8, device=device), lambda x: 2 * x, {"mine": mine}, [{}])
"""


@pytest.fixture
def define(tmp_path):
    numbers = itertools.count()

    def run(source, old="", new=""):
        assert old in source
        path = tmp_path / f"op{next(numbers)}.py"
        path.write_text(source.replace(old, new))
        return runpy.run_path(str(path))["OP"]

    return run


def changed(before, after):
    found = []
    for portable in (True, False):
        old, new = before.code_hashes(portable), after.code_hashes(portable)
        found.append([name for name in before.variants if old[name] != new[name]])
    assert found[0] == found[1]
    assert (before.source_hash() != after.source_hash()) == bool(found[0])
    return found[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FACTOR = 2.0", "FACTOR = 3.0"),
        ('"shift": 0.0', '"shift": 0.5'),
        ("[16, 32]", "[32, 16]"),
        ("power=1", "power=2"),
        ("x[0] = 1;", "x[0] = 2;"),
        ("Config()", "Config(256)"),
        ("LeakyReLU(1.0)", "LeakyReLU(0.5)"),
        ("scale = Scale()", "scale = Scale(); scale.gain = 3"),
        ("grad * 1", "grad * 2"),
        ("n - n", "n + n"),
        ("extra=0", "extra=1"),
        ("spare=0", "spare=1"),
        ("functools.partial(compute, extra=0)", "torch.compile(functools.partial(compute, extra=0))"),
    ],
)
def test_an_edit_changes_the_hash_of_that_variant_alone(define, old, new):
    assert changed(define(FILE), define(FILE, old, new)) == ["mine"]


@pytest.mark.parametrize("variant", ["Identity.apply", "lambda x: identity(x)"])
def test_an_autograd_function_counts_where_only_its_apply_is_named(define, variant):
    source = FILE.replace("lambda x: x + x", variant).replace(
        "variants =", "identity = Identity.apply\nvariants ="
    )
    assert changed(define(source), define(source, "grad * 1", "grad * 2")) == ["mine", "other"]


@pytest.mark.slow
def test_a_table_counts_where_only_its_method_is_named(define):
    source = FILE.replace("x + x", "x * find('k')").replace("variants =", "find = {'k': 7}.get\nvariants =")
    assert changed(define(source), define(source, "'k': 7", "'k': 8")) == ["other"]


def test_what_another_library_registers_with_torch_is_no_edit(define, monkeypatch):
    source = "from torch.utils.flop_counter import flop_registry\n" + FILE
    op = define(source, "x + x", "x * bool(flop_registry)")
    before = op.code_hashes()
    monkeypatch.setitem(flop_registry, torch.ops.aten.relu, len)
    assert op.code_hashes() == before


def test_lambdas_on_one_line_are_told_apart(define):
    assert changed(define(FILE), define(FILE, "x + x", "x - x")) == ["other"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"), [("torch.randn", "torch.rand"), ("2 * x", "3 * x"), ("peers={}", "budget=2")]
)
def test_the_inputs_the_reference_and_the_budget_count_for_every_variant(define, old, new):
    assert changed(define(FILE), define(FILE, old, new)) == ["mine", "other", "third"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a comment", "another"),
        ("Twice x.", "Double it."),
        ("FACTOR =", "\n\nFACTOR  ="),
        ('"cuda"', '"cpu"'),
    ],
)
def test_comments_layout_and_the_machines_device_leave_a_recording_valid(define, old, new):
    assert define(FILE).source_hash() == define(FILE, old, new).source_hash()


def test_what_the_code_itself_writes_is_no_edit(define):
    fresh, used = define(FILE), define(FILE)
    assert pk.sweep(used, device="cpu", variants=["mine"], progress=False)
    assert changed(fresh, used) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("at < n)), mask", "at <= n)), mask"),
        ("2 * x + SHIFT", "3 * x + SHIFT"),
        ("constexpr(0)", "constexpr(1)"),
        ('"BLOCK": 128', '"BLOCK": 256'),
        ("num_warps=8", "num_warps=2"),
        ("% 2 == 0", "% 4 == 0"),
    ],
)
def test_triton_kernels_their_helpers_and_their_configs_count(define, old, new):
    pytest.importorskip("triton")
    assert changed(define(TRITON), define(TRITON)) == []
    assert changed(define(TRITON), define(TRITON, old, new)) == ["mine"]


def test_an_autotuners_config_that_is_edited_in_place_counts(define):
    pytest.importorskip("triton")
    op = define(TRITON)
    before = op.source_hash()
    op.variants["mine"].__globals__["kernel"].configs[0].kwargs["BLOCK"] = 32
    assert op.source_hash() != before


@pytest.mark.gpu
def test_running_an_autotuned_kernel_is_no_edit(define):
    fresh, used = define(TRITON), define(TRITON)
    assert pk.sweep(used, progress=False)
    assert changed(fresh, used) == []


def test_code_with_no_source_file_is_hashed_too():
    def op(factor):
        names = {}
        exec(f"calls = []\ndef mine(x):\n    calls.append(1)\n    return x * {factor}", names)
        return pk.Op("o", lambda dtype, device: torch.ones(2), torch.neg, {"mine": names["mine"]}, [{}])

    used = op(2)
    used.variants["mine"](1)
    assert (changed(op(2), used), changed(op(2), op(3))) == ([], ["mine"])


def test_a_custom_ops_body_counts(define):
    source = FILE.replace("lambda x: x * 2", "lambda x: torch.ops.hashed.twice(x)") + (
        '@torch.library.custom_op("hashed::twice", mutates_args=())\n'
        "def twice(x: torch.Tensor) -> torch.Tensor:\n    return x * 20"
    )
    before = define(source).source_hash()
    assert define(source, "x * 20", "x * 30").source_hash() != before


def test_only_the_edited_variant_is_measured_again(define):
    op, known = define(FILE), {}
    list(plan(op, device="cpu", known=known).steps())
    assert plan(op, device="cpu", known=known).to_measure() == {}
    op.variants["mine"].keywords["extra"] = 1
    assert plan(op, device="cpu", known=known).to_measure() == {0: ["mine"]}


def test_a_library_counts_by_name_in_any_folder_that_it_is_installed_in(tmp_path, monkeypatch):
    def hashes(name, installed):
        found = set()
        for factor in (2, 3):
            folder = tmp_path / f"{name}{factor}"
            (folder / "library-1.dist-info").mkdir(parents=True)
            (folder / "library-1.dist-info" / "RECORD").write_text("library.py,,\n" if installed else "")
            (folder / "library.py").write_text(f"def scale(x):\n    return {factor} * x\n")
            monkeypatch.syspath_prepend(folder)
            found.add(code_hash(runpy.run_path(str(folder / "library.py"))["scale"]))
        return len(found)

    assert (hashes("installed", True), hashes("beside", False)) == (1, 2)
