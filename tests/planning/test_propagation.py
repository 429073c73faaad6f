"""Propagation of lesions whose scan cannot be registered to the planning CT."""

from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield.export.dicom.export import build_lesion_rois
from lesionfield.io.planning_ct import PlanningScan
from lesionfield.model import BImage
from lesionfield.planning.propagation import propagate_lesions
from tests.support.outlines import CENTRE, compute_sphere_depth, make_ct_grid, make_result, write_ct


@pytest.mark.parametrize("code", ["itv-needs-ct", "cannot-register", "outside-planning-ct"])
def test_propagation_rejects_unsupported_source(tmp_path, code):
    planning = write_ct(tmp_path / "ct")
    image = lf.Volume(make_ct_grid(shape=(60, 20, 20)), np.ones((60, 20, 20)))
    scan = {
        "itv-needs-ct": lf.Scan(pet=image),
        "cannot-register": lf.Scan(dwi=(BImage(800, image, "800"),)),
        "outside-planning-ct": lf.Scan(pet=replace(image, series=planning.ct.series)),
    }[code]
    result = make_result(scan, {"GTV": compute_sphere_depth(scan.grid, 14, np.add(CENTRE, (0, 0, 30)))})
    phases = [planning] * (code == "itv-needs-ct")
    with pytest.raises(lf.Refusal) as error:
        propagate_lesions(scan, build_lesion_rois(result), planning.ct, PlanningScan(planning, phases))
    assert error.value.code == code
