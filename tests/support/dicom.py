"""Small DICOM series of known values, in the encodings that scanners use. Built with pydicom alone."""

import copy
import math

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from lesionfield import Refusal
from lesionfield.io import read_scan
from lesionfield.model import Grid, Inputs

GRID = Grid.of((8, 12, 10), (3.0, 2.0, 2.5), (-10.0, -20.0, 30.0))
HALF_LIFE_S, DOSE_BQ, WEIGHT_KG = 6586.2, 370e6, 70.0
ADC_MM2_S = 1.2e-3

_SOP_CLASSES = {
    "PT": uid.PositronEmissionTomographyImageStorage,
    "CT": uid.CTImageStorage,
    "MR": uid.MRImageStorage,
}
_ENHANCED_SOP_CLASSES = {
    "PT": uid.EnhancedPETImageStorage,
    "CT": uid.EnhancedCTImageStorage,
    "MR": uid.EnhancedMRImageStorage,
}
_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    "MRDiffusionSequence": ["DiffusionBValue", "DiffusionDirectionality"],
    "FrameContentSequence": ["FrameAcquisitionDateTime", "FrameAcquisitionDuration", "TemporalPositionIndex"],
}


def read_paths(*paths, **options):
    return read_scan(Inputs(tuple(map(str, paths)), **options))


def get_error_code(*paths, **options):
    """Return the code of the `Refusal` that reading `paths` with `options` raises."""
    with pytest.raises(Refusal) as raised:
        read_paths(*paths, **options)
    return raised.value.code


def get_flag_codes(scan):
    return [flag.code for flag in scan.flags]


def make_pattern(grid=GRID):
    """Return seeded random integers on `grid`, so that any flip or shift is detected."""
    return np.random.default_rng(0).integers(500, 4000, grid.shape)


def make_item(**attributes):
    return set_attributes([Dataset()], **attributes)[0]


def set_attributes(datasets, **attributes):
    """Set `attributes` on each of `datasets`. A value of None deletes the attribute."""
    for dataset in datasets:
        for keyword, value in attributes.items():
            if value is None:
                dataset.pop(keyword, None)
            else:
                setattr(dataset, keyword, value)
    return datasets


def set_radiopharmaceutical(datasets, **attributes):
    set_attributes([dataset.RadiopharmaceuticalInformationSequence[0] for dataset in datasets], **attributes)
    return datasets


def set_private(datasets, group, creator, offset, vr, value):
    for dataset in datasets:
        dataset.private_block(group, creator, create=True).add_new(offset, vr, value)
    return datasets


def make_value_mapping(unit, slope=None, *, table=None, value_range=None):
    """Return a real world value mapping item to `unit`, by `slope` or `table`, for signed stored values."""
    mapping = make_item(
        MeasurementUnitsCodeSequence=[make_item(CodeValue=unit, CodingSchemeDesignator="UCUM")],
        RealWorldValueSlope=slope,
        RealWorldValueIntercept=slope and 0.0,
        RealWorldValueLUTData=None if table is None else list(map(float, table)),
    )
    for end, value in zip(("First", "Last"), value_range or (), strict=False):
        mapping.add_new(f"RealWorldValue{end}ValueMapped", "SS", value)
    return mapping


def format_decimals(values):
    return [f"{value:.9g}" for value in values]


def make_series(modality, stored, grid=GRID, *, number, positions=None, **attributes):
    """Return one data set per slice of `stored`."""
    positions = grid.to_patient([(k, 0, 0) for k in range(len(stored))]) if positions is None else positions
    common = dict(  # noqa: C408
        SpecificCharacterSet="ISO_IR 100", SOPClassUID=_SOP_CLASSES[modality], Modality=modality,
        ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
        PatientID="ID4711", PatientName="Roe^Jane", PatientBirthDate="19610203",
        StudyInstanceUID="1.2.3", StudyDate="20250314", FrameOfReferenceUID="1.2.4",
        SeriesInstanceUID=uid.generate_uid(), SeriesNumber=number,
        ImageOrientationPatient=format_decimals(grid.axes[2] + grid.axes[1]),
        PixelSpacing=format_decimals(grid.spacing_mm[1:]), SliceThickness=grid.spacing_mm[0],
        SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
        Rows=stored.shape[1], Columns=stored.shape[2],
        BitsAllocated=16, BitsStored=16, HighBit=15, PixelRepresentation=1,
    ) | attributes  # fmt: skip
    return [
        make_item(
            **common,
            SOPInstanceUID=uid.generate_uid(),
            InstanceNumber=k + 1,
            ImagePositionPatient=format_decimals(position),
            PixelData=np.rint(plane).astype("<i2").tobytes(),
        )
        for k, (plane, position) in enumerate(zip(stored, positions, strict=True))
    ]


def make_ct(hu=None, grid=GRID, *, number=2, **attributes):
    hu = make_pattern(grid) if hu is None else hu
    return make_series(
        "CT", hu + 1024, grid, number=number, RescaleSlope=1, RescaleIntercept=-1024, **attributes
    )


def compute_bq_per_suv(seconds, half_life_s=HALF_LIFE_S):
    """Return the activity concentration of SUV 1 at `seconds` after the injection."""
    return DOSE_BQ * 0.5 ** (seconds / half_life_s) / (WEIGHT_KG * 1000)


def make_suv(grid=GRID):
    return make_pattern(grid) / 1000


