"""`registration.png`: the alignment of a registered PET with the CT."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from lesionfield.model import Grid, Point, Scan, Volume
from lesionfield.model.palette import GREY, HEAT
from lesionfield.reports.overlay import VIEWS, ImageLayer, encode_png, render_plane, trace_contours

_PIXELS, _GAP, _WIDTH_MM = 320, 2, 300.0
_EDGE_COLOUR = (0, 200, 255)


def render_alignment_png(scan: Scan, near: Point | None) -> bytes:
    """Render three planes of `scan` through `near`: PET fused on CT, and CT edges on the PET below."""
    assert scan.pet is not None and scan.ct is not None
    centre = scan.ct.grid.centre if near is None else near
    planes = [
        Grid.centred(centre, (1, _PIXELS, _PIXELS), [_WIDTH_MM / _PIXELS] * 3, axes)
        for axes in VIEWS.values()
    ]
    hu, uptake = (
        [image.sample(plane, fill=fill) for plane in planes]
        for image, fill in ((scan.ct, -1000), (scan.pet, 0))
    )
    body_uptake = np.array(uptake)[np.array(hu) > -300]
    upper_limit = 4 * float(np.median(body_uptake)) if body_uptake.size else float(np.max(uptake))
    sheet = Image.new("RGB", (3 * _PIXELS + 2 * _GAP, 2 * _PIXELS + _GAP))
    for index, (view, plane) in enumerate(zip(VIEWS, planes, strict=True)):
        ct = ImageLayer(Volume(plane, hu[index]), -800, 600, GREY)
        pet = ImageLayer(Volume(plane, uptake[index]), 0, 2 * upper_limit, HEAT)
        fused = render_plane([ct, pet], plane, [])
        edges = render_plane([replace(pet, high=upper_limit, colours=GREY[::-1])], plane, [])
        for line in trace_contours(Volume(plane, hu[index] > -400), plane):
            if len(line) > 150:  # skip small structures such as vessels
                ImageDraw.Draw(edges).line(line.ravel().tolist(), _EDGE_COLOUR)
        for row, (panel, text) in enumerate(((fused, "PET on CT"), (edges, "edges of the CT on the PET"))):
            ImageDraw.Draw(panel).text((6, 4), f"{view}: {text}", ("white", "black")[row], font_size=12)
            sheet.paste(panel, (index * (_PIXELS + _GAP), row * (_PIXELS + _GAP)))
    return encode_png(sheet)
