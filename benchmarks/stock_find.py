"""stock_find.py INPUT OUTPUT [pet]: what a researcher writes to get the regions of SUV 4 from DICOM.

It reads both images as the stock script for one lesion does. With "pet" it leaves the CT unread.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import pydicom
import SimpleITK as sitk


def parse_seconds(time: str) -> float:
    return int(time[:2]) * 3600 + int(time[2:4]) * 60 + float(time[4:])


def find_regions(input_directory: Path, output_directory: Path, *, reads_ct: bool) -> None:
    files = defaultdict(list)
    for path in filter(Path.is_file, input_directory.rglob("*")):
        header = pydicom.dcmread(path, specific_tags=["Modality", "ImagePositionPatient"])
        if header.Modality in ("PT", "CT"):
            files[header.Modality].append((float(header.ImagePositionPatient[2]), str(path)))
    pet = sitk.ReadImage([path for _, path in sorted(files["PT"])], sitk.sitkFloat32)
    header = pydicom.dcmread(files["PT"][0][1])
    injection = header.RadiopharmaceuticalInformationSequence[0]
    uptake_s = parse_seconds(header.SeriesTime) - parse_seconds(injection.RadiopharmaceuticalStartTime)
    pet *= (
        header.PatientWeight
        * 1000
        / (injection.RadionuclideTotalDose * 0.5 ** (uptake_s / injection.RadionuclideHalfLife))
    )

    x_mm, y_mm, z_mm = pet.GetSpacing()
    labels = sitk.RelabelComponent(sitk.ConnectedComponent(pet >= 4), round(3000 / (x_mm * y_mm * z_mm)))
    regions = sitk.LabelIntensityStatisticsImageFilter()
    regions.Execute(labels, pet)
    density = sitk.LabelStatisticsImageFilter()
    if reads_ct:
        ct = sitk.ReadImage([path for _, path in sorted(files["CT"])], sitk.sitkInt16)
        density.Execute(sitk.Resample(ct, pet), labels)
    output_directory.mkdir(parents=True)
    sitk.WriteImage(labels, output_directory / "mask.nii.gz")
    with (output_directory / "lesions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            (
                n,
                regions.GetPhysicalSize(n) / 1000,
                regions.GetMean(n),
                regions.GetMaximum(n),
                *regions.GetCentroid(n),
                reads_ct and density.GetMean(n),
            )
            for n in regions.GetLabels()
        )
    plt.imshow(
        sitk.GetArrayViewFromImage(pet).max(1), cmap="gray_r", vmax=8, origin="lower", aspect=z_mm / x_mm
    )
    plt.contour(sitk.GetArrayViewFromImage(labels).any(1), [0.5], colors="r")
    plt.savefig(output_directory / "projection.png")


if __name__ == "__main__":
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    find_regions(*map(Path, sys.argv[1:3]), reads_ct=sys.argv[3:] != ["pet"])
