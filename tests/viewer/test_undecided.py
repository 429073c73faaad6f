"""Deciding the undecided regions of `find` by keyboard."""

import numpy as np
import pytest

import lesionfield as lf
from tests.support.cohorts import make_sphere_mask, write_image
from tests.support.viewer import Server


def test_viewer_opens_on_undecided_regions_and_one_key_decides_each(page, tmp_path):
    lesion, included, excluded = make_sphere_mask(-24, 12), make_sphere_mask(4, 7), make_sphere_mask(28, 6)
    write_image(tmp_path / "pet.nii.gz", (1 + 7 * lesion + 12 * (included | excluded)).astype(np.float32))
    directory = lf.find(lf.read(pet=tmp_path / "pet.nii.gz", pet_units="suv")).save(tmp_path / "out")
    volume = page.tab.locator(".totals dt:text-is('Volume') + dd")

    with Server(directory) as server:
        page.open(server).wait_until_drawn()
        assert " to " in volume.inner_text()
        page.tab.get_by_text("2 undecided").wait_for()
        page.submit_edit(page.tab.keyboard.press, "l")
        page.tab.get_by_role("article", name="lesion 3").wait_for()
        page.submit_edit(page.tab.keyboard.press, "s")
        assert " to " not in volume.inner_text() and not page.tab.locator(".undecided").count()

    assert lf.load(directory).totals()["volume_ml"] == pytest.approx((lesion | included).sum() * 0.008)
