"""pk.explore as its user meets it: in JupyterLab, in Chromium."""

import contextlib
import os
import re
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import perfkit as pk
from tools.browser import KERNEL_IS_IDLE, PATIENCE_MS, chromium, lab

pytestmark = pytest.mark.slow

OP_CELL = """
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
pk.sweep(op, device="cpu")
"""
CELLS = [OP_CELL, 'pk.explore(op, device="cpu")']
RERUN = "For its controls, run the cells above"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """JupyterLab on this machine alone, with settings of its own. Yields its address, token and folder."""
    with lab(tmp_path_factory.mktemp("jupyterlab")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    if chromium() is None:
        (pytest.fail if os.environ.get("PERFKIT_REQUIRE_BROWSER") else pytest.skip)(
            "needs chromium on the PATH"
        )
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE_MS)
        yield playwright.chromium.launch(executable_path=chromium())


class Notebook:
    """An open notebook, on a laptop's screen."""

    def __init__(self, page, server, name):
        self.page, self.server, self.name = page, server, name
        self.path = Path(server["root_dir"]) / f"{name}.ipynb"
        self.panel, self.figure = page.locator(".pk-explorer"), page.locator(".jp-RenderedImage img")
        self.text = page.locator(".jp-Notebook")

    def open(self):
        """In a workspace of its own, so that no other test's notebook is opened too."""
        url, token = self.server["url"], self.server["token"]
        self.page.goto(f"{url}lab/workspaces/{self.name}/tree/{self.path.name}?token={token}")
        self.page.wait_for_function(KERNEL_IS_IDLE)

    def run_all(self, cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.path)
        self.open()
        self.command("notebook:run-all-cells")
        expect(self.figure).to_be_visible()
        expect(self.panel).to_be_visible()

    def command(self, name):
        self.page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)

    def session(self, call):
        self.page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{call} }}")

    def button(self, name):
        return self.panel.get_by_role("button", name=name, exact=True)

    def enter(self, label, text):
        field = self.panel.get_by_label(label, exact=True).first
        field.fill(text)
        field.press("Enter")

    @contextlib.contextmanager
    def redrawn(self, image):
        before = image.get_attribute("src")
        yield
        expect(image).not_to_have_attribute("src", before)
        expect(self.button("Cancel")).to_be_disabled()

    def expect_clean(self):
        self.page.wait_for_timeout(2500)  # JupyterLab looks for a widget's model for 2 s before it complains
        assert not re.search("Error displaying widget|Loading widget|VBox", self.text.inner_text())
        expect(self.page.locator(".jupyter-widgets-disconnected:visible")).to_have_count(0)

    def expect_at_rest(self, source):
        """The figure and what to run, in place of the panel."""
        expect(self.text).to_contain_text(RERUN, use_inner_text=True)
        expect(self.panel).to_be_hidden()
        expect(self.figure).to_be_visible()
        expect(self.figure).to_have_attribute("src", source)
        self.expect_clean()
        assert self.text.inner_text().count(RERUN) == 1


@pytest.fixture
def notebook(browser, server, request):
    with contextlib.closing(browser.new_page(viewport={"width": 1280, "height": 720})) as page:
        page.set_default_timeout(PATIENCE_MS)
        yield Notebook(page, server, request.node.name[5:25])


def test_drag_the_slider(notebook):
    notebook.run_all(CELLS)
    handle, mouse = notebook.panel.locator(".noUi-handle, .ui-slider-handle"), notebook.page.mouse
    with notebook.redrawn(notebook.figure):
        handle.hover()
        mouse.down()
        mouse.move(0, handle.bounding_box()["y"], steps=20)
        expect(notebook.panel.get_by_label("shape", exact=True)).to_have_value("[4,1]")
    mouse.up()