def make_pet(per_suv=None, grid=GRID, *, values=None, number=3, **attributes):
    """Return a PET of `make_suv()`, injected at 10:00 and scanned at 11:00. SUV 1 has the value `per_suv`."""
    defaults = dict(  # noqa: C408
        Units="BQML", DecayCorrection="START", CorrectedImage=["ATTN", "DECY"],
        PatientWeight=WEIGHT_KG, PatientSize=1.75, PatientSex="M", RescaleIntercept=0,
        SeriesDate="20250314", SeriesTime="110000", AcquisitionDate="20250314", AcquisitionTime="110000",
        ActualFrameDuration=600_000,
    )  # fmt: skip
    values = make_suv(grid) if values is None else values
    datasets = make_series("PT", values * 1000, grid, number=number, **defaults | attributes)
    scales = np.broadcast_to(compute_bq_per_suv(3600) if per_suv is None else per_suv, len(datasets))
    for dataset, scale in zip(datasets, scales, strict=True):
        dataset.RescaleSlope = f"{scale / 1000:.9g}"
        dataset.RadiopharmaceuticalInformationSequence = [
            make_item(
                Radiopharmaceutical="FDG",
                RadionuclideTotalDose=DOSE_BQ,
                RadionuclideHalfLife=HALF_LIFE_S,
                RadiopharmaceuticalStartTime="100000",
            )
        ]
    return datasets


def make_signal(b, grid=GRID):
    return 4 * make_pattern(grid) * math.exp(-b * ADC_MM2_S)


def make_mr(b, gain=1.0, grid=GRID, *, number=5, **attributes):
    """Return one diffusion volume at `b`, without a b-value attribute."""
    defaults = {"SeriesInstanceUID": f"1.2.5.{number}", "EchoTime": 70, "ScanningSequence": "EP"}
    return make_series("MR", gain * make_signal(b, grid), grid, number=number, **defaults | attributes)


def make_dwi(*b_values, **attributes):
    """Return a diffusion series with `b_values` in the standard attribute."""
    return number_instances(*(make_mr(b, DiffusionBValue=float(b), **attributes) for b in b_values))


def number_instances(*volumes):
    datasets = [dataset for volume in volumes for dataset in volume]
    for number, dataset in enumerate(datasets, 1):
        dataset.InstanceNumber = number
    return datasets


def make_enhanced(datasets):
    """Return `datasets` as one multi-frame data set, with constant attributes in the shared groups."""
    multiframe, shared, frames = copy.deepcopy(datasets[0]), Dataset(), [Dataset() for _ in datasets]
    for group, keywords in _GROUPS.items():
        items = [make_item(**{key: dataset.get(key) for key in keywords}) for dataset in datasets]
        if all(group_item == items[0] for group_item in items):
            setattr(shared, group, items[:1])
        else:
            for frame, group_item in zip(frames, items, strict=True):
                setattr(frame, group, [group_item])
        set_attributes([multiframe], **dict.fromkeys(keywords))
    return set_attributes(
        [multiframe],
        SOPClassUID=_ENHANCED_SOP_CLASSES[multiframe.Modality],
        NumberOfFrames=len(datasets),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
        PixelData=b"".join(dataset.PixelData for dataset in datasets),
    )


def make_mosaic(datasets, tile_rows, tile_columns):
    """Return `datasets` as one mosaic of `tile_rows` × `tile_columns`, with the first one's header."""
    mosaic = Dataset(copy.deepcopy(dict(datasets[0].items())))
    tiles = np.zeros((tile_rows * tile_columns, mosaic.Rows, mosaic.Columns), "<i2")
    tiles[: len(datasets)].flat = np.frombuffer(b"".join(dataset.PixelData for dataset in datasets), "<i2")
    image = tiles.reshape(tile_rows, tile_columns, *tiles.shape[1:]).swapaxes(1, 2)
    return set_attributes(
        [mosaic],
        Rows=tile_rows * mosaic.Rows,
        Columns=tile_columns * mosaic.Columns,
        PixelData=image.tobytes(),
    )


def save_datasets(datasets, directory, syntax=uid.ExplicitVRLittleEndian):
    """Write `datasets` to `directory` in transfer `syntax`, without extensions. Return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths, first = [], len(list(directory.iterdir()))
    is_by_gdcm = syntax in (uid.JPEGLosslessSV1, uid.JPEGLSLossless)  # pydicom needs pyjpegls for JPEG-LS
    for number, dataset in enumerate(datasets, first):
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
        if syntax.is_compressed and not is_by_gdcm:
            dataset = copy.deepcopy(dataset)
            dataset.compress(syntax, generate_instance_uid=False)
        elif syntax == uid.ExplicitVRBigEndian:
            dataset = copy.deepcopy(dataset)
            dataset.PixelData = np.frombuffer(dataset.PixelData, "<i2").byteswap().tobytes()
        paths.append(directory / f"IM{number:04}")
        pydicom.dcmwrite(paths[-1], dataset, enforce_file_format=True)
        if is_by_gdcm:
            _transcode_with_gdcm(paths[-1], syntax)
    return paths


def _transcode_with_gdcm(path, syntax):
    import gdcm

    dataset = pydicom.dcmread(path)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    del writer  # it flushes its file only now
    dataset["PixelData"] = pydicom.dcmread(path)["PixelData"]  # GDCM also rewrites the geometry
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
