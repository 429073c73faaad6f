"""Runs `lesionfield view` and drives its page in Chromium, for tests, the benchmark and the screenshots."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import nibabel
import numpy as np

from lesionfield.model import Inputs
from lesionfield.viewer import serialisers
from lesionfield.viewer.workspace import Workspace

PLANES = ("Axial", "Coronal", "Sagittal")
MIN_VIEWING_MS = 500  # the page ignores a verdict on a case that has been visible for less
_OFFLINE_ARGUMENTS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
)
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_chromium():
    """Return the path of the browser named by CHROMIUM, or else of one on PATH."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE_ARGUMENTS)
        yield browser
        browser.close()


class Server:
    """A `lesionfield view` process, killed at the end of a `with` block."""

    def __init__(self, *args, cwd=None):
        arguments = [sys.executable, "-m", "lesionfield", "view", *map(str, args), "--no-browser"]
        self.process = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=cwd)
        self.address = self.process.stdout.readline().strip()
        assert self.address, "the viewer did not start"
        self.base_url, _, self.token = self.address.partition("/?token=")
        self.port = urlsplit(self.address).port

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def fetch(self, path, body=None, headers=None, **query):
        """Return the response's status, headers and content. Without `headers`, the token is sent."""
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = _NO_PROXY_OPENER.open(
                urllib.request.Request(f"{self.base_url}{path}?{urlencode(query)}", data, headers)
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def fetch_json(self, path, body=None, **query):
        status, _, content = self.fetch(f"/api/{path}", body, **query)
        assert status == 200, content
        return json.loads(content)


def read_lesion_records(directory):
    """Return the lesion records of `result.json` in `directory`."""
    return json.loads(Path(directory, "result.json").read_text("utf-8"))["lesions"]


def read_mask(directory):
    return np.asarray(nibabel.load(Path(directory, "mask.nii.gz")).dataobj)


class Editor:
    """Makes the page's requests without a page. A call edits the visit `index`, by default the last."""

    def __init__(self, source, output_directory=None, **options):
        self.workspace = Workspace(Inputs((str(source),)), output_directory, **options)
        self.index = len(self.session.scans) - 1

    @property
    def session(self):
        return self.workspace.screen.session

    @property
    def result(self):
        return self.session.state.get_result(self.index)

    def __call__(self, kind, b=None, **fields):
        edit = {"kind": kind, "lesion": "lesion 1"} | fields
        with self.workspace.use_scan(self.workspace.screen.first_id + self.index) as (session, index):
            session.check_unchanged()
            _, self.selected = session.apply_edit(index, session.state.revision, edit, b)
        return self.result

    def select_visit(self, index):
        self.index = index
        return self

    def draw_stroke(self, point, erase=False):
        return self("stroke", points=[point], radius_mm=6, erase=erase, normal=(0, 0, 1))

    def get_findings(self):
        return serialisers.serialise_snapshot(self.session, self.session.state)["findings"][self.index]

    def save(self):
        with self.workspace.use_scan(self.workspace.screen.first_id) as (session, _):
            return serialisers.serialise_saved_state(session, self.workspace.save(session))


class Page:
    """A page object. `tab` is Playwright's page, and `errors` collects its script and CSP errors."""

    def __init__(self, browser, size=(1280, 720), scale=1):
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.tab = self.context.new_page()
        self.tab.set_default_timeout(30_000)
        self.errors = []
        self.tab.on("pageerror", lambda error: self.errors.append(str(error)))
        self.tab.on(
            "console", lambda message: "Content Security" in message.text and self.errors.append(message.text)
        )

    def open(self, server):
        self.server = server
        self.tab.goto(server.address)
        return self

    def get_pane(self, name="Axial", column=0):
        return self.tab.locator(f"[data-plane={name}]").nth(column)

    def get_button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def wait_until_drawn(self):
        """Wait for an image in every pane."""
        self.tab.wait_for_selector(".pane canvas")
        self.tab.wait_for_selector(".pane:not(:has(canvas))", state="detached")

    def wait_until_saved(self):
        """Wait until the page says that the last edit is on disk."""
        self.tab.wait_for_selector(".save-state.saved .icon")

    def read_number(self, label):
        """Return the selected lesion's measurement `label`."""
        return float(self.tab.locator(f"article.lesion dt:text-is('{label}') + dd").inner_text().split()[0])

    def submit_edit(self, action, *args, **options):
        """Call `action`, which sends an edit, wait until it is saved, and return the server's response."""
        with self.tab.expect_response("**/edit?*") as response:
            action(*args, **options)
        assert response.value.ok, response.value.text()
        self.tab.wait_for_selector(".save-state.saved", state="attached")
        return response.value.json()

    def submit_rejected_edit(self, action, *args):
        """Call `action`, which sends an edit that is rejected, and return the message on the page."""
        with self.tab.expect_response("**/edit?*") as response:
            action(*args)
        assert not response.value.ok
        self.tab.get_by_role("alert").get_by_text(response.value.text()).wait_for()
        self.tab.keyboard.press("Escape")
        return response.value.text()

    def read_slice_number(self, axis=0, column=0):
        return int(self.get_pane(PLANES[axis], column).locator("h2 span").text_content().split()[0])

    def download(self, label):
        with self.tab.expect_download() as started:
            self.get_button(label).click()
        return Path(started.value.path())

    def go_to(self, position, axis=0, column=0):
        """Step to the slice that contains `position` by keyboard, and return its screen coordinates."""
        visit = int(self.tab.locator(".visit").nth(column).get_attribute("data-visit"))
        frame = self.server.fetch_json("screen")["scans"][visit]["frame"]
        index = np.array(frame["axes"]) @ np.subtract(position, frame["origin"]) / frame["spacing_mm"]
        pane, target_number = self.get_pane(PLANES[axis], column), round(index[axis]) + 1
        pane.hover()
        if self.tab.locator(".visit").count() > 1:
            self.tab.locator(".visit > header").nth(column).click(position={"x": 200, "y": 10})
        steps = target_number - self.read_slice_number(axis, column)
        for key, count in zip(("Page", "Arrow"), divmod(abs(steps), 10), strict=True):
            for _ in range(count):
                self.tab.keyboard.press(key + ("Down" if steps > 0 else "Up"))
        pane.locator(f"h2 span:text-is('{target_number} / {frame['shape'][axis]}')").wait_for()
        down, right = np.delete((index + 0.5) / frame["shape"], axis)
        box = pane.locator("canvas").first.bounding_box()
        return box["x"] + right * box["width"], box["y"] + down * box["height"]

    def click_at(self, position, axis=0, column=0):
        self.tab.mouse.click(*self.go_to(position, axis, column))

    def drag(self, start, end, button="left"):
        self.tab.mouse.move(*start)
        self.tab.mouse.down(button=button)
        self.tab.mouse.move(*end, steps=4)
        self.tab.mouse.up(button=button)
