"""Scratch git repositories with files of Ops."""

import os
import subprocess

# With no GPU, an Op whose recording is absent is checked and not timed, so no verdict here depends on a time.
OP = """import torch, perfkit as pk
def inputs(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)
def mine(x):
    return {body}
cases = [{{"n": 4}}, {{"n": 8}}]
OP = pk.Op({name!r}, inputs, lambda x: 2 * x, {{"mine": mine}}, cases, peers={{}}, recorded="none.json")
"""


def write_op(path, name=None, body="x + x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(OP.format(name=name or path.stem, body=body))
    return path


def git(folder, *args):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    settings = [
        "-c",
        "user.name=An Author",
        "-c",
        "user.email=author@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    return subprocess.check_output(["git", *settings, *args], cwd=folder, env=environment, text=True).strip()


def commit(folder):
    """Commit all that is in `folder`, which becomes a repository if it is none, and return the hash."""
    git(folder, "init", "--quiet", "--initial-branch=secret-branch")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=A change")
    return git(folder, "rev-parse", "HEAD")
