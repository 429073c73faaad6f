"""planning_peer.py RECIPE CT MASK PLANNING_CT OUT: propagate a mask with SimpleITK and rt-utils.

The recipe "usual" is rigid registration as SimpleITK's tutorials set it up. "quick" takes mean squares, which
suits two CTs, and skips the full resolution. OUT.txt gets the matrix from the first CT to the second.
"""

import sys

import numpy as np
import SimpleITK as sitk
from rt_utils import RTStructBuilder


def read_series(directory: str) -> sitk.Image:
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory), sitk.sitkFloat32)


def propagate_mask(recipe: str, ct: str, mask: str, planning_ct: str, output_path: str) -> np.ndarray:
    moving, fixed = read_series(ct), read_series(planning_ct)
    method = sitk.ImageRegistrationMethod()
    if recipe == "usual":
        method.SetMetricAsMattesMutualInformation(50)
        method.SetOptimizerAsGradientDescent(1.0, 100, 1e-6, 10)
        method.SetShrinkFactorsPerLevel([4, 2, 1])
        method.SetSmoothingSigmasPerLevel([2, 1, 0])
    else:
        method.SetMetricAsMeanSquares()
        method.SetOptimizerAsRegularStepGradientDescent(4.0, 0.02, 100)
        method.SetShrinkFactorsPerLevel([4, 2])
        method.SetSmoothingSigmasPerLevel([2, 1])
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.01 if recipe == "usual" else 0.02, 1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerScalesFromPhysicalShift()
    transform = sitk.Euler3DTransform(
        sitk.CenteredTransformInitializer(
            fixed, moving, sitk.Euler3DTransform(), sitk.CenteredTransformInitializerFilter.GEOMETRY
        )
    )
    method.SetInitialTransform(transform)
    method.Execute(fixed, moving)
    resampled_mask = sitk.Resample(sitk.ReadImage(mask), fixed, transform, sitk.sitkNearestNeighbor)
    structures = RTStructBuilder.create_new(planning_ct)
    structures.add_roi(mask=sitk.GetArrayFromImage(resampled_mask).transpose(1, 2, 0) > 0, name="GTV")
    structures.save(output_path)
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = (
        np.reshape(transform.GetMatrix(), (3, 3)),
        transform.TransformPoint((0, 0, 0)),
    )
    return np.linalg.inv(matrix)


if __name__ == "__main__":
    np.savetxt(f"{sys.argv[5]}.txt", propagate_mask(*sys.argv[1:]))
