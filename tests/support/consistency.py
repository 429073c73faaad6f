"""Edits to stored results of the small lung phantom, as the API's users make them."""

from dataclasses import replace

import numpy as np
import pytest

import lesionfield as lf
from lesionfield import phantoms
from tests.support.cohorts import write_rows

CLICK = phantoms.LUNG_TUMOUR.centre
BOX = np.add(CLICK, [[-28] * 3, [28] * 3]).tolist()
NODE = "ARCHIVE@127.0.0.1:104"


def segment_tumour(scan_directory, percent=40, name="tumour"):
    scan = lf.read(scan_directory)
    return lf.segment(scan, CLICK, box=BOX, method="threshold", settings={"percent": percent}, name=name)


def change_lesion(directory, **changes):
    """Outline the first lesion in `directory` again with `changes` to its request, and save it there."""
    result = lf.load(directory)
    request = replace(result.lesions[0].request, **changes)
    if changes.keys() == {"name"}:
        lesion = replace(result.lesions[0], request=request)
    else:
        prompt = lf.Prompt((CLICK,), box=tuple(map(tuple, BOX)))
        (lesion,) = lf.segment_many(
            result.scan, [replace(request, method="threshold", imported=None, prompt=prompt)]
        ).lesions
    replace(result, lesions=(lesion, *result.lesions[1:])).save(directory, overwrite=True)


def write_cohort_table(directory, scans):
    """Write a table with one patient's visits `before` and `after`."""
    prompt = {
        "at": " ".join(map(str, CLICK)),
        "box": " ".join(map(str, np.ravel(BOX))),
        "method": "threshold",
    }
    rows = [{"case": name, "patient": "p", "input": scans / name} for name in ("before", "after")]
    return write_rows(directory, [rows[0] | prompt | {"lesion": "tumour"}, rows[1]])


def get_error_code(function, *arguments, **options):
    with pytest.raises(lf.Refusal) as refusal:
        function(*arguments, **options)
    return refusal.value.code
