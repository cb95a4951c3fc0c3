"""Set up .venv in this checkout if need be, and run something in it. Needs only Python 3.11 or later.

python dev.py lab     open the notebooks in JupyterLab
python dev.py test    run the tests; other arguments go to pytest
python dev.py quick   run only the fast tests
python dev.py lint    run ruff, mypy and import-linter
"""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
COMMANDS = {
    "lab": [["perfkit", "lab"]],
    "test": [["pytest", "-n", "auto", "--maxprocesses", "4"]],
    "quick": [["pytest", "-n", "auto", "--maxprocesses", "4", "-m", "not (slow or gpu or recorded)"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports", "--no-cache"]],
}


def set_up() -> None:
    stamp, wanted = (
        VENV / "perfkit-installed",
        hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest(),
    )
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Setting up .venv. The first time, torch is a download of several GB.", flush=True)
    venv.create(VENV, with_pip=True, symlinks=True)
    install("dev")
    # Which CuPy fits is known only once pip has chosen a torch.
    ask = "import torch; print((torch.version.cuda or '').partition('.')[0])"
    if major := subprocess.check_output([PYTHON, "-c", ask], text=True).strip():
        install("cu13,nvcc" if major == "13" else f"cu{major}")
    stamp.write_text(wanted)


def install(extra: str) -> None:
    subprocess.run([PYTHON, "-m", "pip", "install", "--editable", f".[{extra}]"], cwd=ROOT, check=True)


def main(name: str = "", *more: str) -> int | str:
    if name not in COMMANDS or sys.version_info < (3, 11):
        return __doc__
    try:
        set_up()
        for program, *arguments in COMMANDS[name]:
            subprocess.run([VENV / "bin" / program, *arguments, *more], cwd=ROOT, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
