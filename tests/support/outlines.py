"""Small DICOM series of any geometry, and lesions of known shape on them."""

import warnings

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from lesionfield.io import read_scan
from lesionfield.model import (
    Analysis,
    Grid,
    Inputs,
    Lesion,
    Measurements,
    Prompt,
    Request,
    Result,
    Segmentation,
    Volume,
)
from lesionfield.model.grid import find_bounding_box

CENTRE = np.array([-31.3, 47.1, -602.4])
_C, _S = np.cos(0.4), np.sin(0.4)
AXES = {  # slice, row, column
    "axial": ((0, 0, 1), (0, 1, 0), (1, 0, 0)),
    "feet first": ((0, 0, -1), (0, 1, 0), (-1, 0, 0)),
    "prone": ((0, 0, 1), (0, -1, 0), (-1, 0, 0)),
    "coronal": ((0, 1, 0), (0, 0, -1), (1, 0, 0)),
    "oblique": np.array([(_C, 0, _S), (0, 1, 0), (-_S, 0, _C)])[::-1]
    @ [(_C, _S, 0), (-_S, _C, 0), (0, 0, 1)],
}


def make_dataset(**values):
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimals(values):
    return [f"{value:.8f}"[:12] for value in np.ravel(values)]


def make_ct_grid(axes="axial", spacing_mm=(2.5, 0.9, 1.1), shape=(24, 61, 54)):
    return Grid.centred(CENTRE, shape, spacing_mm, AXES[axes])


def write_ct(directory, grid=None, *, places=None, tilt=0.0, enhanced=False, **tags):
    """Write a CT and read it back as a scan.

    `places` are the slices' fractional indices in the grid, `tilt` is the shear in rows per
    slice, and a tag set to None is omitted.
    """
    grid = grid or make_ct_grid()
    places = np.arange(grid.shape[0]) if places is None else places
    positions = [
        format_decimals(grid.to_patient((index, tilt * (index - np.mean(places)), 0))) for index in places
    ]
    measures = {"PixelSpacing": format_decimals(grid.spacing_mm[1:]), "SliceThickness": grid.spacing_mm[0]}
    orientation = {"ImageOrientationPatient": format_decimals([grid.axes[2], grid.axes[1]])}
    values = {
        "SOPClassUID": uid.EnhancedCTImageStorage if enhanced else uid.CTImageStorage,
        "Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesNumber": 2,
        "PatientName": "Doe^Jane", "PatientID": "P-17", "PatientBirthDate": "19600229", "PatientSex": "F",
        "StudyDate": "20240301", "StudyTime": "101500", "StudyID": "7", "AccessionNumber": "A1",
        "ReferringPhysicianName": "", "StudyInstanceUID": "1.2.840.99.1", "SeriesInstanceUID": "1.2.840.99.2",
        "FrameOfReferenceUID": "1.2.840.99.3", "Rows": grid.shape[1], "Columns": grid.shape[2],
        "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "BitsAllocated": 16,
        "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 1, "RescaleSlope": 1, "RescaleIntercept": 0,
    } | tags  # fmt: skip
    pixels = np.full(grid.shape[1:], 40, "<i2").tobytes()
    if enhanced:
        shared = make_dataset(
            PixelMeasuresSequence=[make_dataset(**measures)],
            PlaneOrientationSequence=[make_dataset(**orientation)],
        )
        frames = [
            make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=position)])
            for position in positions[::-1]
        ]
        groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
        files = [groups | {"NumberOfFrames": len(frames), "PixelData": pixels * len(frames)}]
    else:
        files = [
            measures | orientation | {"ImagePositionPatient": position, "PixelData": pixels}
            for position in positions
        ]
    directory.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):  # some tests give invalid values
        for number, file_tags in enumerate(files, 1):
            dataset = make_dataset(
                **{key: value for key, value in (values | file_tags).items() if value is not None}
            )
            dataset.SOPInstanceUID, dataset.InstanceNumber = f"1.2.840.99.4.{number}", number
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.save_as(directory / f"{number}.dcm", enforce_file_format=True)
        return read_scan(Inputs(paths=(str(directory),)))


def compute_sphere_depth(grid, diameter_mm, centre=CENTRE):
    """Return each voxel's signed distance in mm from a sphere's surface, positive inside."""
    return diameter_mm / 2 - grid.distances_mm(centre)


def compute_shell_depth(grid, centre=CENTRE):
    """Return the signed distance of a spherical shell with an island in its cavity."""
    shell = np.minimum(compute_sphere_depth(grid, 38, centre), -compute_sphere_depth(grid, 24, centre))
    return np.maximum(shell, compute_sphere_depth(grid, 10, centre))


def make_result(scan, depths, *, blur_mm=1.0, flags=(), b=None):
    """Return a result with a lesion per name and signed distance in `depths`, binary if `blur_mm` is 0."""
    lesions = []
    for name, depth in depths.items():
        soft = 0.5 + 0.5 * np.tanh(depth / blur_mm) if blur_mm else depth >= 0
        membership = Volume(scan.grid, soft.astype(np.float32)).crop(find_bounding_box(soft >= 0.5, 2))
        outline = Segmentation(membership, flags)
        measurements = Measurements(float(outline.mask.array.sum() * scan.grid.voxel_ml), 10.0)
        lesions.append(Lesion(scan, Request(name, Prompt(b=b)), outline, Analysis(measurements)))
    return Result(scan, tuple(lesions))


def get_voxel_positions(mask):
    """Return the patient positions of the voxels of `mask`."""
    return mask.grid.to_patient(np.argwhere(mask.array))


def has_same_voxels(first, second):
    """Return whether two masks have the same voxels within 0.02 mm, regardless of crop and axis order."""
    indices = second.grid.to_index(get_voxel_positions(first))
    on_centres = np.abs(indices - np.rint(indices)).max() * max(second.grid.spacing_mm) < 0.02
    return on_centres and first.array.sum() == second.array.sum() and compute_dice(first, second) > 1 - 1e-5


def compute_dice(first, second):
    """Return the Dice coefficient, computed on the grid of `first`."""
    shared = (first.array & second.mask_on(first.grid)).sum() * first.grid.voxel_ml
    return 2 * shared / (compute_ml(first) + compute_ml(second))


def compute_ml(mask):
    return mask.array.sum() * mask.grid.voxel_ml


def read_polygons(rtstruct, number=1):
    """Return the contours of ROI `number` as arrays of points."""
    contours = rtstruct.ROIContourSequence[number - 1].ContourSequence
    return [np.array(contour.ContourData, float).reshape(-1, 3) for contour in contours]


def compute_area_mm2(polygon):
    return (
        np.linalg.norm(np.cross(polygon - polygon[0], np.roll(polygon, -1, axis=0) - polygon[0]).sum(axis=0))
        / 2
    )
