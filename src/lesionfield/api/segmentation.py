"""Outlining and measuring the lesions of one scan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.io.markups import resolve_box, resolve_points
from lesionfield.model import Lesion, Request, Result, Scan
from lesionfield.model.coordinates import Coordinates, parse_prompt
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import coerce_scan
from lesionfield.segmentation.spheres import parse_spheres


def segment(
    scan: Scan,
    at: Any,
    *,
    not_at: Any = None,
    box: Any = None,
    method: str = "auto",
    settings: Mapping[str, Any] | None = None,
    name: str = "lesion 1",
    tightness: float = 0.0,
    b: float | None = None,
    coordinates: Coordinates = "lps",
    other_reading: bool = False,
    model: str | os.PathLike[str] | None = None,
) -> Lesion:
    """Outline and measure one lesion.

    Args:
        scan: From `read`. A CT in memory may be given directly.
        at: A point inside the lesion, or several. This and the next two may be files of 3D Slicer's markups.
        not_at: A point outside it, or several.
        box: Two opposite corners of a loose box around it. Every method but `auto` needs one.
        method: `auto`, `guo2014`, `jha2010` or a baseline.
        settings: The method's settings that are to differ from its defaults.
        name: The lesion's name in reports and exports.
        tightness: From -1 (looser) to 1 (tighter).
        b: The b-value of the image that the points refer to, by default the highest.
        coordinates: "lps" or "ras" millimetres, or "voxel" for column, row and slice of the PET or DWI.
        other_reading: Take the whole where `auto` takes a part, or the part where it takes the whole.
        model: A directory that `adapt` wrote, whose weights `auto` then uses.

    Raises:
        Refusal: The prompt is outside the scan or contradicts itself, or the image is unusable there.
    """
    scan = coerce_scan(scan)
    at, not_at = resolve_points(at, coordinates, name), resolve_points(not_at, coordinates)
    prompt = parse_prompt(
        scan, at, not_at, resolve_box(box, coordinates), coordinates=coordinates, b=b, tightness=tightness
    )
    settings = {**(settings or {}), **({"model": os.fspath(model)} if model else {})}
    request = Request(name, replace(prompt, other_reading=other_reading), method, settings)
    return segment_many(scan, [request]).lesions[0]


def segment_many(scan: Scan, requests: Sequence[Request]) -> Result:
    """Outline and measure several lesions of one scan. Those that touch are outlined together."""
    return SegmentationPipeline(coerce_scan(scan)).run(requests)


def measure(
    scan: Scan,
    mask: Any = None,
    roi: str | None = None,
    *,
    b: float | None = None,
    drawn_on: str | None = None,
    split: bool = False,
    sphere: Any = None,
    coordinates: Coordinates = "lps",
) -> Result:
    """Measure outlines made elsewhere, plain spheres, or both.

    Args:
        scan: As for `segment`.
        mask: A label image (a file, an image in memory, or an array indexed like `Result.to_numpy`), an
            RTSTRUCT or a DICOM SEG.
        roi: The name or number of one structure in it.
        b: The b-value of the image that it was drawn on, by default the highest.
        drawn_on: For a registered scan, "pet" if the mask has the PET's coordinates and must move with it,
            or "ct". It is needed only where the files do not show which.
        split: Make a lesion of each connected component, as for a mask of 0 and 1 that holds many.
        sphere: A region as (x, y, z, diameter_mm), or a list of them. They are named "sphere 1" and so on.
        coordinates: Of the spheres' centres, as for `segment`.
    """
    scan = coerce_scan(scan)
    pipeline, spheres = SegmentationPipeline(scan), parse_spheres(scan, sphere, coordinates, b)
    if mask is None and not spheres:
        raise Refusal("nothing-to-measure", "There is nothing to measure. Give <mask> or <sphere>.")
    imported = (
        [] if mask is None else pipeline.import_requests(mask, roi, b=b, drawn_on=drawn_on, split=split)
    )
    return pipeline.run([*imported, *spheres])
