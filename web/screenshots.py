"""Retakes the viewer's screenshots in docs/images. Run `python -m web.screenshots` in the project root."""

import io
import tempfile
from pathlib import Path

from PIL import Image

import lesionfield as lf
from tests.support.viewer import MIN_VIEWING_MS, Page, Server, launch_chromium

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"


def save_screenshot(page: Page, name: str) -> None:
    """Save `page` as the image `name`, without the line that shows this machine's directory."""
    page.wait_until_saved()
    page.tab.locator(".files small").evaluate("line => (line.style.visibility = 'hidden')")
    page.tab.wait_for_timeout(3000)
    Image.open(io.BytesIO(page.tab.screenshot())).convert("RGB").save(IMAGES / f"{name}.png", optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        demo = Path(directory)
        phantoms = lf.demo(demo).phantoms
        page = Page(browser, (1400, 800), scale=1.5)

        with Server(demo / "lung") as server:
            page.open(server).wait_until_drawn()
            page.tab.mouse.move(*page.go_to(phantoms["lung"].click))
            save_screenshot(page, "viewer-pet-ct")

        with Server(demo / "liver") as server:
            page.open(server).wait_until_drawn()
            page.tab.get_by_label("Compare with", exact=True).select_option("jha2010")
            page.get_pane().locator(".comparison").wait_for()
            page.tab.mouse.move(*page.go_to(phantoms["liver"].click))
            save_screenshot(page, "viewer-dwi")

        with Server(demo / "liver-course") as server:
            page.open(server).wait_until_drawn()
            page.get_button("ADC").click()
            save_screenshot(page, "viewer-visits")

        rows = (f"patient-{n},scans/{scan}" for n, scan in enumerate(("lung-week-8", "lung", "lung"), 1))
        (demo / "cohort.csv").write_text("\n".join(["case,input", *rows]))
        lf.batch(demo / "cohort.csv", demo / "cohort", find=True, min_ml=0.5)
        with Server(demo / "cohort") as server:
            page.open(server).wait_until_drawn()
            page.tab.wait_for_timeout(MIN_VIEWING_MS)
            page.tab.keyboard.press("y")
            page.tab.get_by_text("Case 2 of 3").wait_for()
            save_screenshot(page, "viewer-worklist")


if __name__ == "__main__":
    main()
