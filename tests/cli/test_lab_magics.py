"""The kernels of `perfkit lab` know perfkit's magics from the start, and nothing else about them changes."""

import contextlib
import json
from urllib.request import Request, urlopen

import pytest
from jupyter_client import BlockingKernelClient

from perfkit.cli.kernel_spec import KernelSpecWithMagics
from perfkit.learn import exercise
from tools.browser import PATIENCE_MS, lab

_PATIENCE_S = PATIENCE_MS / 1000


@contextlib.contextmanager
def new_kernel(server, folder):
    """Yield a function that runs a cell in a new kernel of the server, and returns the text of its outputs."""
    request = Request(f"{server['url']}api/kernels?token={server['token']}", b"{}")
    kernel = json.load(urlopen(request, timeout=_PATIENCE_S))["id"]
    client = BlockingKernelClient()
    client.load_connection_file(str(folder / ".home" / "JUPYTER_RUNTIME_DIR" / f"kernel-{kernel}.json"))
    client.start_channels()

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=_PATIENCE_S)["content"]
        assert reply["status"] == "ok", reply
        outputs = [message["content"] for message in messages]
        return "".join(
            output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs
        )

    try:
        client.wait_for_ready(timeout=_PATIENCE_S)
        yield run
    finally:
        client.stop_channels()


@pytest.mark.slow
def test_a_cell_of_cuda_c_can_be_the_first_that_is_run(tmp_path):
    profile = tmp_path / ".home" / "IPYTHONDIR" / "profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text("c.MagicsManager.lazy_magics = {'mine': 'my_extension'}")
    with lab(tmp_path) as server:
        with new_kernel(server, tmp_path) as run:
            assert run("import sys; {'perfkit', 'torch'} & set(sys.modules)") == "set()"
            assert run("get_ipython().magics_manager.lazy_magics['mine']") == "'my_extension'"
            assert "Solved" in run(f"%%exercise bounds\n{exercise('bounds').solution}")
            assert run("%load_ext perfkit.learn\nfrom perfkit import learn") == ""
            assert run("learn.answers['bounds'].status") == "'solved'"
        with new_kernel(server, tmp_path) as run:
            run("%%cuda\n__global__ void clear(float* x) { x[0] = 0; }")
            assert run("type(clear).__name__") == "'Kernel'"


@pytest.mark.parametrize(
    "argv",
    [
        ["R", "--slave", "-e", "IRkernel::main()", "--args", "{connection_file}"],
        ["python", "-m", "ipykernel_launcher", "--IPKernelApp.code_to_run=mine()"],
    ],
)
def test_another_language_and_a_users_own_start_code_are_left_alone(argv):
    assert KernelSpecWithMagics(argv=argv).argv == argv
