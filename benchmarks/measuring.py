"""Measure one mask and render its overlay and report, with the images in memory."""

import io
import warnings
from dataclasses import replace
from importlib.util import find_spec

import matplotlib
import numpy as np
import SimpleITK as sitk

import lesionfield as lf
from benchmarks.timing import SHARED, Row, time_median
from lesionfield.measurement import measure_lesion
from lesionfield.model import Grid, Lesion, Prompt, Request, Result, Scan, Segmentation, Uptake, Volume
from lesionfield.phantoms import simulate_liver_dwi, simulate_lung_pet_ct
from lesionfield.reports.overlay import render_overlay_png
from lesionfield.reports.report import render_report_html


def make_large_tumour() -> tuple[Scan, Volume]:
    """Return a 150 mm sphere, the worst case of the diameter search, on a 1 mm CT with a 4 mm PET."""
    ct, pet = (Grid.centred((0, 0, 0), [260 // mm] * 3, [mm] * 3) for mm in (1, 4))
    rng = np.random.default_rng(0)
    images = (
        Volume(pet, rng.random(pet.shape, np.float32)),
        Volume(ct, rng.integers(0, 80, ct.shape, np.int16)),
    )
    return Scan(*images, uptake=Uptake(True, 0.8)), Volume(ct, ct.distances_mm((0, 0, 0)) < 75).trimmed(1)


def measure_with_simpleitk(mask: Volume) -> None:
    """Measure only the volume and 3-D diameter of `mask`."""
    image = sitk.GetImageFromArray(mask.array.astype(np.uint8))
    image.SetSpacing(mask.grid.spacing_mm[::-1])
    shape = sitk.LabelShapeStatisticsImageFilter()
    shape.ComputeFeretDiameterOn()
    shape.ComputePerimeterOff()
    shape.Execute(image)


def render_with_matplotlib(scan: Scan, mask: Volume) -> None:
    """Render three planes of `scan` with the contour of `mask`."""
    matplotlib.use("agg")
    from matplotlib import pyplot

    image = (scan.ct or scan.primary_image()).sample(mask.grid)
    figure, plots = pyplot.subplots(1, 3, figsize=(9.6, 3.5))
    for axis, plot in enumerate(plots):
        plot.imshow(image.take(image.shape[axis] // 2, axis), cmap="gray")
        plot.contour(mask.array.take(image.shape[axis] // 2, axis), [0.5])
        plot.set_axis_off()
    figure.savefig(io.BytesIO())
    pyplot.close(figure)


def time_lesion(name: str, scan: Scan, mask: Volume) -> list[Row]:
    outline = Segmentation(Volume(mask.grid, mask.array.astype(np.float32)))
    result = Result(scan, (Lesion(scan, Request("lesion", Prompt()), outline, measure_lesion(scan, mask)),))
    measuring = Row(f"Measure, {name}", time_median(lambda: measure_lesion(scan, mask), 5))
    if not scan.dwi:
        peer_s = time_median(lambda: measure_with_simpleitk(mask), 1 if mask.grid.size > 1e6 else 5)
        measuring = replace(measuring, peer="SimpleITK, volume and diameter alone", peer_s=peer_s)
    # Copy the result, since rendered planes are cached per result.
    overlay_s = time_median(lambda: render_overlay_png(replace(result)), 5)
    return [
        measuring,
        Row(
            f"overlay.png, {name}",
            overlay_s,
            "Matplotlib",
            time_median(lambda: render_with_matplotlib(scan, mask)),
        ),
        Row(f"report.html, {name}", time_median(lambda: render_report_html(replace(result)), 5)),
    ]


def time_ivim() -> list[Row]:
    """Compare with DIPY's segmented fit, first stage only, on the right half of a real abdominal slice."""
    path = SHARED / "data" / "scans" / "liver-ivim" / "volunteer1" / "dwi.nii.gz"
    if not (path.exists() and find_spec("dipy")):
        return []
    from dipy.core.gradients import gradient_table
    from dipy.reconst.ivim import IvimModel

    dwi = [
        replace(image, volume=image.volume.crop(np.s_[:, 28:68, 16:50])) for image in lf.read(dwi=path).dwi
    ]
    b, signals = np.array([image.b for image in dwi]), np.stack([image.volume.array for image in dwi], -1)
    table = gradient_table(b, bvecs=np.outer(b > 0, (1, 0, 0)), b0_threshold=0)
    with warnings.catch_warnings(action="ignore"):
        peer = IvimModel(table, fit_method="trr", split_b_D=200, split_b_S0=200, two_stage=False)
        peer_s = time_median(lambda: peer.fit(signals.astype(float)), 1)
    ours_s = time_median(lambda: lf.ivim_maps(dwi), 5)
    return [
        Row(
            "IVIM maps of a liver slice",
            ours_s,
            "DIPY, segmented",
            peer_s,
            f"{signals[..., 0].size:,} voxels, 9 b-values",
        )
    ]


def run() -> list[Row]:
    lung, liver = simulate_lung_pet_ct(), simulate_liver_dwi()
    return [
        *time_lesion("PET/CT", lung.scan, lung.truth),
        *time_lesion("DWI", liver.scan, liver.truth),
        *time_lesion("150 mm tumour on 1 mm CT", *make_large_tumour()),
        *time_ivim(),
    ]
