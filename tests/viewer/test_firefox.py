"""The page's main path in a second browser."""

import os

import pytest

from tests.support.firefox import find_firefox, launch_firefox
from tests.support.viewer import Server, read_lesion_records

AXIAL, SAVED = "[data-plane=Axial]", ".save-state.saved .icon"
HIGHEST_RED = """
const canvas = arguments[0];
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
let highest = 0;
for (let index = 0; index < data.length; index += 4) highest = Math.max(highest, data[index]);
return highest;
"""


def test_page_renders_edits_and_saves_in_firefox(lung_result, tmp_path):
    if not find_firefox():
        (pytest.fail if os.environ.get("LESIONFIELD_CI") else pytest.skip)("needs firefox-esr")
    before = read_lesion_records(lung_result)[0]["measurements"]["volume_ml"]
    with Server(lung_result) as server, launch_firefox(tmp_path / "profile") as browser:
        browser("Navigate", url=server.address)
        for selector in (f"{AXIAL} canvas", f"{AXIAL} canvas + canvas", "[data-plane=MIP] canvas"):
            assert browser.run_script(HIGHEST_RED, browser.find(selector)) > 200
        browser.press("b")
        browser.drag(browser.find(f"{AXIAL} .contour.selected"), (0, 0), (30, 0), (60, 0))
        browser.find("[aria-label=Undo]:enabled")
        browser.find(SAVED)
        displayed = browser.run_script("return arguments[0].textContent", browser.find("article.lesion dd"))
    after = read_lesion_records(lung_result)[0]["measurements"]["volume_ml"]
    assert after > before and float(displayed.split()[0]) == pytest.approx(after, abs=0.051)
