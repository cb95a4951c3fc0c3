"""The workflows of docs/ci.md are valid, and their own commands pass a good commit and fail a bad one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.scratch import commit, write_op
from tests.test_docs import ROOT, follow

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a project"
    follow(ROOT / "docs" / "ci.md", folder)
    write_op(folder / "kernels" / "first.py")
    write_op(folder / "kernels" / "second.py")
    return folder


def run_job(project, workflow):
    """Run the commands after the install step, as GitHub does. Return the exit statuses and the job's summary."""
    [job] = yaml.safe_load((project / ".github" / "workflows" / workflow).read_text())["jobs"].values()
    temporary = project.with_name("runner temp")
    temporary.mkdir()
    environment = os.environ | {
        "RUNNER_TEMP": str(temporary),
        "GITHUB_STEP_SUMMARY": str(temporary / "summary.md"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    statuses = []
    for step in job["steps"]:
        if "run" in step and step.get("id") != "install" and ("if" in step or not any(statuses)):
            statuses.append(
                subprocess.run(["bash", "-e", "-c", step["run"]], cwd=project, env=environment).returncode
            )
    return statuses, (temporary / "summary.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, which conda-forge has")
def test_actionlint_accepts_both(project):
    files = list((project / ".github" / "workflows").iterdir())
    assert len(files) == 2
    subprocess.run(["actionlint", *files], cwd=project, check=True)


def test_the_gpu_job_passes_a_good_commit_against_its_base_and_its_pin(project):
    first = commit(project)
    (project / ".perfkit-baseline").write_bytes(f"{first}\r\n".encode())
    write_op(project / "kernels" / "first.py", body="x * 2")
    second = commit(project)
    statuses, summary = run_job(project, "kernels-gpu.yml")
    assert statuses == [0, 0]
    for words in ("**Passed:** of 2 Ops, 2 passed.", f"commit {first[:12]}.", f"commit {second[:12]}."):
        assert summary.count(words) == 2


def test_the_gpu_job_fails_a_bad_commit_that_only_the_comparison_can_see(project):
    commit(project)
    (project / "kernels" / "second.py").unlink()
    commit(project)
    statuses, summary = run_job(project, "kernels-gpu.yml")
    assert statuses == [0, 1]
    assert "**Failed:** of 2 Ops, 1 missing (second), 1 passed." in summary


@pytest.mark.parametrize(("body", "status", "verdict"), [("x * 2", 0, "Passed"), ("x * 3", 1, "Failed")])
def test_the_job_with_no_gpu_fails_a_wrong_commit_and_reports_either_way(project, body, status, verdict):
    commit(project)
    write_op(project / "kernels" / "first.py", body=body)
    second = commit(project)
    statuses, summary = run_job(project, "kernels-cpu.yml")
    assert statuses == [status]
    assert f"**{verdict}:** of 2 Ops" in summary
    assert second[:12] in summary
