"""The Segmentation (DICOM PS3.3 A.51), which stores the mask losslessly."""

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage

from lesionfield.export.dicom.export import MANUFACTURER, Export, derive_tracking_uid, format_flags
from lesionfield.export.dicom.source import ReferencedSeries, build_image_references, build_placeholder_header
from lesionfield.export.dicom.values import build_item, format_decimals, format_text
from lesionfield.model import Lesion
from lesionfield.model.roi import Roi
from lesionfield.segmentation.registry import is_learned
from lesionfield.version import __version__

# Generic codes: a click does not establish whether a lesion is a tumour, or its type.
FINDING_CATEGORY, FINDING = codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Lesion


def build_segmentation(export: Export) -> Dataset:
    """Build a SEG with one binary segment per lesion of `export`, on the mask grid, without empty frames."""
    source, lesions = export.source, export.lesions
    slices = sorted({index for lesion in lesions for index in source.get_mask_slices(lesion.mask)})
    dataset = hd.seg.Segmentation(
        source_images=[_build_slice_header(source, index) for index in slices],
        pixel_array=_build_pixel_array(export, slices),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[_build_segment_description(*entry) for entry in export.iter_entries()],
        series_instance_uid=export.derive_uid("seg series"),
        series_number=1,
        sop_instance_uid=export.derive_uid("seg"),
        instance_number=1,
        manufacturer=MANUFACTURER,
        manufacturer_model_name=MANUFACTURER,
        software_versions=__version__,
        device_serial_number="none",
        content_label="LESIONS",
        content_description="Semi-automatic and unapproved. For research.",
    )
    # Otherwise readers infer the spacing from the gaps between the non-empty frames.
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SpacingBetweenSlices = measures.SliceThickness
    _add_source_references(dataset, source, slices)
    organisation_uid = export.derive_uid("seg dimensions")
    for dimension in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        dimension.DimensionOrganizationUID = organisation_uid
    return dataset


def _build_pixel_array(export: Export, slices: list[int]) -> np.ndarray:
    """Build a label map of `slices`, or one mask per segment if the lesions of `export` overlap.

    Frames are full slices, because viewers such as OHIF do not support cropped frames.
    """
    source, lesion_count = export.source, len(export.lesions)
    labels = np.zeros((len(slices), *source.grid.shape[1:]), np.min_scalar_type(lesion_count))
    parts, has_overlap = [], False
    for number, _, lesion in export.iter_entries():
        slice_range, rows, columns = source.grid.window_of(lesion.mask.grid)
        for index in source.get_mask_slices(lesion.mask):
            region, inside = (
                (slices.index(index), rows, columns),
                lesion.mask.array[index - slice_range.start],
            )
            has_overlap = has_overlap or labels[region][inside].any()
            labels[region][inside] = number
            parts.append((number, region, inside))
    if not has_overlap:
        return labels
    masks = np.zeros((lesion_count, *labels.shape), bool)
    for number, region, inside in parts:
        masks[number - 1][region] = inside
    return np.moveaxis(masks, 0, -1)


def _build_segment_description(number: int, roi: Roi, lesion: Lesion) -> hd.seg.SegmentDescription:
    method = lesion.request.method
    family = codes.DCM.ArtificialIntelligence if is_learned(method) else codes.DCM.NeighborhoodAnalysis
    description = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=roi.name,
        segmented_property_category=FINDING_CATEGORY,
        segmented_property_type=FINDING,
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.SEMIAUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            f"{MANUFACTURER} {method}", family, __version__
        ),
        tracking_id=roi.name,
        tracking_uid=derive_tracking_uid(lesion),
        display_color=hd.color.CIELabColor.from_rgb(*roi.colour),
    )
    description.update(build_item(SegmentDescription=format_flags(roi.flags) or None))
    return description


def _build_slice_header(source: ReferencedSeries, index: int) -> Dataset:
    """Build a single-frame CT header for slice `index` of the grid, for any type of `source`."""
    grid = source.grid
    return build_placeholder_header(
        source,
        CTImageStorage,
        f"2.25.{index}",
        source.series.uid,
        Modality="CT",
        FrameOfReferenceUID=source.series.frame_of_reference_uid,
        PositionReferenceIndicator=format_text(source.header.get("PositionReferenceIndicator")),
        Rows=grid.shape[1],
        Columns=grid.shape[2],
        PixelSpacing=format_decimals(grid.spacing_mm[1:]),
        SliceThickness=format_decimals(grid.spacing_mm[0]),
        ImageOrientationPatient=format_decimals([grid.axes[2], grid.axes[1]]),
        ImagePositionPatient=format_decimals(grid.to_patient((index, 0, 0))),
        LossyImageCompression="01" if source.header.get("LossyImageCompression") == "01" else "00",
    )


def _add_source_references(dataset: Dataset, source: ReferencedSeries, slices: list[int]) -> None:
    """Replace each placeholder reference in `dataset` with the acquired slice of `source`."""
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        index = source.grid.nearest(groups.PlanePositionSequence[0].ImagePositionPatient)[0]
        (image,) = groups.DerivationImageSequence[0].SourceImageSequence
        image.update(build_image_references([source.get_nearest_frame(index)])[0])
        image.SpatialLocationsPreserved = "YES" if source.is_acquired(index) else "NO"
    dataset.SourceImageSequence = build_image_references(map(source.get_nearest_frame, slices))
    dataset.ReferencedSeriesSequence = source.build_instance_references(map(source.get_nearest_frame, slices))
