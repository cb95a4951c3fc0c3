"""pk.explore as its user meets it: in JupyterLab, in Chromium."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import perfkit as pk

PATIENCE_MS = 90_000  # for a machine that is busy with the other tests
CELL = """
import time, torch, perfkit as pk

def slow(x):
    time.sleep(0.02)
    return x + x

op = pk.Op(
    "double",
    inputs=lambda shape, dtype, device: (torch.randn(shape, dtype=dtype, device=device),),
    reference=lambda x: 2 * x,
    variants={"slow": slow},
    peers={},
    cases=[{"shape": [4, 8]}],
)
pk.explore(op, device="cpu")
"""


@contextlib.contextmanager
def jupyterlab(folder):
    """A server on this machine alone, with settings of its own. Yields its address and token."""
    homes = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(folder / ".home" / name) for name in homes}
    environment["PYTHONPATH"] = str(Path(pk.__file__).parents[1])
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    command += ["--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    settings = folder / ".home/JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(
        '{"fetchNews": "false"}'
    )  # or it asks, over the page
    server = subprocess.Popen(command, cwd=folder, env=environment)
    try:
        yield wait_for(lambda: json.loads(next(folder.glob(".home/*/jpserver-*.json")).read_text()))
    finally:
        server.kill()  # a polite end can wait for ever on the open page, and a kernel follows its server
        server.wait()


def wait_for(read):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while time.monotonic() < deadline:
        with contextlib.suppress(StopIteration, ValueError):
            return read()
        time.sleep(0.1)
    return read()


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if chromium is None:
        (pytest.fail if os.environ.get("PERFKIT_REQUIRE_BROWSER") else pytest.skip)(
            "needs chromium on the PATH"
        )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1300, "height": 1500}
        )
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page


def open_notebook(page, server, name):
    page.goto(f"{server['url']}lab/tree/{name}?token={server['token']}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def command(page, name):
    page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)


def test_change_a_shape_run_cancel_export_and_reopen(page, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "try.ipynb")
    panel, figure = page.locator(".pk-explorer"), page.locator(".jp-RenderedImage img")

    def button(name):
        return panel.get_by_role("button", name=name, exact=True)

    def enter(label, text):
        field = panel.get_by_label(label, exact=True).first
        field.fill(text)
        field.press("Enter")

    @contextlib.contextmanager
    def redrawn(image):
        before = image.get_attribute("src")
        yield
        expect(image).not_to_have_attribute("src", before)
        expect(button("Cancel")).to_be_disabled()

    with jupyterlab(tmp_path) as server:
        open_notebook(page, server, "try.ipynb")
        command(page, "notebook:run-all-cells")
        expect(panel).to_contain_text("Measured now on CPU")

        enter("shape", "<b>3</b>")
        expect(panel).to_contain_text("shape: '<b>3</b>' is not a shape")
        with redrawn(figure):
            enter("shape", "3x5")

        # 200 points take a minute, so this sweep ends only by Cancel.
        panel.locator("select").nth(1).select_option("shape[0]")
        panel.locator("select").nth(2).select_option("linear")
        enter("to", "200")
        expect(panel).to_contain_text("of the 200 rows")
        before = figure.get_attribute("src")
        button("Run").click()
        expect(panel).to_contain_text(re.compile(r"\D([4-9]|\d\d) / 200 running"))
        expect(figure).not_to_have_attribute("src", before)
        button("Cancel").click()
        expect(panel).to_contain_text("Cancelled after")
        expect(button("Cancel")).to_be_disabled()
        kept = int(re.search(r"Cancelled after (\d+) of 200", panel.inner_text())[1])

        button("Export").click()
        expect(panel).to_contain_text(f"Exported {kept} rows")
        exported = tmp_path / "double-report"
        shapes = [row.case["shape"] for row in pk.load(exported / "results.json").rows]
        assert shapes == [[rows, 5] for rows in range(1, kept + 1)]
        assert {"report.md", "view.png", "view.svg"} <= {path.name for path in exported.iterdir()}

        with redrawn(figure):
            button("error").click()
        last = figure.get_attribute("src")
        command(page, "docmanager:save")

        # With the kernel still running, a reloaded page gets a working panel back.
        open_notebook(page, server, "try.ipynb")
        expect(panel.locator("img")).to_be_visible()
        expect(figure).to_be_hidden()
        page.wait_for_function("document.querySelector('.pk-explorer img').naturalWidth > 0")
        with redrawn(panel.locator("img")):
            button("time").click()

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        open_notebook(page, server, "try.ipynb")
        expect(figure).to_be_visible()
        expect(figure).to_have_attribute("src", last)
