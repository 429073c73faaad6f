"""SUV statistics and metabolic volumes, measured on the PET's native grid."""

import numpy as np

from lesionfield.errors import Message
from lesionfield.imageops.filters import correlate
from lesionfield.measurement.coverage import (
    compute_sphere_coverage,
    extract_masked_values,
    select_covered_voxels,
)
from lesionfield.measurement.size import compute_volume_ml
from lesionfield.measurement.statistics import compute_intensity_statistics
from lesionfield.model import Scan, Volume
from lesionfield.model.flags import Flag
from lesionfield.model.grid import make_window

PEAK_RADIUS_MM = 6.2035  # of a sphere of 1 mL
_MAX_PLAUSIBLE_SUV = 300.0  # even the most avid tracers seldom reach half of this


def measure_uptake(scan: Scan, mask: Volume) -> tuple[dict[str, float], list[Message]]:
    """Return the SUV statistics, metabolic volumes and TLG of `mask` on `scan`, and their flags."""
    if scan.pet is None or not scan.uptake.is_suv:
        return {}, []
    inside, view_fraction = select_covered_voxels(mask, scan.pet.grid)
    if inside is None:
        return {}, [Flag.OUTSIDE_PET()]
    values, voxel_ml = extract_masked_values(scan.pet, inside), inside.grid.voxel_ml
    measurements = compute_intensity_statistics(values, "suv")
    avid = values[values >= 0.41 * np.float64(measurements["suv_max"])]
    measurements |= {
        "suv_peak": _compute_suv_peak(scan.pet, inside),
        "tlg_g": measurements["suv_mean"] * compute_volume_ml(mask),
        "mtv_41_ml": avid.size * voxel_ml,
        "tlg_41_g": float(avid.sum(dtype=float)) * voxel_ml,
        "mtv_suv4_ml": int(np.count_nonzero(values >= 4)) * voxel_ml,
    }
    if (lean_factor := scan.uptake.lean_factor) is not None:
        measurements |= {
            f"sul_{name}": lean_factor * measurements[f"suv_{name}"]
            for name in ("min", "median", "mean", "max", "peak")
        }
        measurements["tlg_lean_g"] = lean_factor * measurements["tlg_g"]

    flags = [Flag.PARTLY_IN_PET(share=view_fraction)] if view_fraction < 1 else []
    if measurements["suv_peak"] > 1.01 * measurements["suv_max"] > 0:
        flags.append(Flag.HOT_NEIGHBOUR())
    if not 0 < measurements["suv_max"] < _MAX_PLAUSIBLE_SUV:
        flags.append(Flag.IMPLAUSIBLE_SUV_MAX())
    return measurements, flags


def _compute_suv_peak(pet: Volume, inside: Volume) -> float:
    """Return the highest mean of `pet` in a 1 mL sphere centred on a voxel of the mask `inside`."""
    sphere = compute_sphere_coverage(pet.grid.spacing_mm, PEAK_RADIUS_MM)
    half_size = np.array(sphere.shape) // 2
    start = np.rint(pet.grid.to_index(inside.grid.origin)).astype(int) - half_size
    stop = start + inside.grid.shape + 2 * half_size
    low, high = np.maximum(start, 0), np.minimum(stop, pet.grid.shape)
    values = np.pad(pet.read(make_window(low, high)), np.transpose([low - start, stop - high]), "edge")
    means = np.where(inside.array, correlate(values, sphere), -np.inf)
    corner = np.array(np.unravel_index(means.argmax(), means.shape))
    return float((values[make_window(corner, corner + sphere.shape)] * sphere).sum())
