import numpy as np
import pytest
from PIL import Image

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model.palette import get_label_colour
from lesionfield.reports.explain import write_steps


@pytest.mark.parametrize(
    ("method", "make_phantom"),
    [("guo2014", phantoms.simulate_lung_pet_ct), ("jha2010", phantoms.simulate_liver_dwi)],
)
def test_steps_are_drawn_with_contours(method, make_phantom, tmp_path):
    phantom = make_phantom(size="small")
    lesion = lf.segment(phantom.scan, phantom.click, box=phantom.box, method=method, name=r"$\not maths$")
    write_steps(lesion, tmp_path / "steps.png")
    pixels = np.asarray(Image.open(tmp_path / "steps.png").convert("RGB"), dtype=int)
    assert (np.abs(pixels - get_label_colour(1)).max(axis=2) < 20).sum() > 200
