"""Track one lesion to a whole-body visit, compared with SimpleITK's stock rigid registration of the pair."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lesionfield as lf
from benchmarks.timing import CACHE, Row, get_whole_body_study, time_command, time_median
from lesionfield import phantoms

VISITS = 30
RIGID_TRANSFORM = phantoms.make_rigid_transform((14, -9, 22), (3, -2, 5))


def get_later_visit() -> Path:
    """Return a cached DICOM directory of the whole-body patient after therapy, in another position."""
    directory = CACHE / "whole-body-later"
    if not directory.exists():
        staging_directory, treated = (
            Path(tempfile.mkdtemp(dir=CACHE)),
            phantoms.LUNG_TUMOUR.treated(diameter=0.7, suv=0.6),
        )
        later = phantoms.simulate_lung_pet_ct(
            1, size="whole_body", tumours=[treated], motion=RIGID_TRANSFORM, day=56
        )
        phantoms.write_dicom(later.scan, staging_directory).rename(directory)
    return directory


def run_stock_registration(fixed: sitk.Image, moving: sitk.Image) -> sitk.Transform:
    """Register with SimpleITK's introductory recipe: mutual information, 1% of voxels, three levels."""
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(50)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.01, seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsGradientDescent(1.0, 100, convergenceMinimumValue=1e-6, convergenceWindowSize=10)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    geometry = sitk.CenteredTransformInitializerFilter.GEOMETRY
    method.SetInitialTransform(
        sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), geometry)
    )
    return method.Execute(fixed, moving)


def _to_itk_image(volume: lf.Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(volume.array.astype(np.float32))
    image.SetSpacing(volume.grid.spacing_mm[::-1])
    image.SetOrigin(volume.grid.origin)
    return image


def run() -> list[Row]:
    """Time both. The peer gets the PETs in memory, with a nineteenth of the CT voxels: its fastest case."""
    (directory, click), later = get_whole_body_study(), get_later_visit()
    expected = (RIGID_TRANSFORM @ (*click, 1))[:3]
    fixed, moving = (_to_itk_image(lf.read(path).pet) for path in (directory, later))
    transforms, courses = [], []
    peer_s = time_median(lambda: transforms.append(run_stock_registration(fixed, moving)), 1)
    peer_mm = np.linalg.norm(transforms[0].TransformPoint(click) - expected)
    with tempfile.TemporaryDirectory() as scratch:
        baseline = lf.segment(lf.read(directory), at=click).save(Path(scratch) / "baseline")
        warm_s = time_median(lambda: courses.append(lf.follow(baseline, later)))
        cold_s, peak_mb = time_command("follow", baseline, later, "-o", Path(scratch) / "course")
        # Each visit is read, decoded and registered separately, although the files are identical.
        many_s, many_mb = time_command("follow", baseline, *[later] * VISITS, "-o", Path(scratch) / "long")
    track = courses[0].visits[1].tracks["lesion 1"]
    ours_mm = np.linalg.norm(track.site - expected)
    note = f"{track.status}; site off by {ours_mm:.1f} mm, the peer's by {peer_mm:.1f}"
    peer = "SimpleITK, registering the PETs alone"
    return [
        Row("Follow a lesion to a whole-body visit, from DICOM", warm_s, peer, peer_s, note),
        Row("The same as a cold command, with all files written", cold_s, note=f"{peak_mb:.0f} MB"),
        Row(f"The same through {VISITS} visits", many_s, note=f"{many_mb:.0f} MB"),
    ]
