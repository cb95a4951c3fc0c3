"""An op's code hashes cover all of its kernels, and do not depend on what has been run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from perfkit import Kernel, ops, shipped
from perfkit.fingerprint import reachable
from perfkit.kernel.source import INCLUDE_FOLDER

FOLDER = Path(ops.__file__).parent
# In a new process, so that every cache starts empty. Launches are planned, but nothing is compiled or run.
USE_EVERY_OP = """
import torch
import perfkit as pk
from perfkit import shipped

pk.kernel.emulator.run = lambda *args: None
torch.compile = lambda fn, **options: fn
ops = [shipped.load(name) for name in shipped.NAMES]
before = [op.code_hashes() for op in ops]
for op in ops:
    args = op.make(op.small_cases[0], "float32", torch.device("cpu"))
    with pk.emulate():
        for fn in op.functions.values():
            fn(*args).sum().backward()
for op, hashes in zip(ops, before):
    assert op.code_hashes() == hashes, op.name
"""


def kernel_texts(name):
    return "".join(obj.text() for obj in reachable(shipped.load(name).variants) if isinstance(obj, Kernel))


@pytest.mark.parametrize(
    ("name", "folder"), [*((name, name) for name in shipped.NAMES), ("expand_as", "_broadcast")]
)
def test_every_kernel_file_is_reached_from_its_op(name, folder):
    texts, files = kernel_texts(name), sorted((FOLDER / folder).glob("*.cu*"))
    assert files
    assert [path.name for path in files if path.read_text(encoding="utf-8") not in texts] == []


@pytest.mark.parametrize("name", shipped.NAMES)
def test_the_header_that_every_kernel_gets_is_hashed(name):
    header = (INCLUDE_FOLDER / "perfkit.cuh").read_text(encoding="utf-8")
    assert header in kernel_texts(name) + shipped.load(name).source_bytes().decode()


@pytest.mark.slow
def test_using_an_op_does_not_change_its_hashes():
    done = subprocess.run([sys.executable, "-c", USE_EVERY_OP], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_hashes_do_not_depend_on_where_perfkit_is(tmp_path):
    shutil.copytree(FOLDER.parent, tmp_path / "perfkit")
    code = "from perfkit import shipped; print([shipped.load(name).code_hashes() for name in shipped.NAMES])"
    (tmp_path / "data").symlink_to(FOLDER.parents[1] / "data")
    moved = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert moved == f"{[shipped.load(name).code_hashes() for name in shipped.NAMES]}\n"