def test_change_a_shape_run_cancel_and_export(notebook):
    panel, figure, button = notebook.panel, notebook.figure, notebook.button
    notebook.run_all(CELLS)
    expect(panel).to_contain_text("Measured now on CPU")
    preset = panel.locator("select").first

    notebook.enter("shape", "<b>3</b>")
    expect(panel).to_contain_text("shape: '<b>3</b>' is not a shape")
    button("Export").click()
    expect(panel).to_contain_text("Nothing was exported")
    expect(preset).to_have_value(re.compile("^edited"))
    preset.select_option(index=0)
    expect(panel.get_by_label("shape", exact=True)).to_have_value("[4,8]")
    with notebook.redrawn(figure):
        notebook.enter("shape", "3x5")

    # 200 points take a minute, so this sweep ends only by Cancel.
    panel.locator("select").nth(1).select_option("shape[0]")
    panel.locator("select").nth(2).select_option("linear")
    notebook.enter("to", "200")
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
    expect(panel).to_contain_text(f"Exported {kept} rows of an unfinished sweep")
    exported = notebook.path.with_name("double-explorer-1")
    assert [row.case["shape"] for row in pk.load(exported).rows] == [[rows, 5] for rows in range(1, kept + 1)]
    assert {"report.md", "view.png", "view.svg"} <= {path.name for path in exported.iterdir()}
    with notebook.redrawn(figure):
        button("error").click()
    expect(panel).not_to_contain_text("Exported")

    top, bottom = panel.bounding_box(), figure.bounding_box()
    assert bottom["y"] + bottom["height"] - top["y"] <= notebook.text.bounding_box()["height"]


def test_reload_restart_and_reopen_leave_a_clean_page(notebook):
    panel, figure = notebook.panel, notebook.figure
    notebook.run_all(CELLS)
    with notebook.redrawn(figure):
        notebook.button("error").click()
    saved = figure.get_attribute("src")
    notebook.command("docmanager:save")

    # With the kernel still running, a reloaded page gets a working panel back.
    notebook.open()
    expect(panel).to_contain_text("saving keeps the figure from before", use_inner_text=True)
    expect(figure).to_be_hidden()
    notebook.page.wait_for_function("document.querySelector('.pk-explorer img').naturalWidth > 0")
    with notebook.redrawn(panel.locator("img")):
        notebook.button("time").click()
    notebook.expect_clean()
    assert RERUN not in notebook.text.inner_text()

    notebook.session("restartKernel()")
    notebook.expect_at_rest(saved)
    notebook.command("docmanager:save")
    notebook.open()
    notebook.expect_at_rest(saved)

    notebook.command("notebook:run-all-cells")
    expect(panel).to_be_visible()
    expect(figure).to_be_visible()
    saved = figure.get_attribute("src")
    notebook.command("docmanager:save")
    notebook.session("shutdown()")
    notebook.expect_at_rest(saved)

    # Opened with no kernel: the notebook itself, and a copy that is not trusted, as someone else's is not.
    copy = nbformat.read(notebook.path, as_version=4)
    copy.cells[0].source += "# An edit breaks the notebook's signature."
    nbformat.write(copy, notebook.path.with_name("copy.ipynb"))
    for name in (notebook.path.name, "copy.ipynb"):
        notebook.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
        notebook.page.evaluate(
            "path => void jupyterapp.commands.execute('docmanager:open',"
            " {path, kernelPreference: {shouldStart: false, canStart: false}})",
            name,
        )
        notebook.expect_at_rest(saved)


def test_why_view_explains_on_demand_and_exports(notebook):
    panel, button = notebook.panel, notebook.button
    opened = "with pk.emulate():\n    panel = pk.explore(transposes())\npanel"
    notebook.run_all(["import perfkit as pk\nfrom tests.transposes import transposes", opened])
    with notebook.redrawn(notebook.figure):
        button("why").click()
    expect(panel).to_contain_text("direct: Uncoalesced in direct")
    expect(panel).to_contain_text("//see <b> and @octocat")
    expect(button("Cancel")).to_be_disabled()
    button("Export").click()
    expect(panel).to_contain_text("Exported 2 rows")
    assert (
        "No longer found: uncoalesced"
        in notebook.path.with_name("transpose-explorer-1").joinpath("report.md").read_text()
    )
    button("error").click()
    expect(panel).not_to_contain_text("Uncoalesced")
    notebook.expect_clean()
