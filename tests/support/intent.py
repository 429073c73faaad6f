"""Random corrections as the page sends them, and an oracle for what each may change."""

import numpy as np
from scipy import ndimage

AXIAL_NORMAL = (0, 0, 1)


def make_random_correction(rng, lesion):
    """Return the kind and the fields of a point, stroke, box or tightness at the surface of `lesion`."""
    mask, normal = lesion.mask, np.eye(3)[rng.integers(3)]
    positions = mask.grid.to_patient(np.argwhere(mask.array))
    surface = mask.grid.to_patient(np.argwhere(mask.array & ~ndimage.binary_erosion(mask.array)))
    point = surface[rng.integers(len(surface))]
    outwards = (point - positions.mean(0)) / (np.linalg.norm(point - positions.mean(0)) or 1)
    stroke = {"points": [point, point + 8 * np.roll(normal, 1)], "radius_mm": 4, "normal": normal}
    # A box around the section on the point's axial slice, however small that section is.
    section = positions[np.abs(positions[:, 2] - point[2]) < 0.1]
    margin_mm = rng.uniform(3, 15) * np.array([1, 1, 0])
    box = [section.min(0) - margin_mm, section.max(0) + margin_mm]
    kind, fields = [
        ("inside", {"point": point + rng.uniform(2, 6) * outwards}),
        ("outside", {"point": point - rng.uniform(0, 3) * outwards}),
        ("stroke", stroke | {"erase": bool(rng.integers(2))}),
        ("box", {"box": box, "point": np.mean(box, 0), "normal": AXIAL_NORMAL}),
        ("tightness", {"value": rng.uniform(-0.8, 0.8)}),
    ][rng.integers(5)]
    return kind, fields | {"lesion": lesion.name}


def assert_intended_change(before, after, kind, fields):
    """Assert that the edit `kind` changed the lesions of `before` only as its user would expect."""
    if kind not in ("inside", "outside", "stroke", "box"):
        return
    grid = before.scan.grid
    old, new = (
        np.any([lesion.mask.mask_on(grid) & lesion.found for lesion in result.lesions], axis=0)
        for result in (before, after)
    )
    is_removal = kind == "outside" or fields.get("erase")
    assert not (new & ~old if is_removal else old & ~new).any()
    if kind == "stroke":
        path = np.linspace(*np.array(fields["points"])[[0, -1]], 9)
        distances_mm = np.min([grid.distances_mm(point) for point in path], axis=0)
        assert (distances_mm[old ^ new] <= fields["radius_mm"] + max(grid.spacing_mm)).all()
    elif kind != "box":
        distances_mm = grid.distances_mm(fields["point"])
        depth_mm = distances_mm[old != is_removal].min(initial=np.inf)
        distant = (old ^ new) & (distances_mm > 3 * depth_mm + 10.1)
        # A removal also drops a fragment that it has disconnected, which then borders nothing that remains.
        assert not (ndimage.binary_dilation(distant) & new if is_removal else distant).any()
