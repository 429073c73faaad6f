"""The viewer on a whole body, timed in Chromium: the first image, a click's contour, and the next case."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import lesionfield as lf
from benchmarks.timing import Row, get_whole_body_study
from tests.support.viewer import Page, Server, launch_chromium

_CLICK_COUNT = 15
_PRESS_MS = 80  # the duration of a mouse press; segmentation starts on button down
_CASE_COUNT = 4
_THINK_TIME_S = 2.0  # the minimum delay before a user's first click or review

# Each timer stops when the element is in the DOM, just before the browser paints it in software.
_TIMER_SCRIPT = """
window.clickToContour = [];
window.keyToCase = [];
let released, pressed, left;
addEventListener("pointerup", (event) => (released = event.timeStamp), true);
addEventListener("keydown", (event) => {
  if (event.key === "y") [pressed, left] = [event.timeStamp, document.querySelector(".visit")];
}, true);
new MutationObserver(() => {
  const contour = document.querySelector("[data-plane=Axial] .contour");
  if (document.querySelector("[data-plane=Axial] canvas")) window.firstImage ??= Date.now() / 1000;
  if (released && contour) {
    clickToContour.push((performance.now() - released) / 1000);
    released = undefined;
  }
  if (pressed && !left.isConnected && contour && !document.querySelector(".pane:not(:has(canvas))")) {
    keyToCase.push((performance.now() - pressed) / 1000);
    pressed = undefined;
  }
}).observe(document, { childList: true, subtree: true });
"""


def run() -> list[Row]:
    directory, click = get_whole_body_study()
    with launch_chromium() as browser, tempfile.TemporaryDirectory() as output_directory:
        page = Page(browser)
        page.tab.add_init_script(_TIMER_SCRIPT)
        return [
            *_time_clicks(page, directory, click, Path(output_directory, "result")),
            _time_case_switch(page, directory, click, Path(output_directory)),
        ]


def _time_clicks(page: Page, directory: Path, click: tuple[float, ...], output_directory: Path) -> list[Row]:
    rng, start, server_mb = np.random.default_rng(0), time.time(), 0.0
    with Server(directory, "-o", output_directory) as server:
        page.open(server).wait_until_drawn()
        first_image_s = page.tab.evaluate("firstImage") - start
        for number in range(_CLICK_COUNT):
            position = page.go_to(click + rng.uniform(-6, 6, 3))  # a new voxel each time avoids the cache
            time.sleep(0.3 if number else _THINK_TIME_S)
            page.submit_edit(page.tab.mouse.click, *position, delay=_PRESS_MS * (number % 2))
            page.submit_edit(page.tab.keyboard.press, "Delete")
            server_mb = max(server_mb, _get_rss_mb(server))
        first_s, *later_s = page.tab.evaluate("clickToContour")
        page_mb = page.tab.evaluate("performance.memory.usedJSHeapSize") / 1e6
    return [
        Row(
            "view: first image of a whole-body PET/CT",
            first_image_s,
            note="from the command, browser already open",
        ),
        Row(
            "view: first click to its contour",
            first_s,
            note=f"after {_THINK_TIME_S:g} s on the lesion's slice",
        ),
        Row(
            "view: later click to its contour",
            statistics.median(later_s[1::2]),
            note=f"median of {len(later_s) // 2}; server {server_mb:.0f} MB, page {page_mb:.0f} MB",
            headline=True,
        ),
        Row(
            f"view: the same, with the button held for {_PRESS_MS} ms",
            statistics.median(later_s[::2]),
            note="from its release",
        ),
    ]


def _time_case_switch(page: Page, directory: Path, click: tuple[float, ...], output_directory: Path) -> Row:
    rows = (f"case-{number},{directory},{' '.join(map(str, click))}\n" for number in range(_CASE_COUNT))
    (output_directory / "cases.csv").write_text("case,input,at\n" + "".join(rows))
    lf.batch(output_directory / "cases.csv", output_directory / "cohort")
    server_mb = 0.0
    with Server(output_directory / "cohort") as server:
        page.open(server).wait_until_drawn()
        for number in range(1, _CASE_COUNT):
            time.sleep(2 * _THINK_TIME_S)
            server_mb = max(server_mb, _get_rss_mb(server))
            page.tab.keyboard.press("y")
            while page.tab.evaluate("keyToCase.length") < number:
                time.sleep(0.5)
        times_s = page.tab.evaluate("keyToCase")
    note = f"median of {len(times_s)}, after {2 * _THINK_TIME_S:g} s on each; server {server_mb:.0f} MB"
    return Row("view: accept a whole body to the next on screen", statistics.median(times_s), note=note)


def _get_rss_mb(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6
