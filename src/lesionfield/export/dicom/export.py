"""State shared by the DICOM objects of one export: source series, names, UIDs and file header."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from uuid import NAMESPACE_OID, uuid5

from pydicom import Dataset

from lesionfield.errors import COMMAND_FORMATTER, Message, Refusal
from lesionfield.export.dicom import values
from lesionfield.export.dicom.source import ReferencedSeries
from lesionfield.model import Lesion, Result
from lesionfield.model.palette import get_label_colour
from lesionfield.model.roi import Roi, compute_roi_digest, parse_target_kind
from lesionfield.version import __version__

MANUFACTURER = "lesionfield"
NOTICE = "Research software, not a medical device. Review before any clinical use."
_SERIES_BY_MODALITY = {
    "RTSTRUCT": (901, "outlines"),
    "SEG": (902, "segmentation"),
    "SR": (903, "measurements"),
    "REG": (904, "registration"),
}


@dataclass(frozen=True, eq=False)
class Export:
    """Structures prepared for DICOM export.

    Attributes:
        source: The referenced image series.
        rois: The structures, with names that are valid in DICOM.
        digest: Hash of the exported content. UIDs derive from it, so an archive that receives the same
            result twice keeps one copy, and a changed result never replaces an earlier one.
        lesions: The lesion of each structure, if the structures come from a result.
    """

    source: ReferencedSeries
    rois: tuple[Roi, ...]
    digest: str
    lesions: tuple[Lesion, ...] = ()

    @classmethod
    def from_result(cls, result: Result) -> Export:
        """Prepare the detected lesions of `result`. Raise `Refusal` if they are not on a single series."""
        scan, lesions = result.scan, result.found
        if not lesions:
            raise Refusal("nothing-to-export", "The result has no lesion to export. Outline a lesion first.")
        b_names = {scan.b_image(lesion.request.prompt.b).name for lesion in lesions if scan.b_values}
        if len(b_names) > 1:
            raise Refusal(
                "export-of-several-b-values",
                "A DICOM export references one image, but the lesions were outlined at different b-values "
                "({b_values}). Outline them at one b-value, or export them separately.",
                b_values=", ".join(sorted(b_names)),
            )
        metadata = [(lesion.tracking_id, lesion.measurements.as_dict()) for lesion in lesions]
        source = ReferencedSeries.from_scan(scan, lesions[0].request.prompt.b)
        return replace(
            cls.from_rois(source, build_lesion_rois(result), (scan.kind, metadata)), lesions=lesions
        )

    @classmethod
    def from_rois(cls, source: ReferencedSeries, rois: Sequence[Roi], metadata: object) -> Export:
        """Prepare `rois` on `source`. `metadata` is added to the digest."""
        names = values.make_unique_names(roi.name for roi in rois)
        rois = tuple(replace(roi, name=name) for roi, name in zip(rois, names, strict=True))
        series, patient = source.series, [str(element.value) for element in source.identity]
        header_content = (
            __version__,
            metadata,
            series.uid,
            series.frame_of_reference_uid,
            series.frames,
            patient,
        )
        return cls(source, rois, compute_roi_digest(rois, header_content))

    def iter_entries(self) -> Iterator[tuple[int, Roi, Lesion]]:
        """Iterate over each lesion's DICOM number, structure and `Lesion`."""
        return zip(range(1, len(self.rois) + 1), self.rois, self.lesions, strict=True)

    def derive_uid(self, *role: object) -> str:
        """Derive the UID of the object identified by `role` from this export's digest."""
        return derive_uid(self.digest, *role)

    def save(self, dataset: Dataset, path: Path, texts: Iterable[str] = ()) -> Path:
        """Add patient, study, series, manufacturer and character set to `dataset`, and write it to `path`.

        `texts` are the strings in `dataset`, other than structure and patient names, that must be encodable.
        """
        now = datetime.now()
        number, description = _SERIES_BY_MODALITY[dataset.Modality]
        # Copy, because a PersonName caches the first encoding it is written in.
        dataset.update(deepcopy(self.source.identity))
        dataset.update(
            values.build_item(
                SeriesNumber=number,
                SeriesDescription=f"{MANUFACTURER} {description}",
                SeriesDate=f"{now:%Y%m%d}",
                SeriesTime=f"{now:%H%M%S}",
                InstanceNumber=1,
                InstanceCreationDate=f"{now:%Y%m%d}",
                InstanceCreationTime=f"{now:%H%M%S}",
                Manufacturer=MANUFACTURER,
                ManufacturerModelName=MANUFACTURER,
                SoftwareVersions=__version__,
            )
        )
        dataset.SpecificCharacterSet = self._select_character_set(dataset, texts)
        dataset.save_as(path, enforce_file_format=True)
        return path

    def _select_character_set(self, dataset: Dataset, texts: Iterable[str]) -> str:
        roi_text = "".join(roi.name + format_flags(roi.flags) for roi in self.rois)
        if dataset.Modality != "RTSTRUCT" and not roi_text.isascii():
            return "ISO_IR 192"  # dcmqi, and so 3D Slicer, decodes names as UTF-8 regardless of the header
        source_texts = [str(element.value) for element in self.source.identity]
        source_texts.append(dataset.get("PositionReferenceIndicator") or "")
        return values.select_character_set(
            [roi_text, *source_texts, *texts], self.source.header.get("SpecificCharacterSet")
        )


def build_lesion_rois(result: Result) -> list[Roi]:
    """Convert each detected lesion of `result` to a GTV, or to the target type that its name indicates."""
    return [
        Roi(
            lesion.name,
            lesion.membership,
            get_label_colour(lesion.number),
            parse_target_kind(lesion.name) or "GTV",
            lesion.request.method,
            lesion.flags,
        )
        for lesion in result.lesions
        if lesion.found
    ]


def derive_tracking_uid(lesion: Lesion) -> str:
    """Derive the UID that identifies `lesion` in every SEG and SR, at every visit of its course."""
    return derive_uid("lesion", lesion.tracking_id)


def derive_uid(*components: object) -> str:
    """Derive a deterministic UID from `components`. The UUID form (PS3.5 B.2) needs no registered root."""
    return f"2.25.{uuid5(NAMESPACE_OID, repr((MANUFACTURER, *components))).int}"


def format_flags(flags: Iterable[Message], max_bytes: int = 1024) -> str:
    """Join `flags` into one line of at most `max_bytes`, with ASCII symbols so that it needs no UTF-8."""
    ascii_table = str.maketrans(
        {"−": "-", "–": "-", "—": "-", "≥": ">=", "≤": "<=", "’": "'", "“": '"', "”": '"'}
    )
    return values.format_text(
        " ".join(flag.format_for(COMMAND_FORMATTER) for flag in flags).translate(ascii_table), max_bytes
    )
